"""Prefill: a transformer's whole attention block in one kernel."""

import nki
import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import describe_cache
from nkilib.kernels.fused import Layer, check_layer
from nkilib.kernels.hardware import TILE, core_count, core_index
from nkilib.kernels.prefill.pipeline import Ends, run_pass
from nkilib.kernels.prefill.plan import check_instruction_limit, plan_prefill
from nkilib.kernels.prefill.token_tiles import projected_source
from nkilib.kernels.projection import plan_weights
from nkilib.kernels.streaming import project_on_all_cores


@nki.jit
def swa_fused_cte(
    hidden_states: nl.NkiTensor,
    qkv_weight: nl.NkiTensor,
    op_weight: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    block_tables: nl.NkiTensor,
    cos_cache: nl.NkiTensor,
    sin_cache: nl.NkiTensor,
    sink: nl.NkiTensor,
    prior_tokens: nl.NkiTensor,
    qkv_bias: nl.NkiTensor,
    op_bias: nl.NkiTensor,
    scale: float = 1.0,
    sliding_window: int = 128,
    block_size: int = 128,
    num_q_heads: int = 16,
    num_kv_heads: int = 2,
    d_head: int = 64,
    k_scale: nl.NkiTensor = None,
    v_scale: nl.NkiTensor = None,
    seq_lens: nl.NkiTensor = None,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """QKV projection, RoPE, attention with sinks, output projection and the cache write.

    B sequences of S new tokens; hidden size H; Hq query and Hkv KV heads of size d; N blocks.

    Args:
        hidden_states: [B, S, H] bf16.
        qkv_weight: [H, (Hq + 2 Hkv) d] bf16. Columns are all Q heads, then K, then V.
        op_weight: [Hq d, H] bf16.
        k_cache: [N, Hkv, block_size, d] bf16, or FP8 as [N, Hkv, block_size / 2, d, 2].
        v_cache: [N, Hkv, block_size, d], of the same dtype.
        block_tables: [B, width] int32, covering prior + S positions. Writes to -1 are dropped.
        cos_cache: [B, S, d] fp32 or bf16, for the new tokens, both halves equal.
        sin_cache: Likewise.
        sink: [B, Hq] fp32, one more logit in each softmax denominator; or None.
        prior_tokens: [1, 1] or [B, 1] int32, the tokens already cached.
        qkv_bias: [1, (Hq + 2 Hkv) d] bf16, or None.
        op_bias: [1, H] bf16, or None.
        scale: Multiplies the scores, but not the sink.
        sliding_window: Query i sees key j when 0 <= i - j < sliding_window; 0 sees every key.
        block_size: 16, 32, 64 or a multiple of 128.
        num_q_heads: Hq, a multiple of Hkv.
        num_kv_heads: Hkv.
        d_head: 64 or 128.
        k_scale: [1, 1] or [128, 1] fp32, for an FP8 cache only: value = code x scale.
        v_scale: Likewise.
        seq_lens: [B, 1] int32, how many of each sequence's S tokens are real; or None for all.
            The rest may hold anything, NaN included. They are not stored, and their output is
            unspecified.

    Returns:
        The output [B, S, H] bf16, and `k_cache` and `v_cache` themselves, updated in place.
    """
    layer = Layer(
        hidden_states, qkv_weight, op_weight, k_cache, v_cache, block_tables, cos_cache,
        sin_cache, sink, prior_tokens, qkv_bias, op_bias, k_scale, v_scale, seq_lens,
    )  # fmt: skip
    heads = (num_q_heads, num_kv_heads, d_head)
    shape = check_layer(layer, scale, sliding_window, block_size, heads)
    check_instruction_limit(shape)
    plan = plan_prefill(shape, core_index(), core_count(), True)

    cache = describe_cache(k_cache, v_cache, block_tables, prior_tokens, k_scale, v_scale, seq_lens)
    output = nl.ndarray(hidden_states.shape, dtype=nl.bfloat16, buffer=nl.shared_hbm)
    stored = output
    output_weights = None
    if plan.fuses_output:
        output_weights = plan_weights(op_weight, op_bias, [(0, shape.hidden)], TILE)
    else:
        size = (shape.batch, shape.tokens, num_q_heads * d_head)
        # trn1 and inf2 refuse shared memory that is not returned.
        memory = nl.shared_hbm if core_count() > 1 else nl.private_hbm
        stored = nl.ndarray(size, dtype=nl.bfloat16, buffer=memory)

    for part in plan.passes:
        source = projected_source(
            shape, part.heads, hidden_states, qkv_weight, qkv_bias, cos_cache, sin_cache
        )
        source.isolates = seq_lens != None
        run_pass(Ends(shape, source, cache, sink, output_weights, stored, plan.stretch_tiles), part)

    if not plan.fuses_output:
        if core_count() > 1:
            nisa.core_barrier(data=stored, cores=(0, 1))
        project_on_all_cores(output, stored, op_weight, op_bias, shape.batch > 1)
    return output, k_cache, v_cache
