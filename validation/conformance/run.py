"""The list of nki-library cases, and how any case is run and judged."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nkilib.sim.kernel import jit
from nkilib.sim.run import trace_kernel
from nkilib.targets import get_target
from validation.conformance import decode, prefill
from validation.conformance.case import Case, Library, wide
from validation.default_mode import default_mode

_LIBRARY_CASES: list[tuple[Any, str, dict[str, Any]]] = [
    (prefill.attention_cte, "causal", {}),
    (prefill.attention_cte, "d 128, transposed output", {"d_head": 128, "transposed_output": True}),
    (prefill.attention_cte, "sinks, window", {"sinks": True, "window": 128}),
    (prefill.attention_cte, "prior", {"prior": 300}),
    (prefill.attention_cte, "sinks, window, prior", {"sinks": True, "window": 128, "prior": 300}),
    (prefill.attention_cte, "one head", {"q_heads": 1, "kv_heads": 1, "tokens": 2048}),
    (prefill.qkv, "bf16", {}),
    (prefill.qkv, "RoPE", {"rope": True}),
    (prefill.qkv, "RoPE, FP8 block cache", {"rope": True, "block_size": 32}),
    (prefill.qkv, "static FP8", {"static_fp8": True}),
    (prefill.qkv, "static FP8, RoPE", {"static_fp8": True, "rope": True}),
    (prefill.qkv, "4 tokens", {"tokens": 4}),
    (prefill.output_projection_cte, "bf16", {}),
    (prefill.output_projection_cte, "static FP8", {"static_fp8": True}),
    (decode.attention_block_tkg, "flat cache", {}),
    (decode.attention_block_tkg, "128 cached tokens", {"batch": 1, "context": 128}),
    (decode.attention_block_tkg, "block cache", {"block_size": 16, "context": 4096}),
    (decode.attention_block_tkg, "block cache, 4 tokens", {"block_size": 32, "tokens": 4}),
    (decode.attention_block_tkg, "static FP8", {"static_fp8": True, "d_head": 128}),
    (prefill.rope, "halves", {}),
    (prefill.rope, "interleaved", {"interleaved": True}),
    (prefill.rope, "interleaved in SBUF", {"interleaved": True, "in_sbuf": True}),
    (prefill.rmsnorm_quant, "FP8 by row", {}),
    (prefill.rmsnorm_quant, "static FP8", {"static_fp8": True}),
]


def library_cases(library: Library) -> Iterator[Case]:
    for builder, variant, options in _LIBRARY_CASES:
        for cores in (1, 2):
            extra = {"cores": cores} if builder is decode.attention_block_tkg else {}
            build = partial(builder, library, **options, **extra)
            yield Case(builder.__name__, variant, "trn2", cores, build)


@dataclass(frozen=True)
class Outcome:
    error: float  # the worst row's relative L2 error; NaN if any output holds one
    tolerance: float
    instructions: int

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def worst_row_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    errors = np.linalg.norm(wide(actual) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(errors.max())


def run_case(case: Case) -> Outcome:
    call = case.build()
    expected = call.expected()
    with default_mode():
        result, trace = trace_kernel(
            jit(call.kernel)[case.cores], (), call.arguments, target=get_target(case.target)
        )
    results = call.decode(list(result) if isinstance(result, tuple | list) else [result])
    errors = [worst_row_error(*pair) for pair in zip(results, expected, strict=True)]
    return Outcome(float(np.max(errors)), call.tolerance, sum(map(len, trace.cores)))
