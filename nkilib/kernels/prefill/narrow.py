"""Attention for windows of up to a tile: one block of keys, from two tiles that stay in SBUF."""

from typing import Any

import nki.language as nl

from nkilib.kernels.attention import PIPELINE_DEPTH, Block, Chunk, Pipeline, Softmax, Unit
from nkilib.kernels.folding import make_fold
from nkilib.kernels.hardware import TILE, is_gen2
from nkilib.kernels.lanes import apply, combine, ramp
from nkilib.kernels.masks import Mask, column_numbers, make_mask
from nkilib.kernels.prefill.edges import edge_mask, visible_columns
from nkilib.kernels.prefill.state import (
    Sequence,
    Work,
    filling_array,
    heads_per_kv_head,
    query_head,
    transposed_keys,
)
from nkilib.kernels.tasks import Task

_HEADS_PER_UNIT = 4  # their results fill a PSUM bank at d 128


def begin_narrow(sequence: Sequence, by_dma: bool) -> None:
    """Start the history, a list of (K transposed, V), with the prior's last tile."""
    sequence.history = []
    if sequence.prior.count > 0:
        read = sequence.prior.take()
        sequence.history.append((transposed_keys(filling_array(read.keys), by_dma), read.values))


def _first_tile_mask(work: Work) -> Mask:
    """The window also stops at position 0, which lies in the prior's tile if that is short."""
    first, last = visible_columns(work, -1, 2 * TILE)
    start = apply(work.sequence.prior.table.origin, nl.multiply, -1.0, nl.add, float(TILE))
    firsts = combine(start, nl.maximum, 0.0, nl.maximum, ramp(TILE, 1, first, 1, 0))
    return make_mask(firsts, ramp(TILE, 1, last, 1, 0), 0, 2 * TILE, column_numbers(2 * TILE))


def publish_narrow(work: Work, _: int) -> None:
    """Add a tile to the history, and make its blocks: one for each KV head."""
    sequence = work.sequence
    window = sequence.shape.window
    own = (transposed_keys(work.array_keys, work.by_dma), work.values)
    tiles = [own] if window == 1 else sequence.history + [own]
    sequence.history = [own]
    if not work.has_queries:
        return
    width = len(tiles) * TILE
    mask = None
    fold = None
    if work.tile.index == 0 and window > 1:
        mask = _first_tile_mask(work)
    elif is_gen2() and window == TILE:
        if sequence.masks.get("fold") == None:
            sequence.masks["fold"] = make_fold()
        fold = sequence.masks["fold"]
        width = TILE
    else:
        mask = edge_mask(work, work.tile.index + 1 - len(tiles), width)
    work.attention = []
    for head in range(sequence.heads.kv_count):
        block = Block([Chunk([], width, mask)], [], None, fold)
        for tile in tiles:
            block.chunks[0].parts.append(tile[0][:, head, :])
            block.values.append(tile[1][:, head, :])
        work.attention.append(block)


def _units(work: Work) -> list[Any]:
    sequence = work.sequence
    group = heads_per_kv_head(sequence)
    units = []
    for kv_head in range(sequence.heads.kv_count):
        for first in range(kv_head * group, (kv_head + 1) * group, _HEADS_PER_UNIT):
            stop = min(first + _HEADS_PER_UNIT, (kv_head + 1) * group)
            sinks = sequence.negated_sinks[:, first:stop]
            state = Softmax([], [], sequence.shape.scale, sinks, work.attended[:, first:stop, :])
            for head in range(first, stop):
                queries, partition = query_head(work, head)
                state.queries.append(queries)
                state.first_partitions.append(partition)
            units.append(Unit(state, work.attention[kv_head], True, True))
    return units


def narrow_tasks(pipeline: Pipeline, work: Any) -> list[Task]:
    """One round's attention. However few its units, it completes those of the round before."""
    units = [] if work == None else _units(work)
    tasks: list[Task] = []
    for index in range(max(len(units), PIPELINE_DEPTH)):
        tasks.extend(pipeline.step(units[index] if index < len(units) else None))
    return tasks
