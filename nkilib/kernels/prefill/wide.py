"""Attention over many keys, in two sweeps, so that each score is read from PSUM once per sweep.

    sweep 1  Tensor: Q.T K, query-major                Vector: the rows' running maxima
    sweep 2  Tensor: K.T Q - maximum, key-major, P V   Scalar: exp, from PSUM to SBUF

The maximum rides in three more rows of Q, against rows of ones in K. Key-major probabilities are
what P V needs, so nothing is transposed, and with the true maximum known nothing is rescaled.
The second Q.T K costs the Tensor engine what transposing P would. One tile's first sweep runs
beside the second sweep of the tile before it, which keeps both other engines busy.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import multiply_keys
from nkilib.kernels.formats import inverse_of
from nkilib.kernels.geometry import first_key_tile
from nkilib.kernels.hardware import BANK, TILE, ceil_div, is_gen2, matmul, psum, sbuf, share
from nkilib.kernels.lanes import combine
from nkilib.kernels.masks import evict_scores
from nkilib.kernels.moves import dma_task, engine_copy, scalar_copy, tensor_transpose
from nkilib.kernels.prefill.archive import SHIFT_ROWS
from nkilib.kernels.prefill.edges import edge_mask, visible_columns
from nkilib.kernels.prefill.state import Work, heads_per_kv_head, query_head
from nkilib.kernels.tasks import Step, Task, between, interleave, pause, prefetched

_TILES_PER_BANK = BANK // TILE
_HEADS_PER_STRIP = _TILES_PER_BANK
_LATENCY = 24  # of a few dependent instructions, in the tasks' unit of 128 x 128 scores


@dataclass
class Queries(nl.NKIObject):
    """One tile's queries for one KV head."""

    work: Work
    first: int  # query heads of the pass
    count: int
    peak: Any = None  # SBUF [128 (query), heads] fp32: the largest score so far, or the sink
    terms: Any = None  # SBUF [128, SHIFT_ROWS * heads] bf16
    shifted: Any = None  # SBUF [d + SHIFT_ROWS, heads, 128 (query)]; at d 128, the rows of d alone
    shift: Any = None  # SBUF [SHIFT_ROWS, heads, 128]: the negated maximum
    sink_terms: Any = None  # SBUF [128, heads]: exp(sink - maximum)
    weighted: Any = None  # SBUF [128, heads, d + 1] fp32: P V, and the sum of P
    inverses: Any = None  # SBUF [128, heads]: of that sum with the sink's term


@dataclass
class Stretch(nl.NKIObject):
    """The keys that one DMA brings, in one of the sweeps."""

    queries: Queries
    first: int  # tiles
    stop: int
    is_first: bool
    is_last: bool
    keys: nl.NkiTensor  # SBUF [128 or d + SHIFT_ROWS, tiles, 128 (key)]
    values: Any = None  # SBUF [128 (key), tiles, d + 1]
    peaks: Any = None  # sweep 1: SBUF [128, heads, chunks + 1]


@dataclass
class Strip(nl.NKIObject):
    """Sweep 2: a few heads against a stretch."""

    stretch: Stretch
    first: int  # among the heads of its `Queries`
    count: int
    probabilities: list[Any]  # per tile, SBUF [128 (key), heads * 128 (query)]


def _copy_aside(dst: nl.NkiTensor, src: nl.NkiTensor, scale: Any = 1.0) -> None:
    """Copy on the engine that the sweeps load less."""
    engine_copy(dst, src, scale, is_gen2())


