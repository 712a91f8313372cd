"""Moving tiles about: broadcasts, copies and transposes, by the best route of each generation."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.finite import isolating_identity
from nkilib.kernels.hardware import (
    BANK,
    HALF_TILE,
    TILE,
    ceil_div,
    core_index,
    is_gen2,
    matmul,
    psum,
    sbuf,
)
from nkilib.kernels.lanes import apply, ramp
from nkilib.kernels.tasks import Task, pause


def repeat(tile: nl.NkiTensor, dim: int, count: int) -> nl.NkiTensor:
    """A view with a new free axis along which the tile repeats."""
    return tile.expand_dim(dim).broadcast(dim, count)


def spread(column: nl.NkiTensor, outer: int, inner: int) -> nl.NkiTensor:
    """View a [P, 1] column as [P, outer, inner]."""
    return repeat(column.broadcast(1, outer), 2, inner)


def copy_rows(dst: nl.NkiTensor, src: nl.NkiTensor, flags: nl.NkiTensor) -> None:
    """Copy the partitions of a [P, m, n] tile whose uint8 flag [P, 1] is set."""
    predicate = converted(spread(flags, src.shape[1], src.shape[2]), nl.uint8)  # rule R14
    nisa.tensor_copy_predicated(dst=dst, src=src, predicate=predicate)


def load_broadcast(source: nl.NkiTensor, start: int, count: int) -> nl.NkiTensor:
    """Load `count` consecutive elements of a whole HBM tensor into every partition, as fp32."""
    tile = sbuf((TILE, count), nl.float32)
    nisa.dma_copy(dst=tile, src=source.ap([[0, TILE], [1, count]], offset=start))
    return tile


def converted(tile: nl.NkiTensor, dtype: Any) -> nl.NkiTensor:
    result = sbuf(tile.shape, dtype)
    nisa.tensor_copy(dst=result, src=tile, engine=nisa.engine.vector)
    return result


def scalar_copy(dst: nl.NkiTensor, src: nl.NkiTensor, scale: Any = 1.0) -> None:
    """Copy on the Scalar engine, where trn1 has no `tensor_copy`."""
    nisa.activation(dst=dst, op=nl.copy, data=src, scale=scale)


def engine_copy(dst: nl.NkiTensor, src: nl.NkiTensor, scale: Any, on_vector: bool) -> None:
    """dst = src * scale, on the Vector or the Scalar engine."""
    if on_vector:
        nisa.tensor_scalar(dst, src, op0=nl.multiply, operand0=scale, engine=nisa.engine.vector)
    else:
        scalar_copy(dst, src, scale)


def from_other_core(tile: nl.NkiTensor) -> nl.NkiTensor:
    """Send a tile to the other core, and return the like tile that it sends."""
    other = 1 - core_index()
    received = sbuf(tile.shape, tile.dtype)
    nisa.sendrecv(src=tile, dst=received, send_to_rank=other, recv_from_rank=other, pipe_id=0)
    return received


def identity_matrix(size: int, dtype: Any) -> nl.NkiTensor:
    return apply(ramp(size, size, 0, 1, -1), nl.equal, 0.0, dtype=dtype)


def transposed_in_psum(sources: list[nl.NkiTensor], identity: Any = None) -> nl.NkiTensor:
    """Transpose like [rows, width] tiles into one PSUM bank, as [width, len(sources), rows].

    On trn1 narrow tiles are multiplied by an identity matrix (rule R11). Pass one to reuse it.
    """
    first = sources[0]
    rows, width = first.shape
    if is_gen2() and width < HALF_TILE and identity == None:
        identity = identity_matrix(rows, first.dtype)
    dtype = nl.float32 if is_gen2() else first.dtype
    # An even pitch keeps 16-bit results on the 4-byte boundaries that PSUM needs.
    bank = psum((width, len(sources), rows + rows % 2), dtype)[:, :, :rows]
    for index in range(len(sources)):
        if identity == None:
            nisa.nc_transpose(dst=bank[:, index, :], data=sources[index], engine=nisa.engine.tensor)
        else:
            matmul(bank[:, index, :], sources[index], identity[:rows, :rows])
    return bank


def transposes_per_bank(rows: int) -> int:
    return BANK // (rows + rows % 2)


def tensor_transpose(
    dst: nl.NkiTensor, sources: list[nl.NkiTensor], scale: Any = 1.0, identity: Any = None
) -> None:
    """dst[:, i, :] = sources[i].T * scale, through the Tensor and Scalar engines."""
    step = transposes_per_bank(sources[0].shape[0])
    for first in range(0, len(sources), step):
        stop = min(first + step, len(sources))
        scalar_copy(dst[:, first:stop, :], transposed_in_psum(sources[first:stop], identity), scale)


@dataclass
class Transpose(nl.NKIObject):
    """Turns a token-major tile into a stack of feature-major ones."""

    dst: nl.NkiTensor  # SBUF [128 (feature), ceil(width / 128), rows]
    src: nl.NkiTensor  # [rows, width]; in SBUF, or in HBM if `by_dma`
    by_dma: bool  # trn2 and later: spares the Tensor engine, at a few microseconds' latency
    identity: Any = None  # see `isolating_identity`


def transpose_parts(width: int, by_dma: bool) -> int:
    """How many calls of `transpose_part` a tile of this width takes."""
    return 1 if by_dma else ceil_div(width, BANK)


def transpose_part(work: Transpose, part: int) -> None:
    width = work.src.shape[1]
    start = 0 if work.by_dma else part * BANK
    stop = width if work.by_dma else min(width, start + BANK)
    whole = stop - stop % TILE
    if whole > start:
        _transpose_columns(work, start, whole, TILE)
    if stop > whole:
        _transpose_columns(work, whole, stop, stop - whole)


def _transpose_columns(work: Transpose, start: int, stop: int, width: int) -> None:
    count = (stop - start) // width
    dst = work.dst[:width, start // TILE : start // TILE + count, :]
    src = work.src[:, start:stop].reshape_dim(1, (count, width))
    if work.by_dma:
        nisa.dma_transpose(dst=dst.expand_dim(1), src=src.expand_dim(1), axes=(3, 1, 2, 0))
        return
    sources = []
    for index in range(count):
        sources.append(src[:, index, :])
    tensor_transpose(dst, sources, 1.0, work.identity)


def _isolate(work: Transpose, _: int) -> None:
    work.identity = isolating_identity(work.src)


def transpose_tasks(
    dst: nl.NkiTensor, src: nl.NkiTensor, by_dma: bool, isolates: bool = False
) -> list[Task]:
    """Tasks that carry out a `Transpose`, weighted in Tensor cycles.

    With `isolates`, a row that is not finite spoils no other, and may be overwritten in `src`.
    """
    work = Transpose(dst, src, by_dma)
    tasks: list[Task] = []
    if isolates and is_gen2() and src.shape[0] > 1:
        tasks.extend([(1, _isolate, work, 0), pause(src.shape[1])])
    for part in range(transpose_parts(src.shape[1], by_dma)):
        tasks.append((1 if by_dma else BANK, transpose_part, work, part))
    return tasks


def feature_stack(width: int) -> nl.NkiTensor:
    """Room for `width` features of one token tile: [128 (feature), tiles, 128 (token)]."""
    return sbuf((TILE, ceil_div(width, TILE), TILE), nl.bfloat16)


def _copy(pair: tuple[nl.NkiTensor, nl.NkiTensor], is_bulk: int) -> None:
    dst, src = pair
    mode = nisa.dge_mode.unknown
    if is_bulk and dst.dtype == src.dtype:
        mode = nisa.dge_mode.none if is_gen2() else nisa.dge_mode.hwdge
    nisa.dma_copy(dst=dst, src=src, dge_mode=mode)


def dma_task(dst: nl.NkiTensor, src: nl.NkiTensor) -> Task:
    return (1, _copy, (dst, src), 0)


def as_bulk(copies: list[Task]) -> list[Task]:
    """Keep `dma_task`s off GpSimd's queue, where gathers would have to wait for all of them."""
    tasks: list[Task] = []
    for task in copies:
        tasks.append((task[0], task[1], task[2], 1))
    return tasks


def _fill(work: tuple[nl.NkiTensor, float], _: int) -> None:
    nisa.memset(dst=work[0], value=work[1], engine=nisa.engine.vector)


def fill_task(tile: nl.NkiTensor, value: float) -> Task:
    return (1, _fill, (tile, value), 0)


def load_transposed_tasks(
    dst: nl.NkiTensor, src: nl.NkiTensor, isolates: bool
) -> tuple[list[Task], list[Task]]:
    """Bring HBM rows into a feature stack. Returns the DMA, and the work that waits for it."""
    if not is_gen2():
        return transpose_tasks(dst, src, True), []
    staged = sbuf(src.shape, src.dtype)
    return [dma_task(staged, src)], transpose_tasks(dst, staged, False, isolates)
