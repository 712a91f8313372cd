"""The two-pass softmax, for a tile of queries that sees many keys.

    pass 1  Tensor: Q.T K, query-major                Vector: the row max
    pass 2  Tensor: K.T Q - row max, key-major, P V   Scalar: exp, from PSUM to SBUF

The row max is subtracted inside the matmul: it stands in extra rows of Q, against ones in K.
Key-major probabilities are what P V needs, so nothing is transposed, and with the true row max
known nothing is rescaled. The second Q.T K costs the Tensor engine what transposing P would. One
tile's first pass runs beside the second pass of the tile before, which keeps all engines busy.

For the `bounded` softmax, pass 1 reads only two tiles of keys.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hooks.scores import logit_scale, modifies_scores, modify_scores
from nkilib.kernels.matmul.products import accumulate
from nkilib.kernels.paged.scratch import MAX_TERMS, KVScratch
from nkilib.kernels.softmax.bounded import is_bounded, nan_past_margin, with_headroom
from nkilib.kernels.softmax.masks import WindowMasks, apply_mask, zero_unseen
from nkilib.kernels.softmax.scores import multiply_keys
from nkilib.kernels.spec.geometry import Geometry
from nkilib.kernels.spec.variant import Variant
from nkilib.kernels.spec.window import first_key_tile, key_tiles
from nkilib.kernels.tile.copies import dma_task, engine_copy, scalar_copy
from nkilib.kernels.tile.elementwise import reciprocal, scalar_tensor_op, tensor_op
from nkilib.kernels.tile.hardware import BANK, TILE, hbm_scratch, is_gen2, psum, sbuf
from nkilib.kernels.tile.integers import ceil_div, share
from nkilib.kernels.tile.tasks import (
    PipelineStep,
    Task,
    between,
    indexed_task,
    indexed_tasks,
    interleave,
    pause,
    prefetched,
    task,
)
from nkilib.kernels.tile.tensor_engine import matmul
from nkilib.kernels.tile.transpose import tensor_transpose
from nkilib.kernels.tile.types import Scalar, Span, Tensor, known

LATENCY = 24  # of a few dependent instructions, in the tasks' unit of 128 x 128 scores
_TILES_PER_BANK = BANK // TILE
_HEADS_PER_BANK = BANK // TILE
_MOST_HEADS = TILE // MAX_TERMS  # one transpose takes all their terms


@dataclass
class QueryTile(nl.NKIObject):
    """128 consecutive queries of one sequence, for some heads."""

    shape: Geometry
    variant: Variant
    index: int  # see `window`
    queries: Tensor  # SBUF [128 (feature), tiles of heads, 128 (query)]
    neg_sinks: Tensor  # SBUF [128, heads]
    output: Tensor  # SBUF [128 (query), heads, d]
    masks: WindowMasks


@dataclass
class QueryGroup(nl.NKIObject):
    """Query heads of a tile that share a KV head. The tiles are in SBUF."""

    tile: QueryTile
    scratch: KVScratch
    kv_head: int
    first: int  # among the tile's heads
    count: int
    stacked: Tensor  # [d, heads, 128 (query)], and below them `shift` if `_shares_matmul`
    shift: Tensor  # [MAX_TERMS, heads, 128 (query)]: the negated row max
    terms: Tensor  # [128 (query), MAX_TERMS, heads] bf16: the same, before it is transposed
    accumulator: Tensor  # [128 (query), heads, d + 1] fp32: P V, and the row sum
    row_max: Tensor | None = None  # [128 (query), heads] fp32: in scores, the sink included
    sink_terms: Tensor | None = None  # [128, heads]: exp(sink - row max)
    inverse_row_sum: Tensor | None = None


@dataclass
class ScratchChunk(nl.NKIObject):
    """The tiles of keys that one DMA brings, in one of the passes."""

    group: QueryGroup
    first: int
    stop: int
    is_first: bool
    keys: Tensor  # SBUF [depth, tiles, 128 (key)]
    values: Tensor  # pass 2: SBUF [128 (key), tiles, d + 1]
    bank_max: Tensor  # pass 1: SBUF [128 (query), heads, banks of keys + 1]


@dataclass
class ChunkProbabilities(nl.NKIObject):
    """Pass 2: as many heads as fill a bank, against a chunk."""

    chunk: ScratchChunk
    first: int  # among the heads of its group
    count: int
    tiles: list[Tensor | None]  # per tile of keys, SBUF [128 (key), heads * 128 (query)]


def _shares_matmul(tile: QueryTile) -> bool:
    """Whether the row max fits the matmul of K.T Q. If not, it takes a second one."""
    return tile.shape.d_head + MAX_TERMS <= TILE and not modifies_scores(tile.variant)


def _copy_aside(dst: Tensor, src: Tensor, scale: Scalar = 1.0) -> None:
    """Copy on the engine that the passes load less."""
    engine_copy(dst, src, scale, is_gen2())


def _reduce_scores(largest: Tensor, scores: Tensor, tile: QueryTile, first_tile: int) -> None:
    """The maxima of [queries, heads, keys] over the keys that each query sees."""
    width = scores.shape[2]
    if is_gen2():
        # The one PSUM port is the bottleneck, and the Scalar engine reads it a quarter faster.
        copied = sbuf(scores.shape, nl.float32)
        scalar_copy(copied, scores)
        scores = copied
        for index in range(width // TILE):
            mask = tile.masks.of_tile(tile.index, first_tile + index, TILE)
            if mask != None:
                edge = scores[:, :, index * TILE : (index + 1) * TILE]
                apply_mask(edge, edge, mask, largest)
    else:
        mask = tile.masks.of_tile(tile.index, first_tile, width)
        if mask != None:
            apply_mask(sbuf(scores.shape, nl.float32), scores, mask, largest)
            return
    nisa.tensor_reduce(dst=largest, op=nl.maximum, data=scores, axis=2, keepdims=True)


def _find_row_max(chunk: ScratchChunk, part: int) -> None:
    """One bank of keys against two heads."""
    group = chunk.group
    tile = group.tile
    layout = tile.shape.layout
    banks = chunk.bank_max.shape[2] - 1
    bank, pair = divmod(part, ceil_div(group.count, 2))
    if part == 0 and chunk.is_first:
        sinks = tile.neg_sinks[:, group.first : group.first + group.count]
        _copy_aside(chunk.bank_max[:, :, banks], sinks, -1.0 / logit_scale(tile.variant))
    elif part == 0:
        _copy_aside(chunk.bank_max[:, :, banks], known(group.row_max))
    first = bank * _TILES_PER_BANK
    stop = min(first + _TILES_PER_BANK, chunk.stop - chunk.first)
    keys = chunk.keys[:, first:stop, :].flatten_dims(1, 2)
    heads = min(2, group.count - 2 * pair)
    scores = psum((TILE, heads, BANK))[:, :, : keys.shape[1]]
    for offset in range(heads):
        head = group.first + 2 * pair + offset
        queries = layout.view(tile.queries, head)
        multiply_keys(scores[:, offset, :], queries, layout.partition(head), keys)
    largest = chunk.bank_max[:, 2 * pair : 2 * pair + heads, bank : bank + 1]
    _reduce_scores(largest, modify_scores(tile.variant, scores), tile, chunk.first + first)
    if bank == banks - 1 and 2 * pair + heads == group.count:
        group.row_max = sbuf((TILE, group.count), nl.float32)
        nisa.tensor_reduce(dst=group.row_max, op=nl.maximum, data=chunk.bank_max, axis=2)


def _stack_queries(group: QueryGroup) -> None:
    """Move narrow heads to the first partitions, so that one matmul takes several."""
    layout = group.tile.shape.layout
    if layout.per_tile > 1:
        for heads in layout.runs(group.tile.queries, group.first, group.count):
            dst = group.stacked[: layout.d_head, heads.offset :: layout.per_tile, :]
            _copy_aside(dst, heads.tiles)


def _split_row_max(group: QueryGroup) -> None:
    """Write each negated row max as bf16 terms that add up to it exactly."""
    tile = group.tile
    row_max = known(group.row_max)
    if is_bounded(tile.variant):
        row_max = with_headroom(tile.variant, row_max)
    rest = row_max
    for term in range(MAX_TERMS):
        if term > 0:
            rest = scalar_tensor_op(rest, nl.multiply, 1.0, nl.add, group.terms[:, term - 1, :])
        engine_copy(group.terms[:, term, :], rest, -1.0, True)
    sinks = tile.neg_sinks[:, group.first : group.first + group.count]
    scale = logit_scale(tile.variant)
    group.sink_terms = scalar_tensor_op(row_max, nl.multiply, -scale, nl.subtract, sinks)


def _place_row_max(group: QueryGroup) -> None:
    """A transpose gives each term a partition, and a trip through HBM puts heads side by side."""
    rows = sbuf((MAX_TERMS * group.count, 1, TILE), nl.bfloat16)
    tensor_transpose(rows, [group.terms.flatten_dims(1, 2)])
    stored = hbm_scratch(rows.shape, nl.bfloat16)
    nisa.dma_copy(dst=stored, src=rows)
    nisa.dma_copy(dst=group.shift, src=stored.reshape(group.shift.shape))
    sink_terms = known(group.sink_terms)
    nisa.activation(dst=sink_terms, op=nl.exp, data=sink_terms)


def _tiles_per_exp() -> int:
    """Two banks at once spare trn1's PSUM port; later chips need the banks for buffering."""
    return 2 if is_gen2() else 1


