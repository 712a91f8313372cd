"""Each kernel does one thing that a device is reported to get wrong. See docs/rules.md."""

import nki
import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.hardware import TILE, is_gen2, psum
from nkilib.selftest.kernels.tiles import in_scratch, loaded, published

RUN = 4  # consecutive rows that one index gathers


def _like(tile: nl.NkiTensor) -> nl.NkiTensor:
    return nl.ndarray(tile.shape, dtype=tile.dtype, buffer=nl.sbuf)


@nki.jit
def gather_after_dead_input(data: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    """Two gathers, so that the second's result may be placed over the first's input."""
    columns = loaded(indices)
    tile = loaded(data)
    for _ in range(2):
        gathered = _like(tile)
        nisa.nc_n_gather(dst=gathered, data=tile, indices=columns)
        tile = gathered
    return published(tile)


@nki.jit
def gather_across_rows(table: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    return _gathered(table, indices, RUN)


@nki.jit
def gather_rows(table: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    return _gathered(table, indices, 1)


def _gathered(table: nl.NkiTensor, indices: nl.NkiTensor, run: int) -> nl.NkiTensor:
    count, width = indices.shape[0], table.shape[1]
    tile = nl.ndarray((count, run * width), dtype=table.dtype, buffer=nl.sbuf)
    pattern = [[width, count], [1, run * width]]
    nisa.dma_copy(dst=tile, src=table.ap(pattern, vector_offset=loaded(indices), indirect_dim=0))
    return published(tile)


@nki.jit
def scatter_rows(table: nl.NkiTensor, rows: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    count, width = rows.shape
    scratch = in_scratch(table)
    dst = scratch.ap([[width, count], [1, width]], vector_offset=loaded(indices), indirect_dim=0)
    nisa.dma_copy(dst=dst, src=loaded(rows))
    return published(scratch)


@nki.jit
def transpose(data: nl.NkiTensor) -> nl.NkiTensor:
    dtype = nl.float32 if is_gen2() else data.dtype
    result = nl.ndarray((data.shape[1], data.shape[0]), dtype=dtype, buffer=nl.psum)
    nisa.nc_transpose(dst=result, data=loaded(data), engine=nisa.engine.tensor)
    return published(result)


@nki.jit
def product(left: nl.NkiTensor, right: nl.NkiTensor) -> nl.NkiTensor:
    result = psum((left.shape[1], right.shape[1]))
    nisa.nc_matmul(dst=result, stationary=loaded(left), moving=loaded(right))
    return published(result)


@nki.jit
def sums_in_one_bank(left: nl.NkiTensor, right: nl.NkiTensor) -> nl.NkiTensor:
    """[128, terms, 128] by [128, terms, 512]: four sums, each in a quarter of a PSUM bank."""
    stationary, moving = loaded(left), loaded(right)
    result = psum((TILE, right.shape[2]))
    for start in range(0, right.shape[2], TILE):
        for term in range(left.shape[1]):
            nisa.nc_matmul(
                dst=result[:, start : start + TILE],
                stationary=stationary[:, term, :],
                moving=moving[:, term, start : start + TILE],
            )
    return published(result)


@nki.jit
def copy_flagged_rows(old: nl.NkiTensor, new: nl.NkiTensor, flags: nl.NkiTensor) -> nl.NkiTensor:
    tile = loaded(old)
    predicate = loaded(flags).broadcast(1, tile.shape[1])
    nisa.tensor_copy_predicated(dst=tile, src=loaded(new), predicate=predicate)
    return published(tile)
