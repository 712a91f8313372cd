"""What `import nki` gives, and kernels bound to another `nki`. Each runs in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

FAKE_SDK = {
    "nki/__init__.py": """
from nki import isa, language

class Kernel:
    def __init__(self, func, lnc=1):
        self.func, self.lnc = func, lnc
    def __getitem__(self, lnc):
        return Kernel(self.func, lnc)
    def __call__(self, *args):
        return "the SDK ran it"

def jit(fn):
    return Kernel(fn)
""",
    "nki/isa.py": """
from enum import Enum
engine = Enum("engine", "unknown vector scalar", module=__name__)
def dma_copy(dst, src): raise RuntimeError("the SDK's dma_copy")
def tensor_scalar(*args, **kwargs): raise RuntimeError("the SDK's tensor_scalar")
""",
    "nki/language.py": """
from enum import Enum
MemoryRegion = Enum("MemoryRegion", "sbuf shared_hbm", module=__name__)
sbuf, shared_hbm = MemoryRegion
class NKIObject: pass
def ndarray(*args, **kwargs): raise RuntimeError("the SDK's ndarray")
def multiply(x, y): raise RuntimeError("the SDK's multiply")
""",
}
KERNEL = {
    "stages.py": """
from dataclasses import dataclass
import nki.isa as nisa
import nki.language as nl
from nki.isa import dma_copy

OPERATORS = {"scale": nl.multiply}

@dataclass(frozen=True)
class Scale(nl.NKIObject):
    factor: float
    engine: object = nisa.engine.vector

    def apply(self, tile):
        nisa.tensor_scalar(tile, tile, OPERATORS["scale"], self.factor, engine=self.engine)

def load(x, buffer=nl.sbuf):
    tile = nl.ndarray(x.shape, x.dtype, buffer)
    dma_copy(tile, x)
    return tile
""",
    "kernels.py": """
import nki
import nki.language as nl
import stages

@nki.jit
def kernel(x, scale):
    core = nl.program_id(0)
    tile = stages.load(x[core])
    scale.apply(tile)
    stages.Scale(2.0).apply(tile)
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nki.isa.dma_copy(out[core], tile)
    return out
""",
}
SIMULATE = """
import numpy as np
from nkilib.sim import profile, simulate_kernel
x = np.ones((2, 4, 4), np.float32)
assert (simulate_kernel(kernels.kernel[2], x, stages.Scale(3.0)) == 6).all()
assert profile(kernels.kernel[2], x, scale=stages.Scale(3.0)).instruction_count > 0
"""


def execute(folder, files, script):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    environment = {**os.environ, "PYTHONPATH": path, "NEURON_PLATFORM_TARGET_OVERRIDE": "trn2"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_kernel_bound_to_the_sdk_runs_here_and_the_sdk_is_untouched(tmp_path):
    script = f"""
import sys
from nkilib._backend.which_nki import ensure_nki, sdk_installed
ensure_nki()
import kernels, nki, stages
before = dict(vars(stages))
{SIMULATE}
assert sdk_installed() and sys.modules["nki"] is nki and vars(stages) == before
assert kernels.kernel(x) == "the SDK ran it"
"""
    execute(tmp_path, FAKE_SDK | KERNEL, script)


def test_install_replaces_the_sdk_when_asked_and_earlier_kernels_still_run(tmp_path):
    script = f"""
import kernels, stages, nkilib.sim
nkilib.sim.install()
import nki.isa
assert nki.simulate_kernel is nkilib.sim.simulate_kernel and hasattr(nki.isa, "nc_matmul")
{SIMULATE}
"""
    execute(tmp_path, FAKE_SDK | KERNEL, script)


def test_the_simulator_stands_in_for_the_placeholder_without_importing_torch(tmp_path):
    script = f"""
import sys
from nkilib._backend.which_nki import ensure_nki, sdk_installed
assert not sdk_installed()
ensure_nki()
import kernels, stages
from nki.isa.constants import oob_mode
{SIMULATE}
assert not sdk_installed() and "torch" not in sys.modules
"""
    execute(tmp_path, {"nki/__init__.py": "raise ImportError('placeholder')"} | KERNEL, script)
