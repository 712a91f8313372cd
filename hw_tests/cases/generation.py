"""One prompt run whole, in uneven chunks, and as a prefill followed by decode steps."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pytest

from hw_tests.cases.support import each_workload, verify_cte, verify_tkg, worst_token_error
from nkilib.experimental.attention import swa_fused_cte, swa_fused_tkg
from nkilib.reference import attention_block
from nkilib.workload import (
    OUTPUT_LIMIT,
    UNSHARDED,
    Expected,
    Workload,
    build_arguments,
    chunk_arguments,
)

# Where the calls begin and end. Those of up to eight tokens are decode steps, and these cross the
# edge of a block, of a tile and of the window at 256.
WAYS = {
    "whole": (0, 270),
    "chunks": (0, 31, 160, 255, 270),
    "decode": (0, 251, 252, 255, 257, 265, 270),
}


@pytest.mark.parametrize("edges", WAYS.values(), ids=WAYS)
@each_workload(
    {"window": 128, "cache_dtype": "e4m3"},
    {"window": 256, "cache_dtype": "bf16"},
    {"window": 0, "cache_dtype": "e4m3"},
    {"window": 0, "cache_dtype": "bf16", "block_size": 128},
    {"window": 100, "cache_dtype": "bf16", "batch": 2, "prior": (0, 77)},
    tokens=270,
    q_heads=2,
    kv_heads=1,
    block_size=32,
)
def test_a_prompt_gives_the_same_answer_each_way(launcher, workload, edges):
    """Each call is judged on the cache that the earlier ones left, and on what it stores there.

    Only a bf16 cache can also match the whole prompt's reference, which rounds no key to FP8.
    """
    arguments = build_arguments(workload)
    whole = attention_block(**arguments).output
    for start, stop in pairwise(edges):
        chunk = chunk_arguments(arguments, start, stop)
        expected = Expected(chunk, launcher.target)
        results = launcher(swa_fused_tkg if stop - start <= 8 else swa_fused_cte, **chunk)
        expected.judge(results).require_correct()
        if not workload.fp8:
            assert worst_token_error(results[0], whole[:, start:stop]) <= OUTPUT_LIMIT


_large_arguments = lru_cache(maxsize=1)(build_arguments)  # drawing the weights takes a second


@pytest.mark.parametrize(
    "workload",
    [
        UNSHARDED,
        replace(UNSHARDED, hidden=4096, q_heads=32, d_head=128, window=0, cache_dtype="bf16"),
        replace(UNSHARDED, hidden=8192, q_heads=8, kv_heads=1, d_head=128),
    ],
    ids=["gpt-oss", "32-8-heads-of-128", "one-kv-group-past-sbuf"],
    scope="module",  # so that the launchers take turns with one workload
)
def test_weights_that_exceed_sbuf(launcher, workload):
    arguments = dict(_large_arguments(replace(workload, tokens=132, prior=131)))
    arguments.update({name: arguments[name].copy() for name in ("k_cache", "v_cache")})
    verify_cte(launcher, chunk_arguments(arguments, 0, 130))
    verify_tkg(launcher, chunk_arguments(arguments, 130, 132))


@pytest.mark.parametrize(("d_head", "rope_dtype"), [(64, "fp32"), (128, "fp32"), (64, "bf16")])
def test_prefill_and_decode_store_the_same_keys(launcher, d_head, rope_dtype):
    """Small whole numbers sum exactly in any order, which leaves only RoPE's rounding."""
    workload = Workload(tokens=8, prior=1000, hidden=256, d_head=d_head, rope_dtype=rope_dtype)
    stored = []
    for kernel in (swa_fused_cte, swa_fused_tkg):
        arguments = build_arguments(workload)
        rng = np.random.default_rng(0)
        for name in ("hidden_states", "qkv_weight", "qkv_bias"):
            arguments[name][:] = rng.integers(-9, 10, arguments[name].shape)
        stored.append(launcher(kernel, **arguments)[1].tobytes())
    assert stored[0] == stored[1]
