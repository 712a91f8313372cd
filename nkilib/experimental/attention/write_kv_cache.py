"""The cache-write stage on its own: quantize new K and V, and scatter them into the paged cache."""

import nki
import nki.language as nl

from nkilib.kernels.arguments import check_lengths, check_paged_inputs
from nkilib.kernels.cache import describe_cache, load_priors, load_scales, prior_of
from nkilib.kernels.cache_write import Writer, write_from_hbm
from nkilib.kernels.geometry import Heads
from nkilib.kernels.hardware import core_count, core_index
from nkilib.kernels.prefill.plan import token_spans
from nkilib.kernels.tables import Table

_HEADS_AT_ONCE = 16  # bounds SBUF whatever the head count


@nki.jit
def write_kv_cache(
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    block_tables: nl.NkiTensor,
    prior_tokens: nl.NkiTensor,
    k_scale: nl.NkiTensor = None,
    v_scale: nl.NkiTensor = None,
    seq_lens: nl.NkiTensor = None,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Store K and V [B, S, Hkv, d] bf16 after the prior, and return the caches themselves.

    The other arguments are those of `swa_fused_cte`.
    """
    check_paged_inputs(k, v, k_cache, v_cache, block_tables, prior_tokens, k_scale, v_scale)
    batch, tokens, kv_heads, _ = k.shape
    check_lengths(seq_lens, batch)
    cache = describe_cache(k_cache, v_cache, block_tables, prior_tokens, k_scale, v_scale, seq_lens)
    load_priors(cache)
    load_scales(cache)
    for span in token_spans(batch, tokens, core_index(), core_count()):
        table = Table(cache, span.sequence, prior_of(cache, span.sequence), tokens)
        for first in range(0, kv_heads, _HEADS_AT_ONCE):
            heads = Heads(0, 0, first, min(_HEADS_AT_ONCE, kv_heads - first))
            writer = Writer(table, heads, tokens, span.first, span.stop)
            write_from_hbm(writer, k[span.sequence], v[span.sequence])
    return k_cache, v_cache