def _shifted_scores(part: ChunkProbabilities, first: int, stop: int) -> Tensor:
    """Scores less the row max, as [128 (key), tiles first:stop, heads * 128 (query)]."""
    group = part.chunk.group
    variant = group.tile.variant
    heads = slice(part.first, part.first + part.count)
    queries = group.stacked[:, heads, :].flatten_dims(1, 2)
    shift = group.shift[:, heads, :].flatten_dims(1, 2)
    scores = psum((TILE, stop - first, BANK))[:, :, : part.count * TILE]
    shifts = scores
    if modifies_scores(variant):  # the hook must see the scores by themselves
        shifts = psum((TILE, stop - first, BANK))[:, :, : part.count * TILE]
    for index in range(stop - first):
        matmul(scores[:, index, :], part.chunk.keys[:, first + index, :], queries)
        if not _shares_matmul(group.tile):
            matmul(shifts[:, index, :], group.scratch.ones, shift)
    if modifies_scores(variant):
        return tensor_op(shifts, nl.add, modify_scores(variant, scores))
    return scores


def _exponentiate(part: ChunkProbabilities, first: int) -> None:
    chunk = part.chunk
    tile = chunk.group.tile
    stop = min(chunk.stop - chunk.first, first + _tiles_per_exp())
    scores = _shifted_scores(part, first, stop)
    result = sbuf(scores.shape, nl.bfloat16)
    nisa.activation(dst=result, op=nl.exp, data=scores, scale=logit_scale(tile.variant))
    for index in range(first, stop):
        part.tiles[index] = result[:, index - first, :]
        zero_unseen(result[:, index - first, :], tile.shape, tile.index, chunk.first + index)


