"""The rotate stage: (x1, x2) becomes (x1 cos - x2 sin, x2 cos + x1 sin).

It is the way out of PSUM for Q and K. An operand in PSUM doubles the Vector engine's fp32 rate,
so the rotation costs no more than it would in bf16, and the result is rounded only once.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import sbuf
from nkilib.kernels.moves import repeat, scalar_copy
from nkilib.kernels.projection import Product


@dataclass
class Rotation(nl.NKIObject):
    cos: nl.NkiTensor  # SBUF [tokens, d]
    sin: nl.NkiTensor
    stop: int  # the column of the weights at which V starts


def _rotate(dst: nl.NkiTensor, heads: nl.NkiTensor, rotation: Rotation) -> None:
    """Both are token-major, [tokens, heads, d]."""
    count = heads.shape[1]
    half = heads.shape[2] // 2
    cosines = sbuf(heads.shape, nl.float32)
    sines = sbuf(heads.shape, nl.float32)
    nisa.tensor_tensor(cosines, heads, repeat(rotation.cos, 1, count), op=nl.multiply)
    nisa.tensor_tensor(sines, heads, repeat(rotation.sin, 1, count), op=nl.multiply)
    nisa.tensor_tensor(dst[:, :, :half], cosines[:, :, :half], sines[:, :, half:], op=nl.subtract)
    nisa.tensor_tensor(dst[:, :, half:], cosines[:, :, half:], sines[:, :, :half], op=nl.add)


def evict_rotated(product: Product) -> None:
    """The epilogue of a QKV product, whose context is a `Rotation`."""
    rotation = product.context
    width = product.stop - product.start
    rotated = min(width, max(0, rotation.stop - product.start))
    if rotated < width:
        scalar_copy(product.result[:, rotated:], product.sums[:, rotated:])
    if rotated > 0:
        heads = (-1, rotation.cos.shape[1])
        dst = product.result[:, :rotated].reshape_dim(1, heads)
        _rotate(dst, product.sums[:, :rotated].reshape_dim(1, heads), rotation)
