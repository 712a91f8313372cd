"""A fake of AWS's ``nki``, as its manual describes it. It proves our plumbing, and nothing more.

Our simulator does the arithmetic. The fake adds what differs in the SDK: the chip comes from the
environment and defaults to trn3, results are always copies, and a call leaves a NEFF before it
finds out whether there is a device.
"""

import functools
import json
import os
import sys
from pathlib import Path

import numpy as np

from nkilib._backend import sdk
from nkilib.sim.kernel import jit as _our_jit
from nkilib.sim.modules import simulated_modules
from nkilib.sim.run import trace_kernel
from nkilib.targets import get_target

sys.modules.update({name: ours for name, ours in simulated_modules().items() if name != "nki"})
isa, language = sys.modules["nki.isa"], sys.modules["nki.language"]

_ARTIFACTS = os.environ.get("NKI_ARTIFACTS_DIR")  # read once, at import
calls = []  # (where it ran, target, cores)


class Kernel:
    def __init__(self, func, lnc=1):
        functools.update_wrapper(self, func)
        self.func, self.lnc = func, lnc

    def __getitem__(self, lnc):
        return Kernel(self.func, lnc)

    def __call__(self, **arguments):
        if os.environ.get("NKI_SIMULATOR") == "1":
            return self._run("simulator", arguments)
        arrays = {name: a for name, a in arguments.items() if isinstance(a, np.ndarray)}
        if _target().generation < 4 and any(a.dtype == "float8_e4m3fn" for a in arrays.values()):
            raise TypeError("float8_e4m3fn is not supported on this target")
        results = self._run("device", arguments | {name: a.copy() for name, a in arrays.items()})
        if _ARTIFACTS:
            inputs = {name: [a.dtype.name, a.shape] for name, a in arrays.items()}
            neff = {"target": _target().name, "lnc": self.lnc, "inputs": inputs}
            Path(_ARTIFACTS).mkdir()
            Path(_ARTIFACTS, "kernel.neff").write_text(json.dumps(neff))
        if not sdk.devices():
            raise RuntimeError("the Neuron runtime found no device")
        return results

    def _run(self, where, arguments):
        calls.append((where, _target().name, self.lnc))
        results, _ = trace_kernel(_our_jit(self.func)[self.lnc], (), arguments, target=_target())
        return tuple(map(np.copy, results)) if isinstance(results, tuple) else np.copy(results)


def _target():
    return get_target(os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3"))


def jit(fn=None):
    return jit if fn is None else Kernel(getattr(fn, "func", fn))


def simulate(kernel):
    return lambda **arguments: kernel._run("simulator", arguments)
