"""Kernels that mostly move data, and one chain of tiny instructions."""

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import (
    TILE,
    Tensor,
    combined,
    evict,
    hbm,
    load,
    part,
    reduced,
    sbuf,
    transposed,
)


@nki.jit
def add(a: Tensor, b: Tensor, rows: int, columns: int, prebuilt: bool = False) -> Tensor:
    """`a + b` in [rows, columns] tiles, with prebuilt descriptors or the default ones."""
    mode = nisa.dge_mode.none if prebuilt else nisa.dge_mode.unknown
    out = hbm(a.shape)
    for i in range(a.shape[0] // rows):
        for j in range(a.shape[1] // columns):
            tile = (part(i, rows), part(j, columns))
            total = combined(nl.add, load(a[tile], mode), load(b[tile], mode))
            nisa.dma_copy(dst=out[tile], src=total, dge_mode=mode)
    return out


@nki.jit
def transpose(a: Tensor) -> Tensor:
    out = hbm((a.shape[1], a.shape[0]))
    for i in range(a.shape[0] // TILE):
        for j in range(a.shape[1] // TILE):
            tile = evict(transposed(load(a[part(i), part(j)])), a.dtype)
            nisa.dma_copy(dst=out[part(j), part(i)], src=tile)
    return out


@nki.jit
def copy(a: Tensor) -> Tensor:
    """One load and one store."""
    out = hbm(a.shape, a.dtype)
    nisa.dma_copy(dst=out, src=load(a))
    return out


@nki.jit
def read_all(a: Tensor) -> Tensor:
    """Each core loads its share of the tiles `a[i]`, and stores a column of its last."""
    core, cores = nl.program_id(0), nl.num_programs(0)
    out = hbm((cores, TILE, 1), a.dtype)
    for i in range(core, a.shape[0], cores):
        tile = load(a[i], nisa.dge_mode.hwdge)
    nisa.dma_copy(dst=out[core], src=tile[:, 0:1])
    return out


@nki.jit
def sum_all(a: Tensor) -> Tensor:
    """Load each of the tiles `a[i]`, and sum them all along their rows."""
    total, out = reduced(nl.add, load(a[0])), hbm((TILE, 1))
    for i in range(1, a.shape[0]):
        total = combined(nl.add, total, reduced(nl.add, load(a[i])))
    nisa.dma_copy(dst=out, src=total)
    return out


@nki.jit
def scalar_chain(a: Tensor, repeats: int) -> Tensor:
    """Halve a [128, 1] tile `repeats` times, each from the last result."""
    value = load(a)
    for _ in range(repeats):
        previous, value = value, sbuf(a.shape)
        nisa.activation(dst=value, op=nl.copy, data=previous, scale=0.5)
    out = hbm(a.shape)
    nisa.dma_copy(dst=out, src=value)
    return out
