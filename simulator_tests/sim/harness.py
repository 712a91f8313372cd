"""Shorthand for tiny kernels. Uses the simulator's `nki` directly, whatever else is installed."""

import os
from unittest import mock

import ml_dtypes
import numpy as np

from nkilib.sim import simulate_kernel
from nkilib.sim.modules import simulated_modules

nki = simulated_modules()["nki"]
nisa, nl = nki.isa, nki.language
BF16 = ml_dtypes.bfloat16


def run(kernel, *args, target="trn2", cores=1, strict=True, **kwargs):
    settings = {"NEURON_PLATFORM_TARGET_OVERRIDE": target, "NKILIB_SIM_STRICT": str(int(strict))}
    with mock.patch.dict(os.environ, settings):
        return simulate_kernel(nki.jit(kernel)[cores], *args, **kwargs)


def empty(*shape, dtype="float32"):
    """An SBUF tile cut from all 128 partitions, as rule R8 asks."""
    return nl.ndarray((128, *shape[1:]), dtype)[: shape[0]]


def load(tensor):
    loaded = empty(*tensor.shape, dtype=tensor.dtype)
    nisa.dma_copy(loaded, tensor)
    return loaded


def tile(*shape, dtype="float32", value=1):
    """A written SBUF tile."""
    return nl.full(shape, value, dtype)


def psum(*shape, dtype="float32"):
    return nl.ndarray(shape, dtype, nl.psum)


def hbm(*shape, dtype="float32"):
    """A written HBM tensor."""
    return nl.zeros(shape, dtype, nl.private_hbm)


def shared(*shape, dtype="float32"):
    return nl.ndarray(shape, dtype, nl.shared_hbm)


def output(source):
    """A new output holding a copy of an SBUF or PSUM tile."""
    if source.buffer is nl.psum:
        evicted = nl.ndarray(source.shape, source.dtype)
        nisa.tensor_copy(evicted, source)
        source = evicted
    result = shared(*source.shape, dtype=source.dtype)
    nisa.dma_copy(result, source)
    return result


def compute(body, shape, *arrays, dtype="float32", buffer=nl.sbuf, **options):
    """Load the arrays into SBUF, call `body(dst, *tiles)`, and return dst."""

    def kernel(*tensors):
        dst = empty(*shape, dtype=dtype) if buffer is nl.sbuf else psum(*shape, dtype=dtype)
        body(dst, *map(load, tensors))
        return output(dst)

    return run(kernel, *arrays, **options)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
