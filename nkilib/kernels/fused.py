"""The arguments that the fused kernels share, checked and gathered into one record."""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.arguments import (
    attention_geometry,
    check_caches,
    check_heads,
    check_lengths,
    check_output_projection,
    check_projection,
    check_rope,
    check_tables,
)
from nkilib.kernels.geometry import Geometry


@dataclass(frozen=True)
class Layer(nl.NKIObject):
    """The HBM tensors of one call."""

    hidden_states: nl.NkiTensor
    qkv_weight: nl.NkiTensor
    op_weight: nl.NkiTensor
    k_cache: nl.NkiTensor
    v_cache: nl.NkiTensor
    block_tables: nl.NkiTensor
    cos: nl.NkiTensor
    sin: nl.NkiTensor
    sink: Any
    prior_tokens: nl.NkiTensor
    qkv_bias: Any
    op_bias: Any
    k_scale: Any
    v_scale: Any
    seq_lens: Any


def check_layer(
    layer: Layer, scale: float, sliding_window: int, block_size: int, heads: tuple[int, int, int]
) -> Geometry:
    """`heads` is (query heads, KV heads, d)."""
    q_heads, kv_heads, d_head = heads
    check_heads(q_heads, kv_heads, d_head)
    hidden_states = layer.hidden_states
    columns = (q_heads + 2 * kv_heads) * d_head
    check_projection(hidden_states, layer.qkv_weight, layer.qkv_bias, columns)
    batch, tokens, hidden = hidden_states.shape
    check_rope(layer.cos, layer.sin, (batch, tokens, d_head))
    check_caches(
        layer.k_cache, layer.v_cache, layer.k_scale, layer.v_scale, kv_heads, block_size, d_head
    )
    capacity = check_tables(layer.block_tables, layer.prior_tokens, batch, tokens, block_size)
    check_lengths(layer.seq_lens, batch)
    shape = attention_geometry(
        (batch, tokens, hidden), heads, capacity, layer.sink, scale, sliding_window
    )
    check_output_projection(layer.op_weight, layer.op_bias, shape)
    return shape
