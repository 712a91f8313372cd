"""Kernel arguments as torch tensors, and the check that a tensor call is right."""

import numpy as np

from nkilib._host.arrays import is_array, to_numpy, to_torch
from nkilib.workload import Expected, Workload, build_arguments

# Unaligned and with a prior, so that the caches are read as well as written.
SHAPES = {"swa_fused_cte": {"tokens": 21}, "swa_fused_tkg": {"batch": 2, "tokens": 2}}


def tensor_arguments(kernel, **changes):
    workload = Workload(**{"prior": 37, "block_size": 32, **SHAPES[kernel], **changes})
    arrays = build_arguments(workload)
    return {n: to_torch(a) if isinstance(a, np.ndarray) else a for n, a in arrays.items()}


def assert_right(call, tensors, target="trn1"):
    """`call(tensors)` returns the output, and updates the caches of `tensors` in place."""
    arrays = {name: to_numpy(t) if is_array(t) else t for name, t in tensors.items()}
    expected = Expected(arrays, target)
    output = to_numpy(call(tensors))
    expected.judge((output, arrays["k_cache"], arrays["v_cache"])).require_correct()
