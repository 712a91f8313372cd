"""Index arithmetic on small tiles. Whole numbers live in fp32, which is exact below 2^24."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import sbuf

QUOTIENT_SHORTFALL = 2


def ramp(rows: int, columns: int, start: int, per_row: int, per_column: int) -> nl.NkiTensor:
    """[rows, columns] holding start + row * per_row + column * per_column."""
    tile = sbuf((rows, columns), nl.float32)
    nisa.iota(dst=tile, pattern=[[per_column, columns]], offset=start, channel_multiplier=per_row)
    return tile


def apply(
    tile: nl.NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any = None,
    operand1: Any = None,
    dtype: Any = nl.float32,
) -> nl.NkiTensor:
    """(tile op0 operand0) op1 operand1, where an operand is a constant or a [P, 1] column."""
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


def combine(
    tile: nl.NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any,
    other: nl.NkiTensor,
    dtype: Any = nl.float32,
) -> nl.NkiTensor:
    """(tile op0 operand0) op1 other, where `other` has the tile's shape."""
    result = sbuf(tile.shape, dtype)
    nisa.scalar_tensor_tensor(
        dst=result, data=tile, op0=op0, operand0=operand0, op1=op1, operand1=other
    )
    return result


def quotient(tile: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    """tile // divisor as int32, for magnitudes below 2^21.

    No engine divides. The cast rounds to nearest, so aim at the middle of each run of dividends.
    """
    return apply(tile, nl.multiply, 1.0 / divisor, nl.add, 0.5 / divisor - 0.5, nl.int32)


def shifted_quotient(tile: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    """tile // divisor as int32 by integer shifts, as a `scalar_offset` must be made (rule R3).

    The tile is int32, from 0 to 2^20. A divisor that is no power of two must be a multiple of 128,
    and the result may then be up to `QUOTIENT_SHORTFALL` too small.
    """
    shift = 0
    while divisor % 2 == 0:
        divisor = divisor // 2
        shift += 1
    tile = apply(tile, nl.right_shift, shift, dtype=nl.int32)
    if divisor == 1:
        return tile
    shift = 11  # with 13 bits of dividend, the product stays exact in fp32
    while 2 ** (shift - 10) < divisor:
        shift += 1
    scaled = apply(tile, nl.multiply, float(2**shift // divisor), dtype=nl.int32)
    return apply(scaled, nl.right_shift, shift, dtype=nl.int32)


def remainder(tile: nl.NkiTensor, quotients: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    return combine(quotients, nl.multiply, -float(divisor), nl.add, tile)


def pick(choices: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    """result[p, i] = choices[p, indices[p, i]] in fp32, with indices clamped to the row."""
    last = float(choices.shape[1] - 1)
    clamped = apply(indices, nl.maximum, 0.0, nl.minimum, last, nl.uint32)
    result = sbuf(indices.shape, nl.float32)
    nisa.memset(dst=result, value=0.0, engine=nisa.engine.vector)  # rule R4
    nisa.nc_n_gather(dst=result, data=choices, indices=clamped)
    return result
