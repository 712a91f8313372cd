"""Moves that the measured kernels share."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

Tensor = Any
TILE = 128
BANK = 512  # fp32 elements of one PSUM bank


def sbuf(shape: tuple[int, ...], dtype: Any = nl.float32) -> Tensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def psum(shape: tuple[int, ...], dtype: Any = nl.float32) -> Tensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.psum)


def hbm(shape: tuple[int, ...], dtype: Any = nl.float32) -> Tensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def part(index: int, size: int = TILE) -> slice:
    return slice(index * size, (index + 1) * size)


def load(src: Tensor, dge_mode: Any = nisa.dge_mode.unknown) -> Tensor:
    tile = sbuf(src.shape, src.dtype)
    nisa.dma_copy(dst=tile, src=src, dge_mode=dge_mode)
    return tile


def evict(src: Tensor, dtype: Any) -> Tensor:
    """Copy a PSUM tile to SBUF on the Vector engine."""
    tile = sbuf(src.shape, dtype)
    nisa.tensor_copy(dst=tile, src=src, engine=nisa.engine.vector)
    return tile


def transposed(src: Tensor) -> Tensor:
    """Transpose on the Tensor engine, into fp32 PSUM."""
    result = psum((src.shape[1], src.shape[0]))
    nisa.nc_transpose(dst=result, data=src, engine=nisa.engine.tensor)
    return result


def product(stationary: list[Tensor], moving: list[Tensor]) -> Tensor:
    """Sum `stationary[k].T @ moving[k]` in PSUM."""
    result = psum((stationary[0].shape[1], moving[0].shape[1]))
    for k in range(len(stationary)):
        nisa.nc_matmul(dst=result, stationary=stationary[k], moving=moving[k])
    return result


def scalar_copy(src: Tensor, dtype: Any, dst: Tensor = None) -> Tensor:
    """A copy whose engine the source leaves open. Scalar is the less loaded one here."""
    dst = sbuf(src.shape, dtype) if dst is None else dst
    nisa.activation(dst=dst, op=nl.copy, data=src)
    return dst


def reduced(op: Any, data: Tensor, negate: bool = False) -> Tensor:
    result = sbuf((data.shape[0], 1))
    nisa.tensor_reduce(dst=result, op=op, data=data, axis=1, negate=negate)
    return result


def combined(op: Any, left: Tensor, right: Tensor) -> Tensor:
    result = sbuf(left.shape)
    nisa.tensor_tensor(dst=result, data1=left, data2=right, op=op)
    return result


def divided(data: Tensor, divisor: Tensor, dtype: Any = nl.float32) -> Tensor:
    """Divide each partition of `data` by its element of `divisor`."""
    inverse, result = sbuf(divisor.shape), sbuf(data.shape, dtype)
    nisa.reciprocal(dst=inverse, data=divisor)
    nisa.tensor_scalar(dst=result, data=data, op0=nl.multiply, operand0=inverse)
    return result
