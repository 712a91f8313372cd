"""Element-wise instructions that allocate their result, so that they nest like expressions."""

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.hardware import sbuf
from nkilib.kernels.tile.types import DType, Operator, Scalar, Tensor


def fill(tile: Tensor, value: float) -> None:
    nisa.memset(dst=tile, value=value, engine=nisa.engine.vector)


def full(shape: tuple[int, ...], value: float, dtype: DType = nl.float32) -> Tensor:
    tile = sbuf(shape, dtype)
    fill(tile, value)
    return tile


def iota(rows: int, columns: int, start: int, per_row: int, per_column: int) -> Tensor:
    """[rows, columns] fp32, holding start + row * per_row + column * per_column."""
    tile = sbuf((rows, columns), nl.float32)
    nisa.iota(dst=tile, pattern=[[per_column, columns]], offset=start, channel_multiplier=per_row)
    return tile


def converted(tile: Tensor, dtype: DType) -> Tensor:
    result = sbuf(tile.shape, dtype)
    nisa.tensor_copy(dst=result, src=tile, engine=nisa.engine.vector)
    return result


def reciprocal(tile: Tensor) -> Tensor:
    result = sbuf(tile.shape, nl.float32)
    nisa.reciprocal(dst=result, data=tile)
    return result


def scalar_op(
    tile: Tensor,
    op0: Operator,
    operand0: Scalar,
    op1: Operator | None = None,
    operand1: Scalar | None = None,
    dtype: DType = nl.float32,
) -> Tensor:
    """(tile op0 operand0) op1 operand1, by `tensor_scalar` on the Vector engine."""
    result = sbuf(tile.shape, dtype)
    nisa.tensor_scalar(
        dst=result,
        data=tile,
        op0=op0,
        operand0=operand0,
        op1=op1,
        operand1=operand1,
        engine=nisa.engine.vector,
    )
    return result


def scalar_tensor_op(
    tile: Tensor,
    op0: Operator,
    operand0: Scalar,
    op1: Operator,
    other: Tensor,
    dtype: DType = nl.float32,
) -> Tensor:
    """(tile op0 operand0) op1 other, where `other` has the tile's shape."""
    result = sbuf(tile.shape, dtype)
    nisa.scalar_tensor_tensor(
        dst=result, data=tile, op0=op0, operand0=operand0, op1=op1, operand1=other
    )
    return result


def tensor_op(tile: Tensor, op: Operator, other: Tensor, dtype: DType = nl.float32) -> Tensor:
    """tile op other."""
    result = sbuf(tile.shape, dtype)
    nisa.tensor_tensor(dst=result, data1=tile, data2=other, op=op, engine=nisa.engine.vector)
    return result
