"""`left.T @ right` at each stage of AWS's tutorials: left is [K, M], right is [K, N]."""

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import BANK, TILE, Tensor, evict, hbm, load, part, product, psum, sbuf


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
                nisa.nc_matmul(dst=total, stationary=stationary, moving=moving, accumulate=k > 0)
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
def back_to_back(left: Tensor, right: Tensor, repeats: int) -> Tensor:
    """One resident pair of tiles, multiplied `repeats` times."""
    total = product([load(left)] * repeats, [load(right)] * repeats)
    out = hbm(total.shape)
    nisa.dma_copy(dst=out, src=evict(total, nl.float32))
    return out
