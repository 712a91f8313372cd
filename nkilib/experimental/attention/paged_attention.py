"""The attention stage on its own: new tokens against each other and the paged prior."""

import nki
import nki.language as nl

from nkilib.kernels.arguments import (
    attention_geometry,
    check_lengths,
    check_paged_inputs,
    expect,
    expect_rank,
)
from nkilib.kernels.cache import describe_cache
from nkilib.kernels.hardware import core_count, core_index
from nkilib.kernels.prefill.pipeline import Ends, run_pass
from nkilib.kernels.prefill.plan import check_instruction_limit, plan_prefill, reading_only
from nkilib.kernels.prefill.token_tiles import Source


@nki.jit
def paged_attention(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    block_tables: nl.NkiTensor,
    sink: nl.NkiTensor,
    prior_tokens: nl.NkiTensor,
    scale: float = 1.0,
    sliding_window: int = 128,
    k_scale: nl.NkiTensor = None,
    v_scale: nl.NkiTensor = None,
    seq_lens: nl.NkiTensor = None,
) -> nl.NkiTensor:
    """Attention as [B, S, Hq d] bf16, from what `qkv_rope` returns. The caches are only read.

    The other arguments are those of `swa_fused_cte`. Call this before `write_kv_cache`: in a
    recycled window the new tokens overwrite the prior.
    """
    capacity = check_paged_inputs(
        k, v, k_cache, v_cache, block_tables, prior_tokens, k_scale, v_scale
    )
    batch, tokens, kv_heads, d_head = k.shape
    check_lengths(seq_lens, batch)
    expect_rank("q", q, 4, "[batch, tokens, query heads, d]")
    q_heads = q.shape[2]
    expect("q", q, [(batch, tokens, q_heads, d_head)], [nl.bfloat16])
    assert q_heads % kv_heads == 0, f"q has {q_heads} heads; it needs a multiple of k's {kv_heads}"
    heads = (q_heads, kv_heads, d_head)
    shape = attention_geometry((batch, tokens, 0), heads, capacity, sink, scale, sliding_window)
    check_instruction_limit(shape)
    plan = plan_prefill(shape, core_index(), core_count(), False)

    cache = describe_cache(k_cache, v_cache, block_tables, prior_tokens, k_scale, v_scale, seq_lens)
    output = nl.ndarray((batch, tokens, q_heads * d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    ends = Ends(shape, Source(given=(q, k, v)), cache, sink, None, output, plan.stretch_tiles)
    for part in plan.passes:
        run_pass(ends, reading_only(part))
    return output
