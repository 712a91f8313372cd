"""The first stage on its own: the QKV projection, with RoPE."""

import nki
import nki.language as nl

from nkilib.kernels.layer import Projection
from nkilib.kernels.prefill.plan import check_instruction_limit, plan_projection
from nkilib.kernels.prefill.qkv import project_and_store, projected_source
from nkilib.kernels.spec.checks import check_qkv_projection
from nkilib.kernels.spec.geometry import geometry
from nkilib.kernels.spec.variant import Variant, check_rope
from nkilib.kernels.tile.hardware import core_count, core_index
from nkilib.kernels.tile.types import Tensor, known


def _one_sequence(tensor: Tensor | None) -> Tensor:
    """No token depends on another here, so short sequences can fill a tile together."""
    return known(tensor).flatten_dims(0, 1).expand_dim(0)


@nki.jit
def qkv_rope(
    hidden_states: nl.NkiTensor,
    qkv_weight: nl.NkiTensor,
    cos_cache: nl.NkiTensor | None,
    sin_cache: nl.NkiTensor | None,
    qkv_bias: nl.NkiTensor | None = None,
    num_q_heads: int = 16,
    num_kv_heads: int = 2,
    d_head: int = 64,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """Q [B, S, Hq, d], and K and V [B, S, Hkv, d], in bf16. Arguments as in `swa_fused_cte`.

    With `cos_cache` and `sin_cache` both None nothing is rotated, for a model that normalises Q
    and K first.
    """
    heads = (num_q_heads, num_kv_heads, d_head)
    batch, tokens, hidden = check_qkv_projection(hidden_states, qkv_weight, qkv_bias, heads)
    variant = Variant(cos_cache=cos_cache, sin_cache=sin_cache)
    if cos_cache != None or sin_cache != None:
        check_rope(variant, batch, tokens, d_head)
        variant = Variant(cos_cache=_one_sequence(cos_cache), sin_cache=_one_sequence(sin_cache))
    shape = geometry((1, batch * tokens, hidden), heads, 1, batch * tokens)
    check_instruction_limit(shape)
    q = nl.ndarray((batch, tokens, num_q_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    k = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    v = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    for part in plan_projection(shape, core_index(), core_count()):
        qkv = Projection(qkv_weight, qkv_bias)
        source = projected_source(
            shape, variant, part.heads, _one_sequence(hidden_states), qkv, True
        )
        project_and_store(source, part, [_one_sequence(q), _one_sequence(k), _one_sequence(v)])
    return q, k, v
