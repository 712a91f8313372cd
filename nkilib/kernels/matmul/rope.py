"""RoPE: each head's (x1, x2) becomes (x1 cos - x2 sin, x2 cos + x1 sin).

It is the way out of PSUM for Q and K. An operand in PSUM lets the Vector engine multiply in fp32 at
its full rate, so neither the projection nor the tables are rounded before their products. Those are
rounded to bf16, and so is their sum. Prefill and decode differ only in which axis holds features.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.copies import repeat, scalar_copy
from nkilib.kernels.tile.elementwise import tensor_op
from nkilib.kernels.tile.finite import isolating_identity
from nkilib.kernels.tile.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.tile.tasks import Task, binary_task
from nkilib.kernels.tile.transpose import tensor_transpose
from nkilib.kernels.tile.types import Tensor


@dataclass
class RopeTables(nl.NKIObject):
    """In SBUF: token-major [tokens, d], or feature-major [128 (feature), tokens]."""

    cos: Tensor
    signed_sin: Tensor  # see `sign_sines`
    d_head: int
    is_feature_major: bool


def sign_sines(sin: Tensor) -> None:
    """Negate the sines that x2 is multiplied by, in a table [..., d]."""
    second = sin[..., sin.shape[-1] // 2 :]
    scalar_copy(second, second, -1.0)


def transpose_tables(dst: Tensor, tables: Tensor) -> None:
    """Make feature-major tables, [128, cos and sin, tokens], from [tokens, cos and sin, d]."""
    tokens, _, d_head = tables.shape
    tiled = sbuf((tokens, 2, TILE // d_head, d_head), tables.dtype)
    scalar_copy(tiled, repeat(tables, 2, TILE // d_head))
    sign_sines(tiled[:, 1])
    identity = None
    if is_gen2() and tokens > 1:
        identity = isolating_identity(tiled.flatten_dims(1, 3))
    sources = [tiled[:, 0].flatten_dims(1, 2), tiled[:, 1].flatten_dims(1, 2)]
    tensor_transpose(dst, sources, 1.0, identity)


def _features(tile: Tensor, start: int, tables: RopeTables) -> Tensor:
    """Half a head's worth of features of [tokens, heads, d] or [128 (feature), tiles, tokens]."""
    own = slice(start, start + tables.d_head // 2)
    return tile[own] if tables.is_feature_major else tile[:, :, own]


def _add(dst: Tensor, terms: list[Tensor]) -> None:
    nisa.tensor_tensor(dst=dst, data1=terms[0], data2=terms[1], op=nl.add)


def rotate(dst: Tensor, heads: Tensor, tables: RopeTables) -> list[Task]:
    """Begin dst = RoPE(heads), which frees `heads`. Returns the tasks that finish it."""
    half = tables.d_head // 2
    sin = repeat(tables.signed_sin, 1, heads.shape[1])
    sines = sbuf(heads.shape, nl.bfloat16)
    for start in range(0, heads.shape[0 if tables.is_feature_major else 2], half):
        # Each product lands on its partner: only a result may change partitions.
        partner = start + half if start % tables.d_head == 0 else start - half
        nisa.tensor_tensor(
            dst=_features(sines, partner, tables),
            data1=_features(heads, start, tables),
            data2=_features(sin, start, tables),
            op=nl.multiply,
        )
    cosines = tensor_op(heads, nl.multiply, repeat(tables.cos, 1, heads.shape[1]), nl.bfloat16)
    return [binary_task(_add, dst, [cosines, sines])]
