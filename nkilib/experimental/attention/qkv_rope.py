"""The first stage on its own: the QKV projection, with RoPE."""

import nki
import nki.language as nl

from nkilib.kernels.arguments import check_heads, check_projection, check_rope
from nkilib.kernels.geometry import Geometry
from nkilib.kernels.hardware import core_count, core_index
from nkilib.kernels.prefill.plan import check_instruction_limit, plan_projection
from nkilib.kernels.prefill.token_tiles import project_and_store, projected_source


@nki.jit
def qkv_rope(
    hidden_states: nl.NkiTensor,
    qkv_weight: nl.NkiTensor,
    cos_cache: nl.NkiTensor,
    sin_cache: nl.NkiTensor,
    qkv_bias: nl.NkiTensor = None,
    num_q_heads: int = 16,
    num_kv_heads: int = 2,
    d_head: int = 64,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """Q [B, S, Hq, d], and K and V [B, S, Hkv, d], in bf16. Arguments as in `swa_fused_cte`.

    With `cos_cache` and `sin_cache` both None nothing is rotated, for a model that normalises Q
    and K first.
    """
    check_heads(num_q_heads, num_kv_heads, d_head)
    check_projection(hidden_states, qkv_weight, qkv_bias, (num_q_heads + 2 * num_kv_heads) * d_head)
    batch, tokens, hidden = hidden_states.shape
    if cos_cache != None or sin_cache != None:
        check_rope(cos_cache, sin_cache, (batch, tokens, d_head))
    shape = Geometry(batch, tokens, hidden, num_q_heads, num_kv_heads, d_head, 1, tokens, 1.0)
    check_instruction_limit(shape)
    q = nl.ndarray((batch, tokens, num_q_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    k = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    v = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    for part in plan_projection(shape, core_index(), core_count()):
        source = projected_source(
            shape, part.heads, hidden_states, qkv_weight, qkv_bias, cos_cache, sin_cache
        )
        source.isolates = True
        project_and_store(shape, source, part, (q, k, v))
    return q, k, v