def _multiply_values(part: ChunkProbabilities) -> None:
    chunk = part.chunk
    for head in range(part.count):
        terms = []
        for index in range(len(part.tiles)):
            weights = known(part.tiles[index])[:, head * TILE : (head + 1) * TILE]
            terms.append((weights, chunk.values[:, index, :]))
        pv = psum((TILE, chunk.values.shape[2]))
        accumulate(pv, terms)
        running = chunk.group.accumulator[:, part.first + head, :]
        if chunk.is_first:
            scalar_copy(running, pv)
        else:
            nisa.tensor_tensor(dst=running, data1=pv, data2=running, op=nl.add)


def _invert_row_sum(group: QueryGroup) -> None:
    of_keys = group.accumulator[:, :, group.tile.shape.d_head]
    row_sum = scalar_tensor_op(of_keys, nl.multiply, 1.0, nl.add, known(group.sink_terms))
    if is_bounded(group.tile.variant):
        row_sum = nan_past_margin(row_sum)
    group.inverse_row_sum = reciprocal(row_sum)


def _normalise(group: QueryGroup, head: int) -> None:
    result = group.tile.output[:, group.first + head, :]
    inverse = known(group.inverse_row_sum)[:, head : head + 1]
    _copy_aside(result, group.accumulator[:, head, : result.shape[1]], inverse)


def _query_group(
    tile: QueryTile, scratch: KVScratch, kv_head: int, first: int, count: int
) -> QueryGroup:
    d_head = tile.shape.d_head
    shift = sbuf((MAX_TERMS, count, TILE), nl.bfloat16)
    if _shares_matmul(tile):
        stacked = sbuf((d_head + MAX_TERMS, count, TILE), nl.bfloat16)
        shift = stacked[d_head:]
    elif tile.shape.layout.per_tile > 1:
        stacked = sbuf((d_head, count, TILE), nl.bfloat16)
    else:
        stacked = tile.queries[:, first : first + count, :]
    terms = sbuf((TILE, MAX_TERMS, count), nl.bfloat16)
    accumulator = sbuf((TILE, count, d_head + 1), nl.float32)
    return QueryGroup(tile, scratch, kv_head, first, count, stacked, shift, terms, accumulator)


