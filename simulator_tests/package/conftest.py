"""A machine made of files, and a fake SDK to put on it."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from nkilib._backend import host_launch, sdk
from simulator_tests.package.mock_sdk import ROOT, write_files

FAKE_SDK = Path(__file__).parent / "fake_sdk"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no device. Calling it with an instance type gives it one."""
    root = tmp_path / "machine"
    monkeypatch.setattr(sdk, "SYSTEM_ROOT", root)
    monkeypatch.setenv("FAKE_MACHINE", str(root))
    return lambda instance: write_files(
        root, {"dev/neuron0": "", "sys/devices/virtual/dmi/id/product_name": f"{instance}\n"}
    )


@pytest.fixture
def no_sdk(machine, monkeypatch):
    monkeypatch.setattr(sdk, "sdk_installed", lambda: False)
    monkeypatch.setattr(sdk, "versions", lambda: dict.fromkeys(sdk.PACKAGES))


@pytest.fixture
def fake_nki(machine, monkeypatch):
    """The fake as ``nki``, in this process and in its children."""
    for name in [name for name in sys.modules if name.startswith("nki.")]:
        monkeypatch.setitem(sys.modules, name, sys.modules[name])  # to be restored afterwards
    spec = importlib.util.spec_from_file_location("nki", FAKE_SDK / "nki" / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "nki", module)
    spec.loader.exec_module(module)
    monkeypatch.syspath_prepend(FAKE_SDK)
    monkeypatch.setenv("PATH", str(FAKE_SDK / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(host_launch, "_compiled", set())
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(FAKE_SDK), str(ROOT)]))
    sdk.entry_point.cache_clear()
    yield module
    sdk.entry_point.cache_clear()
