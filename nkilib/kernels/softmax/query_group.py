"""What both passes of the two-pass softmax work on: groups of query heads, and chunks of keys."""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.hooks.scores import modifies_scores
from nkilib.kernels.paged.scratch import MAX_TERMS, KVScratch
from nkilib.kernels.softmax.bounded import is_bounded
from nkilib.kernels.softmax.masks import WindowMasks
from nkilib.kernels.spec.geometry import Geometry
from nkilib.kernels.spec.variant import Variant
from nkilib.kernels.spec.window import key_tiles
from nkilib.kernels.tile.copies import as_bulk, dma_task, engine_copy
from nkilib.kernels.tile.hardware import BANK, TILE, is_gen2, sbuf
from nkilib.kernels.tile.integers import ceil_div, share
from nkilib.kernels.tile.tasks import Task
from nkilib.kernels.tile.types import Scalar, Span, Tensor

TILES_PER_BANK = BANK // TILE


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
    stacked: Tensor  # [d, heads, 128 (query)], and below them `shift` if `shares_matmul`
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
    skipped: int = 0  # pass 1: columns at the start of `keys` that are not loaded


def shares_matmul(tile: QueryTile) -> bool:
    """Whether the row max fits the matmul of K.T Q. If not, it takes a second one."""
    return tile.shape.d_head + MAX_TERMS <= TILE and not modifies_scores(tile.variant)


def copy_aside(tile: QueryTile, dst: Tensor, src: Tensor, scale: Scalar = 1.0) -> None:
    """Copy on the engine that the passes load less."""
    engine_copy(dst, src, scale, is_gen2() or is_bounded(tile.variant))


def query_group(
    tile: QueryTile, scratch: KVScratch, kv_head: int, first: int, count: int
) -> QueryGroup:
    d_head = tile.shape.d_head
    shift = sbuf((MAX_TERMS, count, TILE), nl.bfloat16)
    if shares_matmul(tile):
        stacked = sbuf((d_head + MAX_TERMS, count, TILE), nl.bfloat16)
        shift = stacked[d_head:]
    elif tile.shape.layout.per_tile > 1:
        stacked = sbuf((d_head, count, TILE), nl.bfloat16)
    else:
        stacked = tile.queries[:, first : first + count, :]
    terms = sbuf((TILE, MAX_TERMS, count), nl.bfloat16)
    accumulator = sbuf((TILE, count, d_head + 1), nl.float32)
    return QueryGroup(tile, scratch, kv_head, first, count, stacked, shift, terms, accumulator)


def chunk_spans(tile: QueryTile, most_tiles: int) -> list[Span]:
    """All tiles of keys: whole banks of them, in chunks of even length."""
    spans = []
    for seen in key_tiles(tile.shape, tile.index):
        oldest, stop = seen
        banks = ceil_div(stop - oldest, TILES_PER_BANK)
        count = ceil_div(banks, most_tiles // TILES_PER_BANK)
        for index in range(count):
            first_bank, stop_bank = share(banks, index, count)
            first = oldest + first_bank * TILES_PER_BANK
            spans.append((first, min(stop, oldest + stop_bank * TILES_PER_BANK)))
    return spans


def scratch_chunks(group: QueryGroup, spans: list[Span], depth: int) -> list[ScratchChunk]:
    tile = group.tile
    chunks = []
    for index in range(len(spans)):
        first, stop = spans[index]
        banks = ceil_div(stop - first, TILES_PER_BANK)
        keys = sbuf((depth, stop - first, TILE), nl.bfloat16)
        values = sbuf((TILE, stop - first, tile.shape.d_head + 1), nl.bfloat16)
        # Heads innermost: a stride of over 16 bytes would halve the speed of each reduction.
        largest = sbuf((TILE, banks + 1, group.count), nl.float32)
        chunks.append(
            ScratchChunk(group, first, stop, index == 0, keys, values, largest.permute((0, 2, 1)))
        )
    return chunks


def load_task(chunk: ScratchChunk, dst: Tensor, plane: Tensor) -> Task:
    group = chunk.group
    oldest = group.scratch.oldest
    source = plane[:, group.kv_head, chunk.first - oldest : chunk.stop - oldest, :]
    return as_bulk([dma_task(dst, source)])[0]
