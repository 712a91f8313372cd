"""The chips we support, and the calls that ``make test-sdk`` compiles and ``make bench-hw`` times.

A new kernel or shape is one more entry in ``CALLS``.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nkilib.workload import HEADLINE, Workload, build_arguments

CHIPS = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]  # (target, cores)


def chip_id(chip: tuple[str, int]) -> str:
    return f"{chip[0]}x{chip[1]}"


@dataclass(frozen=True)
class Call:
    """One kernel at one shape."""

    name: str
    kernel: str  # "module:function", since it is compiled in another process
    arguments: Callable[[], dict[str, Any]]  # by keyword, tensors as NumPy arrays
    timed: bool = True  # False for a shape that is only there to reach a code path
    targets: tuple[str, ...] = ("trn1", "trn2", "trn3")

    def load_kernel(self) -> Any:
        module, _, name = self.kernel.partition(":")
        return getattr(importlib.import_module(module), name)


def _prefill(name: str, workload: Workload, timed: bool = True) -> Call:
    kernel = "nkilib.experimental.attention:swa_fused_cte"
    return Call(f"prefill-{name}", kernel, partial(build_arguments, workload), timed)


_RAGGED = Workload(batch=2, tokens=77, hidden=288, q_heads=9, kv_heads=3, prior=(5, 131))

CALLS = [
    _prefill("small", Workload()),
    _prefill("ragged", replace(_RAGGED, block_size=16, window=50, cache_dtype="e5m2"), timed=False),
    _prefill("d128", Workload(d_head=128, prior=128, sink=False, qkv_bias=False), timed=False),
    _prefill("512", replace(HEADLINE, tokens=512)),
    _prefill("512-bf16", replace(HEADLINE, tokens=512, cache_dtype="bf16")),
    _prefill(
        "vllm",
        replace(
            HEADLINE, tokens=1024, hidden=3072, block_size=32, cache_dtype="e4m3fn", scale_rows=128
        ),
    ),
    _prefill("headline", HEADLINE),
]