def _reduce_scores(peaks: nl.NkiTensor, sums: nl.NkiTensor, work: Work, first_tile: int) -> None:
    """The maxima of PSUM [queries, heads, keys] over the keys that each query sees."""
    scores = sums
    if is_gen2():
        # The one PSUM port is the bottleneck, and the Scalar engine reads it a quarter faster.
        scores = sbuf(sums.shape, nl.float32)
        scalar_copy(scores, sums)
        for tile in range(sums.shape[2] // TILE):
            mask = edge_mask(work, first_tile + tile, TILE)
            if mask != None:
                edge = scores[:, :, tile * TILE : (tile + 1) * TILE]
                evict_scores(edge, edge, mask, peaks)
    else:
        mask = edge_mask(work, first_tile, sums.shape[2])
        if mask != None:
            evict_scores(sbuf(sums.shape, nl.float32), sums, mask, peaks)
            return
    nisa.tensor_reduce(dst=peaks, op=nl.maximum, data=scores, axis=2, keepdims=True)


def _find_peaks(stretch: Stretch, step: int) -> None:
    """One bank of keys against two heads."""
    queries = stretch.queries
    work = queries.work
    chunks = ceil_div(stretch.stop - stretch.first, _TILES_PER_BANK)
    chunk, pair = divmod(step, ceil_div(queries.count, 2))
    if step == 0:
        # Heads innermost: a stride of over 16 bytes would halve the speed of each reduction.
        stretch.peaks = sbuf((TILE, chunks + 1, queries.count), nl.float32).permute((0, 2, 1))
        if stretch.is_first:
            sinks = work.sequence.negated_sinks[:, queries.first : queries.first + queries.count]
            _copy_aside(stretch.peaks[:, :, chunks], sinks, -1.0 / work.sequence.shape.scale)
        else:
            _copy_aside(stretch.peaks[:, :, chunks], queries.peak)
    tile = chunk * _TILES_PER_BANK
    stop = min(tile + _TILES_PER_BANK, stretch.stop - stretch.first)
    keys = stretch.keys[:, tile:stop, :].flatten_dims(1, 2)
    heads = min(2, queries.count - 2 * pair)
    sums = psum((TILE, heads, BANK))[:, :, : keys.shape[1]]
    for head in range(heads):
        rows, partition = query_head(work, queries.first + 2 * pair + head)
        multiply_keys(sums[:, head, :], rows, partition, keys)
    peaks = stretch.peaks[:, 2 * pair : 2 * pair + heads, chunk : chunk + 1]
    _reduce_scores(peaks, sums, work, stretch.first + tile)
    if chunk == chunks - 1 and 2 * pair + heads == queries.count:
        queries.peak = sbuf((TILE, queries.count), nl.float32)
        nisa.tensor_reduce(dst=queries.peak, op=nl.maximum, data=stretch.peaks, axis=2)


def _copy_queries(queries: Queries, _: int) -> None:
    """Stack the heads in the array's upper half, above room for their maxima."""
    work = queries.work
    d_head = work.sequence.shape.d_head
    if d_head == TILE:
        queries.shifted = work.queries[:, queries.first : queries.first + queries.count, :]
        queries.shift = sbuf((SHIFT_ROWS, queries.count, TILE), nl.bfloat16)
        return
    queries.shifted = sbuf((d_head + SHIFT_ROWS, queries.count, TILE), nl.bfloat16)
    queries.shift = queries.shifted[d_head:]
    for offset in range(min(2, queries.count)):
        tile, half = divmod(queries.first + offset, 2)
        stop = tile + ceil_div(queries.count - offset, 2)
        heads = work.queries[half * d_head : (half + 1) * d_head, tile:stop, :]
        _copy_aside(queries.shifted[:d_head, offset::2, :], heads)


def _split_peaks(queries: Queries, _: int) -> None:
    """Write each negated maximum as bf16 terms that add up to it exactly."""
    sequence = queries.work.sequence
    terms = sbuf((TILE, SHIFT_ROWS, queries.count), nl.bfloat16)
    rest = queries.peak
    for row in range(SHIFT_ROWS):
        if row > 0:
            rest = combine(rest, nl.multiply, 1.0, nl.add, terms[:, row - 1, :])
        nisa.tensor_scalar(terms[:, row, :], rest, nl.multiply, -1.0, engine=nisa.engine.vector)
    queries.terms = terms.flatten_dims(1, 2)
    sinks = sequence.negated_sinks[:, queries.first : queries.first + queries.count]
    queries.sink_terms = combine(
        queries.peak, nl.multiply, -sequence.shape.scale, nl.subtract, sinks
    )


def _place_peaks(queries: Queries, _: int) -> None:
    """A transpose gives each term a partition, and a trip through HBM puts heads side by side."""
    rows = sbuf((queries.terms.shape[1], 1, TILE), nl.bfloat16)
    tensor_transpose(rows, [queries.terms])
    scratch = nl.ndarray(rows.shape, dtype=nl.bfloat16, buffer=nl.private_hbm)
    nisa.dma_copy(dst=scratch, src=rows)
    nisa.dma_copy(dst=queries.shift, src=scratch.reshape(queries.shift.shape))
    nisa.activation(dst=queries.sink_terms, op=nl.exp, data=queries.sink_terms)


def _tiles_per_exp() -> int:
    """Two banks at once spare trn1's PSUM port; later chips need the banks for buffering."""
    return 2 if is_gen2() else 1


def _hide_unseen(probabilities: nl.NkiTensor, work: Work, tile: int) -> None:
    """Zero an edge tile [key, heads * query]. Selecting also removes what overflowed."""
    first, last = visible_columns(work, tile, TILE)
    heads = probabilities.shape[1] // TILE
    for edge in ((last < TILE, 1, last), (first > -TILE, -1, -first)):
        is_cut, sign, offset = edge
        if is_cut:
            nisa.affine_select(
                dst=probabilities,
                pattern=[[0, heads], [sign, TILE]],
                channel_multiplier=-sign,
                on_true_tile=probabilities,
                on_false_value=0.0,
                cmp_op=nl.greater_equal,
                offset=offset,
            )


def _exponentiate(strip: Strip, first: int) -> None:
    stretch = strip.stretch
    queries = stretch.queries
    sequence = queries.work.sequence
    tiles = stretch.stop - stretch.first
    stop = min(tiles, first + _tiles_per_exp())
    sums = psum((TILE, stop - first, BANK))[:, :, : strip.count * TILE]
    moving = queries.shifted[:, strip.first : strip.first + strip.count, :].flatten_dims(1, 2)
    for tile in range(first, stop):
        dst = sums[:, tile - first, :]
        matmul(dst, stretch.keys[:, tile, :], moving)
        if sequence.shape.d_head == TILE:
            shift = queries.shift[:, strip.first : strip.first + strip.count, :].flatten_dims(1, 2)
            matmul(dst, sequence.history.ones, shift)
    result = sbuf(sums.shape, nl.bfloat16)
    nisa.activation(dst=result, op=nl.exp, data=sums, scale=sequence.shape.scale)
    for tile in range(first, stop):
        strip.probabilities[tile] = result[:, tile - first, :]
        _hide_unseen(strip.probabilities[tile], queries.work, stretch.first + tile)


def _weigh(strip: Strip, _: int) -> None:
    stretch = strip.stretch
    queries = stretch.queries
    _, tiles, width = stretch.values.shape
    if stretch.is_first and strip.first == 0:
        queries.weighted = sbuf((TILE, queries.count, width), nl.float32)
    for head in range(strip.count):
        sums = psum((TILE, width))
        for tile in range(tiles):
            weights = strip.probabilities[tile][:, head * TILE : (head + 1) * TILE]
            matmul(sums, weights, stretch.values[:, tile, :])
        running = queries.weighted[:, strip.first + head, :]
        if stretch.is_first:
            scalar_copy(running, sums)
        else:
            nisa.tensor_tensor(dst=running, data1=sums, data2=running, op=nl.add)


def _invert_totals(queries: Queries, _: int) -> None:
    sums = queries.weighted[:, :, queries.weighted.shape[2] - 1]
    totals = combine(sums, nl.multiply, 1.0, nl.add, queries.sink_terms)
    queries.inverses = inverse_of(totals)


def _normalise(queries: Queries, head: int) -> None:
    result = queries.work.attended[:, queries.first + head, :]
    _copy_aside(
        result, queries.weighted[:, head, : result.shape[1]], queries.inverses[:, head : head + 1]
    )


def _stretches(queries: Queries, most_tiles: int, rows: int) -> list[Stretch]:
    work = queries.work
    oldest = first_key_tile(work.sequence.shape, work.tile.index)
    tiles = work.tile.index + 1 - oldest
    # Whole banks of keys, in stretches of even length.
    banks = ceil_div(tiles, _TILES_PER_BANK)
    count = ceil_div(banks, most_tiles // _TILES_PER_BANK)
    stretches = []
    for index in range(count):
        start, stop = share(banks, index, count)
        start = start * _TILES_PER_BANK
        stop = min(tiles, stop * _TILES_PER_BANK)
        keys = sbuf((rows, stop - start, TILE), nl.bfloat16)
        stretches.append(
            Stretch(queries, oldest + start, oldest + stop, index == 0, stop == tiles, keys)
        )
    return stretches


def _archived(stretch: Stretch, plane: nl.NkiTensor, kv_head: int) -> nl.NkiTensor:
    oldest = stretch.queries.work.sequence.history.oldest
    return plane[:, kv_head, stretch.first - oldest : stretch.stop - oldest, :]


def _first_sweep(queries: Queries, kv_head: int, most_tiles: int) -> list[Step]:
    work = queries.work
    pairs = ceil_div(queries.count, 2)
    steps: list[Step] = []
    for stretch in _stretches(queries, most_tiles, TILE):
        tasks: list[Task] = []
        for step in range(ceil_div(stretch.stop - stretch.first, _TILES_PER_BANK) * pairs):
            tiles = min(
                _TILES_PER_BANK, stretch.stop - stretch.first - step // pairs * _TILES_PER_BANK
            )
            tasks.append((2 * tiles + 1, _find_peaks, stretch, step))
        keys = _archived(stretch, work.sequence.history.keys[:TILE], kv_head)
        steps.append(([dma_task(stretch.keys, keys)], tasks))
    steps[-1] = (steps[-1][0], [(1, _copy_queries, queries, 0)] + steps[-1][1])
    steps[-1][1].extend(
        [(1, _split_peaks, queries, 0), pause(_LATENCY), (1, _place_peaks, queries, 0)]
    )
    return steps


def _second_sweep(queries: Queries, kv_head: int, most_tiles: int, owed: list[Task]) -> list[Step]:
    """Each strip's P V runs among the next one's exponentials; `owed` holds what is left over."""
    archive = queries.work.sequence.history
    d_head = queries.work.sequence.shape.d_head
    keys = archive.keys[:TILE] if d_head == TILE else archive.keys[TILE - d_head :]
    steps: list[Step] = []
    for stretch in _stretches(queries, most_tiles, keys.shape[0]):
        tiles = stretch.stop - stretch.first
        stretch.values = sbuf((TILE, tiles, d_head + 1), nl.bfloat16)
        loads = [dma_task(stretch.keys, _archived(stretch, keys, kv_head))]
        loads.append(dma_task(stretch.values, _archived(stretch, archive.values, kv_head)))
        tasks: list[Task] = []
        for first in range(0, queries.count, _HEADS_PER_STRIP):
            strip = Strip(
                stretch, first, min(_HEADS_PER_STRIP, queries.count - first), [None] * tiles
            )
            own: list[Task] = []
            for tile in range(0, tiles, _tiles_per_exp()):
                own.append((strip.count * _tiles_per_exp(), _exponentiate, strip, tile))
            own.reverse()  # the diagonal first, as GpSimd has yet to mask it
            tasks.extend(between(own, 0, 2) + between(owed, 0, 1))
            tasks.extend(interleave(between(own, 2, len(own)), between(owed, 1, len(owed))))
            owed.clear()
            owed.append((1, _weigh, strip, 0))
        steps.append((loads, tasks))
    owed.append((1, _invert_totals, queries, 0))
    for head in range(queries.count):
        owed.append((1, _normalise, queries, head))
    return steps


@dataclass
class Sweeps(nl.NKIObject):
    """One tile's attention: each sweep's first loads and its tasks, and what is left to do."""

    first: Step
    second: Step
    owed: list[Task]


def plan_sweeps(work: Work, most_tiles: int) -> Sweeps:
    group = heads_per_kv_head(work.sequence)
    first: list[Step] = []
    second: list[Step] = []
    owed: list[Task] = []
    for kv_head in range(work.sequence.heads.kv_count):
        for start in range(0, group, TILE // SHIFT_ROWS):
            queries = Queries(work, kv_head * group + start, min(TILE // SHIFT_ROWS, group - start))
            first.extend(_first_sweep(queries, kv_head, most_tiles))
            second.extend(_second_sweep(queries, kv_head, most_tiles, owed))
    return Sweeps(prefetched(first, 1), prefetched(second, 1), owed)


def wide_tasks(work: Any, earlier: Any) -> list[Task]:
    """One round's attention: the first sweep of one tile and the second of another, or None."""
    tasks: list[Task] = []
    if work != None:
        tasks = work.attention.first[1] + work.attention.second[0] + [pause(2 * _LATENCY)]
    if earlier == None:
        return tasks
    return interleave(tasks, earlier.attention.second[1] + earlier.attention.owed)
