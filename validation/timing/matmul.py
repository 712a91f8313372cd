"""`left.T @ right` in the tilings that were measured: left is [K, M], right is [K, N]."""

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import (
    BANK,
    TILE,
    Tensor,
    combined,
    evict,
    hbm,
    load,
    part,
    product,
    psum,
    reduced,
    sbuf,
    scalar_copy,
    transposed,
)

_PREBUILT = nisa.dge_mode.none
_BLOCK = 1024


@nki.jit
def reloading(left: Tensor, right: Tensor) -> Tensor:
    """Both tiles are loaded for every multiply."""
    out = hbm((left.shape[1], right.shape[1]), left.dtype)
    for m in range(left.shape[1] // TILE):
        for n in range(right.shape[1] // BANK):
            total = psum((TILE, BANK))
            for k in range(left.shape[0] // TILE):
                stationary = load(left[part(k), part(m)])
                moving = load(right[part(k), part(n, BANK)])
                nisa.nc_matmul(dst=total, stationary=stationary, moving=moving)
            nisa.dma_copy(dst=out[part(m), part(n, BANK)], src=evict(total, out.dtype))
    return out


def _column(matrix: Tensor, index: int, width: int, tiles: range) -> list[Tensor]:
    return [load(matrix[part(k), part(index, width)]) for k in tiles]


@nki.jit
def hoisted(left: Tensor, right: Tensor, block: int) -> Tensor:
    """Whole columns of tiles are loaded once for `block` x `block` output tiles.

    The source loads `block` right columns before using any, which in fp32 is more than SBUF
    holds. Taking them one at a time gives the same loads and multiplies.
    """
    out = hbm((left.shape[1], right.shape[1]), left.dtype)
    depth = range(left.shape[0] // TILE)
    for first_m in range(0, left.shape[1] // TILE, block):
        lefts = {m: _column(left, m, TILE, depth) for m in range(first_m, first_m + block)}
        for n in range(right.shape[1] // BANK):
            moving = _column(right, n, BANK, depth)
            for m, stationary in lefts.items():
                result = evict(product(stationary, moving), out.dtype)
                nisa.dma_copy(dst=out[part(m), part(n, BANK)], src=result)
    return out


@nki.jit
def blocked(left: Tensor, right: Tensor, block_m: int, block_n: int, block_k: int) -> Tensor:
    """All three axes are blocked, in tiles, and partial results are summed in SBUF."""
    out = hbm((left.shape[1], right.shape[1]), left.dtype)
    rows, width = left.shape[1] // TILE, block_n * BANK
    for n in range(right.shape[1] // width):
        sums = [[sbuf((TILE, BANK), out.dtype) for _ in range(block_n)] for _ in range(rows)]
        for row in sums:
            for total in row:
                nisa.memset(dst=total, value=0.0, engine=nisa.engine.vector)
        for first_k in range(0, left.shape[0] // TILE, block_k):
            depth = range(first_k, first_k + block_k)
            rights = _column(right, n, width, depth)
            for m in range(rows // block_m):
                lefts = _column(left, m, block_m * TILE, depth)
                for j in range(block_n):
                    moving = [tile[:, part(j, BANK)] for tile in rights]
                    for i in range(block_m):
                        partial = product([tile[:, part(i)] for tile in lefts], moving)
                        total = sums[m * block_m + i][j]
                        nisa.tensor_tensor(dst=total, data1=total, data2=partial, op=nl.add)
        for m, row in enumerate(sums):
            packed = sbuf((TILE, width), out.dtype)
            for j, total in enumerate(row):
                nisa.tensor_copy(dst=packed[:, part(j, BANK)], src=total)
            nisa.dma_copy(dst=out[part(m), part(n, width)], src=packed)
    return out


@nki.jit
def wide_loads(left: Tensor, right: Tensor, tiles: int, width: int) -> Tensor:
    """`width` right columns stay in SBUF. Each left load feeds `tiles` accumulators."""
    out = hbm((left.shape[1], right.shape[1]))
    depth = range(left.shape[0] // TILE)
    for n in range(right.shape[1] // width):
        moving = _column(right, n, width, depth)
        for m in range(left.shape[1] // (tiles * TILE)):
            totals = [psum((TILE, width)) for _ in range(tiles)]
            for k in depth:
                loaded = load(left[part(k), part(m, tiles * TILE)])
                for i, total in enumerate(totals):
                    nisa.nc_matmul(dst=total, stationary=loaded[:, part(i)], moving=moving[k])
            for i, total in enumerate(totals, m * tiles):
                nisa.dma_copy(dst=out[part(i), part(n, width)], src=evict(total, out.dtype))
    return out


def _times_right(lefts: list[list[Tensor]], right: Tensor, out: Tensor) -> None:
    """Multiply resident row tiles, `lefts[m][k]`, by 1024 right columns at a time."""
    for start in range(0, right.shape[1], _BLOCK):
        columns = slice(start, min(start + _BLOCK, right.shape[1]))
        rights = [load(right[part(k), columns], _PREBUILT) for k in range(len(lefts[0]))]
        width = rights[0].shape[1]
        for m, stationary in enumerate(lefts):
            result = sbuf((TILE, width))
            for first in range(0, width, BANK):
                bank = slice(first, min(first + BANK, width))
                total = product(stationary, [tile[:, bank] for tile in rights])
                scalar_copy(total, out.dtype, result[:, bank])
            nisa.dma_copy(dst=out[part(m), columns], src=result, dge_mode=_PREBUILT)


@nki.jit
def square_blocks(left: Tensor, right: Tensor) -> Tensor:
    """Blocks of 1024 x 1024 outputs, each summed over all of K in PSUM."""
    out = hbm((left.shape[1], right.shape[1]))
    for m in range(left.shape[1] // _BLOCK):
        rows = part(m, _BLOCK)
        loaded = [load(left[part(k), rows], _PREBUILT) for k in range(left.shape[0] // TILE)]
        lefts = [[tile[:, part(i)] for tile in loaded] for i in range(_BLOCK // TILE)]
        _times_right(lefts, right, out[rows, :])
    return out


def _normalised_tiles(rows: Tensor) -> list[Tensor]:
    """RMSNorm of [128, 1024] in HBM, as eight transposed tiles."""
    x, sums, factor = load(rows, _PREBUILT), [], sbuf((TILE, 1))
    for half in (part(0, BANK), part(1, BANK)):
        squares, shares = sbuf((TILE, BANK)), sbuf((TILE, BANK))
        nisa.activation(dst=squares, op=nl.square, data=x[:, half])
        nisa.activation(dst=shares, op=nl.copy, data=squares, scale=1 / _BLOCK)
        sums.append(reduced(nl.add, shares))
    nisa.activation(dst=factor, op=nl.rsqrt, data=combined(nl.add, *sums))
    tiles = []
    for half in (part(0, BANK), part(1, BANK)):
        scaled = sbuf((TILE, BANK))
        nisa.activation(dst=scaled, op=nl.copy, data=x[:, half], scale=factor)
        for k in range(BANK // TILE):
            tiles.append(scalar_copy(transposed(scaled[:, part(k)]), x.dtype))
    return tiles


@nki.jit
def after_rmsnorm(x: Tensor, right: Tensor) -> Tensor:
    """`rmsnorm(x) @ right` in the blocks of `square_blocks`; x is [M, 1024]."""
    out = hbm((x.shape[0], right.shape[1]))
    for m in range(x.shape[0] // _BLOCK):
        rows = x[part(m, _BLOCK), :]
        lefts = [_normalised_tiles(rows[part(i), :]) for i in range(_BLOCK // TILE)]
        _times_right(lefts, right, out[part(m, _BLOCK), :])
    return out


@nki.jit
def back_to_back(left: Tensor, right: Tensor, repeats: int) -> Tensor:
    """One resident pair of tiles, multiplied `repeats` times."""
    total = product([load(left)] * repeats, [load(right)] * repeats)
    out = hbm(total.shape)
    nisa.dma_copy(dst=out, src=evict(total, nl.float32))
    return out
