"""Calls past a stated limit are refused by its name, before any instruction is issued."""

from dataclasses import replace

import pytest

from nkilib.experimental.attention import paged_attention, qkv_rope, swa_fused_cte, swa_fused_tkg
from nkilib.sim.core import Core
from nkilib.sim.run import trace_kernel
from nkilib.targets import TRN1
from nkilib.workload import Workload, placeholder_arguments
from nkilib.workload.stages import stage_calls

TINY = Workload(tokens=1, hidden=32, q_heads=1, kv_heads=1)
FUSED = (swa_fused_cte, swa_fused_tkg)
ATTENDING = (*FUSED, paged_attention)

LIMITS = {  # the kernels, the change to TINY, and what the message must hold
    "context": (ATTENDING, {"window": 0, "table_width": 1025}, ["block_tables", "131072"]),
    "window": (ATTENDING, {"window": 131_073, "table_width": 2000}, ["sliding_window", "131072"]),
    "positions": (ATTENDING, {"table_width": 8193}, ["block_tables", "1048576"]),
    "hidden": ((*FUSED, qkv_rope), {"hidden": 16_416}, ["hidden_states", "16384"]),
    "heads": (FUSED, {"q_heads": 130, "kv_heads": 2, "d_head": 128}, ["num_q_heads", "16384"]),
    "cache": (ATTENDING, {"block_size": 2**23, "cache_dtype": "e4m3"}, ["v_cache", "16777216"]),
    "instructions": (
        (swa_fused_cte, paged_attention),
        {"tokens": 8192, "q_heads": 64, "window": 0, "table_width": 1024},
        ["5,000,000 instructions"],
    ),
    "decode-tokens": ((swa_fused_tkg,), {"tokens": 9}, ["hidden_states", "8", "swa_fused_cte"]),
    "decode-batch": ((swa_fused_tkg,), {"batch": 257}, ["hidden_states", "256"]),
    "decode-batch-tokens": ((swa_fused_tkg,), {"batch": 65, "tokens": 8}, ["hidden_states", "512"]),
    "decode-group": ((swa_fused_tkg,), {"q_heads": 129}, ["num_q_heads", "128"]),
    "decode-sbuf": (
        (swa_fused_tkg,),
        {"batch": 64, "tokens": 8, "hidden": 16_384, "q_heads": 64, "kv_heads": 64, "d_head": 128},
        ["hidden_states", "SBUF"],
    ),
    "decode-instructions": (
        (swa_fused_tkg,),
        {"batch": 128, "q_heads": 32, "kv_heads": 32, "d_head": 128, "window": 0}
        | {"table_width": 1024},
        ["5,000,000 instructions"],
    ),
}


@pytest.fixture(autouse=True)
def _no_instruction_may_be_issued(monkeypatch):
    monkeypatch.setattr(Core, "issue", lambda *_, **__: pytest.fail("the call was not refused"))


@pytest.mark.parametrize(("kernels", "change", "words"), LIMITS.values(), ids=LIMITS)
def test_a_call_past_a_limit_is_refused_at_once(launcher, kernels, change, words):
    arguments = placeholder_arguments(replace(TINY, **change))
    for kernel in kernels:
        given = dict(stage_calls(arguments)).get(kernel, arguments)
        with pytest.raises(AssertionError, match="limit") as refusal:
            trace_kernel(kernel[launcher.cores], (), given, target=launcher.target, compute=False)
        assert all(word in str(refusal.value) for word in words), refusal.value


def test_a_cache_past_2_gib_is_refused_on_trn1(monkeypatch):
    monkeypatch.setenv("NKILIB_SIM_STRICT", "0")  # or the simulator refuses before the kernel can
    arguments = placeholder_arguments(replace(TINY, d_head=128, block_size=3 * 2**20))
    with pytest.raises(AssertionError, match=r"v_cache.*limit.*2 GiB"):
        trace_kernel(swa_fused_cte, (), arguments, target=TRN1, compute=False)
