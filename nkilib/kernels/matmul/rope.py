"""RoPE: each head's (x1, x2) becomes (x1 cos - x2 sin, x2 cos + x1 sin).

It is the way out of PSUM for Q and K. An operand in PSUM lets the Vector engine multiply in fp32 at
its full rate, so neither the projection nor the tables are rounded before their products.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.copies import repeat, scalar_copy
from nkilib.kernels.tile.elementwise import tensor_op
from nkilib.kernels.tile.finite import isolating_identity
from nkilib.kernels.tile.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.tile.tasks import Task, indexed_tasks
from nkilib.kernels.tile.transpose import tensor_transpose
from nkilib.kernels.tile.types import Tensor


@dataclass
class RopeTables(nl.NKIObject):
    """In SBUF: token-major [tokens, d], or feature-major [128 (feature), tokens]."""

    cos: Tensor
    sin: Tensor  # if feature-major, negated in the second half of each head
    d_head: int
    is_feature_major: bool


def transpose_tables(dst: Tensor, tables: Tensor) -> None:
    """Make feature-major tables, [128, cos and sin, tokens], from [tokens, cos and sin, d]."""
    tokens, _, d_head = tables.shape
    tiled = sbuf((tokens, 2, TILE // d_head, d_head), nl.bfloat16)
    scalar_copy(tiled, repeat(tables, 2, TILE // d_head))
    second_half = tiled[:, 1, :, d_head // 2 :]
    scalar_copy(second_half, second_half, -1.0)
    identity = None
    if is_gen2() and tokens > 1:
        identity = isolating_identity(tiled.flatten_dims(1, 3))
    sources = [tiled[:, 0].flatten_dims(1, 2), tiled[:, 1].flatten_dims(1, 2)]
    tensor_transpose(dst, sources, 1.0, identity)


def _finish_half(work: tuple[Tensor, Tensor, Tensor], index: int) -> None:
    dst, cosines, sines = work
    half = dst.shape[2] // 2
    if index == 1:
        nisa.tensor_tensor(dst[:, :, half:], cosines[:, :, half:], sines[:, :, :half], nl.add)
    else:
        nisa.tensor_tensor(dst[:, :, :half], cosines[:, :, :half], sines[:, :, half:], nl.subtract)


def rotate(dst: Tensor, heads: Tensor, tables: RopeTables) -> list[Task]:
    """Begin dst = RoPE(heads), which frees `heads`. Returns the tasks that finish it."""
    count = heads.shape[1]
    if not tables.is_feature_major:
        cosines = tensor_op(heads, nl.multiply, repeat(tables.cos, 1, count), nl.bfloat16)
        sines = tensor_op(heads, nl.multiply, repeat(tables.sin, 1, count), nl.bfloat16)
        return indexed_tasks(_finish_half, (dst, cosines, sines), 2)
    half = tables.d_head // 2
    sines = sbuf(heads.shape, nl.float32)
    for start in range(0, TILE, half):
        other = start + half if start % tables.d_head == 0 else start - half
        sin = repeat(tables.sin[start : start + half], 1, count)
        nisa.tensor_tensor(
            sines[other : other + half], heads[start : start + half], sin, nl.multiply
        )
    cosines = tensor_op(heads, nl.multiply, repeat(tables.cos, 1, count))
    nisa.tensor_tensor(dst=dst, data1=cosines, data2=sines, op=nl.add)
    return []
