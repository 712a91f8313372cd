"""The first stage on its own: the QKV projection, with RoPE."""

import nki
import nki.language as nl

from nkilib.kernels.layer import Projection
from nkilib.kernels.prefill.plan import check_instruction_limit, plan_projection
from nkilib.kernels.prefill.qkv import project_and_store, projected_source
from nkilib.kernels.spec.checks import check_qkv_projection
from nkilib.kernels.spec.geometry import geometry
from nkilib.kernels.spec.variant import Variant, check_rope
from nkilib.kernels.tile.copies import can_flatten
from nkilib.kernels.tile.hardware import core_count, core_index
from nkilib.kernels.tile.types import Tensor, known


def _packed(tensors: list[Tensor]) -> list[Tensor]:
    """[B, S, ...] as one sequence, unless a view has gaps: short ones then fill a tile together."""
    if not can_flatten(tensors, 0):
        return tensors
    result = []
    for tensor in tensors:
        result.append(tensor.flatten_dims(0, 1).expand_dim(0))
    return result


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
    q = nl.ndarray((batch, tokens, num_q_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    k = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    v = nl.ndarray((batch, tokens, num_kv_heads, d_head), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    if cos_cache == None and sin_cache == None:
        inputs, q_out, k_out, v_out = _packed([hidden_states, q, k, v])
        variant = Variant()
    else:
        check_rope(Variant(cos_cache=cos_cache, sin_cache=sin_cache), batch, tokens, d_head)
        tensors = [hidden_states, q, k, v, known(cos_cache), known(sin_cache)]
        inputs, q_out, k_out, v_out, cos, sin = _packed(tensors)
        variant = Variant(cos_cache=cos, sin_cache=sin)
    shape = geometry((inputs.shape[0], inputs.shape[1], hidden), heads, 1, inputs.shape[1])
    check_instruction_limit(shape)
    for part in plan_projection(shape, core_index(), core_count()):
        qkv = Projection(qkv_weight, qkv_bias)
        source = projected_source(shape, variant, part.heads, inputs, qkv, True)
        project_and_store(source, part, [q_out, k_out, v_out])
    return q, k, v
