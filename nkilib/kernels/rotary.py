"""The rotate stage: (x1, x2) becomes (x1 cos - x2 sin, x2 cos + x1 sin).

It is the way out of PSUM for Q and K. An operand in PSUM lets the Vector engine multiply in fp32 at
its full rate, so neither the projection nor the tables are rounded before their products.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import sbuf
from nkilib.kernels.moves import repeat, scalar_copy
from nkilib.kernels.projection import Product
from nkilib.kernels.tasks import Task, between


@dataclass
class Rotation(nl.NKIObject):
    cos: nl.NkiTensor  # SBUF [tokens, d]
    sin: nl.NkiTensor
    stop: int  # the column of the weights at which V starts
    unfinished: list[tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]]  # result, x cos and x sin


def evict_rotated(product: Product) -> None:
    """The epilogue of a QKV product, with a `Rotation` as context; see `finishing_tasks`."""
    rotation = product.context
    width = product.stop - product.start
    rotated = min(width, max(0, rotation.stop - product.start))
    if rotated < width:
        scalar_copy(product.result[:, rotated:], product.sums[:, rotated:])
    if rotated == 0:
        return
    d_head = rotation.cos.shape[1]
    count = rotated // d_head
    heads = product.sums[:, :rotated].reshape_dim(1, (count, d_head))
    cosines = sbuf(heads.shape, nl.bfloat16)
    sines = sbuf(heads.shape, nl.bfloat16)
    nisa.tensor_tensor(cosines, heads, repeat(rotation.cos, 1, count), op=nl.multiply)
    nisa.tensor_tensor(sines, heads, repeat(rotation.sin, 1, count), op=nl.multiply)
    result = product.result[:, :rotated].reshape_dim(1, (count, d_head))
    rotation.unfinished.append((result, cosines, sines))


def _finish_half(rotation: Rotation, is_upper: int) -> None:
    if len(rotation.unfinished) == 0:
        return
    result, cosines, sines = rotation.unfinished[0]
    half = result.shape[2] // 2
    if is_upper:
        nisa.tensor_tensor(result[:, :, half:], cosines[:, :, half:], sines[:, :, :half], nl.add)
        rotation.unfinished = between(rotation.unfinished, 1, len(rotation.unfinished))
    else:
        nisa.tensor_tensor(
            result[:, :, :half], cosines[:, :, :half], sines[:, :, half:], nl.subtract
        )


def finishing_tasks(rotation: Any) -> list[Task]:
    """Complete the oldest unfinished product. Apart, these hold up the Vector engine less."""
    return (
        [] if rotation == None else [(1, _finish_half, rotation, 0), (1, _finish_half, rotation, 1)]
    )