def _chunk_spans(tile: QueryTile, most_tiles: int) -> list[Span]:
    """All tiles of keys: whole banks of them, in chunks of even length."""
    spans = []
    for seen in key_tiles(tile.shape, tile.index):
        oldest, stop = seen
        banks = ceil_div(stop - oldest, _TILES_PER_BANK)
        count = ceil_div(banks, most_tiles // _TILES_PER_BANK)
        for index in range(count):
            first_bank, stop_bank = share(banks, index, count)
            first = oldest + first_bank * _TILES_PER_BANK
            spans.append((first, min(stop, oldest + stop_bank * _TILES_PER_BANK)))
    return spans


def _row_max_spans(tile: QueryTile, most_tiles: int) -> list[Span]:
    oldest = first_key_tile(tile.shape, tile.index)
    if is_bounded(tile.variant) and tile.index - oldest > 1:
        return [(oldest, oldest + 1), (tile.index, tile.index + 1)]
    return _chunk_spans(tile, most_tiles)


def _chunks(group: QueryGroup, spans: list[Span], depth: int) -> list[ScratchChunk]:
    tile = group.tile
    chunks = []
    for index in range(len(spans)):
        first, stop = spans[index]
        banks = ceil_div(stop - first, _TILES_PER_BANK)
        keys = sbuf((depth, stop - first, TILE), nl.bfloat16)
        values = sbuf((TILE, stop - first, tile.shape.d_head + 1), nl.bfloat16)
        # Heads innermost: a stride of over 16 bytes would halve the speed of each reduction.
        largest = sbuf((TILE, banks + 1, group.count), nl.float32)
        chunks.append(
            ScratchChunk(group, first, stop, index == 0, keys, values, largest.permute((0, 2, 1)))
        )
    return chunks


def _load_task(chunk: ScratchChunk, dst: Tensor, plane: Tensor) -> Task:
    group = chunk.group
    oldest = group.scratch.oldest
    return dma_task(dst, plane[:, group.kv_head, chunk.first - oldest : chunk.stop - oldest, :])


def _first_pass(group: QueryGroup, most_tiles: int) -> list[PipelineStep]:
    pairs = ceil_div(group.count, 2)
    steps = []
    for chunk in _chunks(group, _row_max_spans(group.tile, most_tiles), TILE):
        tiles = chunk.stop - chunk.first
        work = []
        for part in range(ceil_div(tiles, _TILES_PER_BANK) * pairs):
            in_bank = min(_TILES_PER_BANK, tiles - part // pairs * _TILES_PER_BANK)
            work.append(indexed_task(_find_row_max, chunk, part, 2 * in_bank + 1))
        steps.append(PipelineStep([_load_task(chunk, chunk.keys, group.scratch.keys[:TILE])], work))
    last = steps[-1]
    last.work = [task(_stack_queries, group)] + last.work
    last.work.extend([task(_split_row_max, group), pause(LATENCY), task(_place_row_max, group)])
    return steps


def _second_pass(group: QueryGroup, most_tiles: int, owed: list[Task]) -> list[PipelineStep]:
    """Each P V runs among the next heads' exponentials; `owed` holds what is left over."""
    first_row = TILE - group.tile.shape.d_head  # the last copy of the keys, above the ones
    keys = group.scratch.keys[first_row : first_row + group.stacked.shape[0]]
    steps = []
    for chunk in _chunks(group, _chunk_spans(group.tile, most_tiles), keys.shape[0]):
        tiles = chunk.stop - chunk.first
        loads = [_load_task(chunk, chunk.keys, keys)]
        loads.append(_load_task(chunk, chunk.values, group.scratch.values))
        work = []
        for first in range(0, group.count, _HEADS_PER_BANK):
            count = min(_HEADS_PER_BANK, group.count - first)
            part = ChunkProbabilities(chunk, first, count, [None] * tiles)
            own = []
            for index in range(0, tiles, _tiles_per_exp()):
                own.append(indexed_task(_exponentiate, part, index, count * _tiles_per_exp()))
            own.reverse()  # the diagonal first, as GpSimd has yet to mask it
            work.extend(between(own, 0, 2) + between(owed, 0, 1))
            work.extend(interleave(between(own, 2, len(own)), between(owed, 1, len(owed))))
            owed.clear()
            owed.append(task(_multiply_values, part))
        steps.append(PipelineStep(loads, work))
    owed.append(task(_invert_row_sum, group))
    owed.extend(indexed_tasks(_normalise, group, group.count))
    return steps


@dataclass
class TwoPasses(nl.NKIObject):
    """One tile's attention: each pass's first loads, and its other tasks."""

    first: PipelineStep
    second: PipelineStep


def plan_two_passes(tile: QueryTile, scratch: KVScratch, most_tiles: int) -> TwoPasses:
    """`most_tiles` of keys are in SBUF at once."""
    kv_heads = scratch.keys.shape[1]
    size = tile.output.shape[1] // kv_heads
    first = []
    second = []
    owed: list[Task] = []
    for kv_head in range(kv_heads):
        for start in range(0, size, _MOST_HEADS):
            count = min(_MOST_HEADS, size - start)
            group = _query_group(tile, scratch, kv_head, kv_head * size + start, count)
            first.extend(_first_pass(group, most_tiles))
            second.extend(_second_pass(group, most_tiles, owed))
    passes = TwoPasses(prefetched(first, 1), prefetched(second, 1))
    passes.second.work.extend(owed)
    return passes
