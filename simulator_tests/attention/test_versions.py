"""The kernels keep to the limits of the oldest and newest NKI; other tests use the default."""

import pytest

from nkilib.selftest import survey
from nkilib.sim.run import trace_kernel
from nkilib.targets import TRN1, TRN2


@pytest.mark.parametrize(("version", "target"), [("0.5", TRN2), ("0.7", TRN1), ("0.7", TRN2)])
def test_strict_mode_accepts_the_kernels(version, target, monkeypatch):
    monkeypatch.setenv("NKILIB_NKI_VERSION", version)
    monkeypatch.setenv("NKILIB_SIM_STRICT", "1")
    for kernel, arguments in survey.calls():
        trace_kernel(kernel[target.max_cores], (), arguments, target=target, compute=False)
