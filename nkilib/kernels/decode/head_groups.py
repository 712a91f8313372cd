"""Arranges a head group's Q, K and V for attention, and puts its results back among the heads.

Queries of different KV heads take different partitions, with zeros in the others', so one matmul
scores both heads. Likewise one matmul is P V for both, and each row keeps its own head's part.
"""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.decode.qkv import DecodeQKV, stacked_heads
from nkilib.kernels.softmax.non_finite import BadTokens, without_bad_elements
from nkilib.kernels.spec.geometry import group_size
from nkilib.kernels.spec.heads import HeadRange
from nkilib.kernels.tile.copies import engine_copy
from nkilib.kernels.tile.elementwise import fill, scalar_op
from nkilib.kernels.tile.hardware import is_gen2, sbuf
from nkilib.kernels.tile.tensor_engine import least_columns
from nkilib.kernels.tile.types import Tensor


@dataclass
class GroupQKV(nl.NKIObject):
    """For this core's new tokens, in SBUF."""

    queries: Tensor  # [KV heads * d, tokens * rows per token, and some spare]
    keys: Tensor  # [KV heads * d, tokens], in the units of the cache's codes
    values: Tensor  # [KV heads * d, tokens]


def _scaled_copy(dst: Tensor, src: Tensor, scales: Tensor | None, first: int, turn: int) -> None:
    """Copy from partition `first` on. Copies take turns at two engines, to halve the time."""
    scale = 1.0 if scales == None else scales[first : first + src.shape[0], :]
    engine_copy(dst, src, scale, turn == 0)


def arrange_group(qkv: DecodeQKV, heads: HeadRange, bad: BadTokens | None) -> GroupQKV:
    shape = qkv.layer.shape
    layout = shape.layout
    scales = qkv.layer.cache.scales
    d_head = shape.d_head
    count = heads.kv_count
    group = group_size(shape)
    tokens = qkv.heads.shape[2]
    spare = least_columns(count * d_head)
    queries = sbuf((count * d_head, tokens * count * group + spare), nl.bfloat16)
    if count > 1 or spare > 0:
        fill(queries, 0.0)
    rows = queries[:, : tokens * count * group].reshape_dim(1, (tokens, count, group))
    k_scale = None if scales == None else scales.k
    for head in range(count):
        for run in layout.runs(qkv.heads, heads.first_q + head * group, group):
            dst = rows[head * d_head : (head + 1) * d_head, :, head, run.offset :: layout.per_tile]
            _scaled_copy(dst, run.tiles.permute((0, 2, 1)), k_scale, run.partition, run.offset)
    keys = stacked_heads(qkv, shape.q_heads + heads.first_kv, count)
    values = stacked_heads(qkv, shape.q_heads + shape.kv_heads + heads.first_kv, count)
    if bad != None:
        values = without_bad_elements(bad, values)
        if is_gen2():  # later chips transpose and mask without arithmetic
            keys = without_bad_elements(bad, keys)
    if scales != None:
        keys = scalar_op(
            keys, nl.multiply, scales.k_inverse[: count * d_head, :], dtype=nl.bfloat16
        )
    return GroupQKV(queries, keys, values)


def place_heads(qkv: DecodeQKV, heads: HeadRange, result: Tensor, output: Tensor) -> None:
    """Move a query tile's results, [KV heads * d, rows], to [128 (feature), tiles, its tokens]."""
    shape = qkv.layer.shape
    layout = shape.layout
    scales = qkv.layer.cache.scales
    d_head = shape.d_head
    group = group_size(shape)
    result = result.reshape_dim(1, (output.shape[2], heads.kv_count, group))
    v_scale = None if scales == None else scales.v
    for head in range(heads.kv_count):
        for run in layout.runs(output, heads.first_q + head * group, group):
            src = result[
                head * d_head : (head + 1) * d_head, :, head, run.offset :: layout.per_tile
            ]
            _scaled_copy(run.tiles.permute((0, 2, 1)), src, v_scale, head * d_head, run.offset)
