"""The extras, the install page, `make install-sdk` and `nkilib doctor` name the same packages."""

import re
import sys

import pytest

from nkilib._backend import sdk
from nkilib._backend.stacks import STACKS
from nkilib.cli.main import main
from simulator_tests.package.mock_sdk import ROOT, run


def test_the_extras_are_the_stacks():
    extras = re.findall(r"^(neuron\S*) = \[(.*)\]$", (ROOT / "pyproject.toml").read_text(), re.M)
    listed = {extra: tuple(re.findall(r'"(.*?)"', packages)) for extra, packages in extras}
    assert listed == {extra: stack.requirements for extra, stack in STACKS.items()}


def test_the_install_page_lists_the_stacks():
    page = (ROOT / "docs/install.md").read_text().replace("`", "")
    rows = re.findall(r"^\| (neuron[a-z-]*) \| (.*?) \| (.*?) \| (.*?) \|", page, re.M)
    assert rows == [
        (stack.extra, ", ".join(stack.chips), stack.nki.neuron, " ".join(stack.requirements))
        for stack in STACKS.values()
    ]


@pytest.fixture
def install_sdk(tmp_path):
    """Runs the target with a Python that prints pip's arguments in place of running pip."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$2" = pip ] && exec echo "$@"\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    command = ("make", "--silent", "install-sdk", f"PYTHON={python}")
    return lambda stack: run(*command, f"STACK={stack}", cwd=ROOT, check=False)


@pytest.mark.parametrize("extra", STACKS)
def test_make_installs_a_stack(install_sdk, extra):
    assert tuple(install_sdk(extra).stdout.split()[5:]) == STACKS[extra].requirements


def test_make_installs_nothing_for_an_unknown_stack(install_sdk):
    done = install_sdk("jax")
    assert done.returncode != 0 and not done.stdout and "use one of neuron," in done.stderr


@pytest.mark.parametrize(
    ("instance", "installed", "extra"),
    [
        (None, None, "neuron-standalone"),
        ("trn1.2xlarge", None, "neuron-xla"),
        ("inf2.xlarge", "0.7.0", "neuron-xla"),
        ("inf2.xlarge", "0.6.0", "neuron-standalone"),
        ("trn2.48xlarge", "0.3.0", "neuron"),
        ("trn2.48xlarge", "0.5.0", "neuron-xla"),
        (None, "0.8.0", "neuron"),
    ],
)
def test_doctor_names_the_stack(instance, installed, extra, machine, monkeypatch, capsys):
    if instance:
        machine(instance)
    monkeypatch.setattr(sdk, "versions", lambda: dict.fromkeys(sdk.PACKAGES) | {"nki": installed})
    main(["doctor"])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Extra")]
    assert f" {extra} (" in line and line.endswith(" ".join(STACKS[extra].requirements))
