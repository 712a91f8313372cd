"""The prefill pipeline: tiles of 128 tokens flow through every stage, several tiles at a time.

In round i the Tensor engine alternates between attention, which leaves it idle while the Vector
and Scalar engines do the softmax, and the projections of other tiles, which fill those gaps:

    tile i + 3  load       hidden states, transposed
    tile i + 2  project    QKV and RoPE; slots in the cache
    tile i + 1  publish    Q and K transposed; K and V to the history
    tile i      attend     (its end spills into round i + 1)
    tile i - 1  write      K and V to the cache
    tile i - 2  finish     output projection and store

A last tile of fewer than 128 tokens is padded with zeros, which causality hides.
"""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.attention import Pipeline, negated_sinks
from nkilib.kernels.cache import (
    Cache,
    length_of,
    load_priors,
    load_scales,
    prior_of,
    wait_for_other_core,
)
from nkilib.kernels.cache_write import Writer, finish_write
from nkilib.kernels.finite import mask_rows
from nkilib.kernels.geometry import Geometry, first_key_tile, is_narrow, prior_reach
from nkilib.kernels.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.lanes import apply, ramp
from nkilib.kernels.moves import feature_stack, load_broadcast, scalar_copy, transpose_tasks
from nkilib.kernels.prefill.archive import new_archive, publish_wide
from nkilib.kernels.prefill.cache_read import PriorReader
from nkilib.kernels.prefill.narrow import begin_narrow, narrow_tasks, publish_narrow
from nkilib.kernels.prefill.plan import Pass
from nkilib.kernels.prefill.state import Sequence, Work, filling_array
from nkilib.kernels.prefill.token_tiles import (
    OPENING_TILES,
    Source,
    finish_tasks,
    load_tasks,
    new_tile,
    plan_opening,
    project_tasks,
)
from nkilib.kernels.prefill.wide import plan_sweeps, wide_tasks
from nkilib.kernels.tables import Table, cover
from nkilib.kernels.tasks import Task, between, interleave, pause, run, total_weight


@dataclass
class Ends(nl.NKIObject):
    """What one pass reads and writes."""

    shape: Geometry
    source: Source
    cache: Cache
    sink: Any  # HBM [batch, query heads], or None
    output_weights: Any  # Weights; None to store the attention itself
    output: nl.NkiTensor  # HBM [batch, tokens, hidden size or query heads * d]
    stretch_tiles: int  # of a wide window's keys


def _plan_work(ends: Ends, plan: Pass) -> list[Work]:
    shape = ends.shape
    masks: dict[str, Any] = dict()
    stream: list[Work] = []
    for span in plan.spans:
        table = Table(ends.cache, span.sequence, prior_of(ends.cache, span.sequence), shape.tokens)
        prior_tiles = -first_key_tile(shape, 0) if span.first == 0 else 0
        prior = PriorReader(table, plan.heads, prior_tiles, prior_reach(shape), [])
        writer = None
        if plan.writes_cache:
            writer = Writer(table, plan.heads, shape.tokens, span.first, span.stop)
        sequence = Sequence(shape, plan.heads, span, prior, writer, masks)
        # Only a narrow window's span starts past 0. It projects the tile before it again.
        for index in range(max(0, span.first - 1), span.stop):
            tile = new_tile(shape, plan.heads, span.sequence, index, index >= span.first)
            # At first the DMA engines are busy with weights, and the Tensor engine waits for them.
            by_dma = not is_gen2() and len(stream) > OPENING_TILES
            stream.append(Work(sequence, tile, index >= span.first, by_dma))
    return stream


def _opens_span(work: Work) -> bool:
    return work.tile.index == work.sequence.span.first


def _load_table(work: Work, _: int) -> None:
    prior = work.sequence.prior
    if _opens_span(work):
        start = (work.tile.index - prior.count) * TILE
        cover(prior.table, start, start + TILE)


def _read_prior(job: tuple[Work, Any], _: int) -> None:
    work, sink = job
    sequence = work.sequence
    if not _opens_span(work):
        return
    sequence.prior.request()
    load_scales(sequence.prior.table.cache)
    sinks = None
    if sink != None:
        first = sequence.span.sequence * sink.shape[1] + sequence.heads.first_q
        sinks = load_broadcast(sink, first, sequence.heads.q_count)
    sequence.negated_sinks = negated_sinks(sinks, TILE, sequence.heads.q_count)


def _find_slots(work: Work, _: int) -> None:
    writer = work.sequence.writer
    if writer != None and work.has_queries:
        writer.find_slots(work.tile.index)
        work.slots = writer.slots


def _begin_history(work: Work, _: int) -> None:
    sequence = work.sequence
    if sequence.history != None:
        return
    if is_narrow(sequence.shape):
        begin_narrow(sequence, work.by_dma)
    else:
        sequence.history = new_archive(sequence)


def _zero_padding(work: Work, _: int) -> None:
    """Causality hides the tokens past a sequence's length, but only if they are finite."""
    sequence = work.sequence
    length = length_of(sequence.prior.table.cache, sequence.span.sequence, sequence.shape.tokens)
    offsets = ramp(TILE, 1, work.tile.index * TILE, 1, 0)
    mask = apply(offsets, nl.less, length, nl.multiply, -1.0, nl.int32)
    mask_rows(work.tile.features, work.tile.features, mask)


def _separate_keys(work: Work, _: int) -> None:
    """K and V outlive Q by several rounds, so they move to a tile of their own."""
    features = work.tile.features
    count = work.tile.heads.kv_count
    both = sbuf((TILE, 2 * count, features.shape[2]), nl.bfloat16)
    scalar_copy(both, features[:, features.shape[1] - 2 * count :, :])
    work.keys = both[:, :count, :]
    work.values = both[:, count:, :]
    work.array_keys = filling_array(work.keys)


def _begin_write(work: Work, _: int) -> None:
    writer = work.sequence.writer
    if _opens_span(work) and work.sequence.span.is_shared:
        wait_for_other_core(work.sequence.prior.table.cache)
    if writer != None and work.has_queries:
        work.write = writer.begin(work.tile.index, work.slots, work.keys, work.values)
    elif writer != None:
        writer.follow(work.keys)


def _finish_write(work: Work, _: int) -> None:
    if work.write != None:
        finish_write(work.write)
        work.write = None


def _publish_tasks(ends: Ends, work: Work) -> list[Task]:
    """Make a tile ready for attention."""
    tasks: list[Task] = [(1, _separate_keys, work, 0)]
    if ends.cache.seq_lens != None:
        tasks = [(1, _zero_padding, work, 0)] + tasks
    if work.has_queries:
        count = work.tile.heads.q_count
        queries = work.tile.features[:, :count, :].flatten_dims(1, 2)
        work.queries = feature_stack(queries.shape[1])
        work.attended = sbuf((TILE, count, ends.shape.d_head), nl.bfloat16)
        tasks.extend(transpose_tasks(work.queries, queries, work.by_dma))
    if is_narrow(ends.shape):
        return tasks + [(1, publish_narrow, work, 0), (1, _begin_write, work, 0)]
    work.attention = plan_sweeps(work, ends.stretch_tiles)
    tasks.extend([(1, publish_wide, work, 0), (1, _begin_write, work, 0)])
    return tasks + work.attention.first[0]


def _at(stream: list[Work], index: int) -> Any:
    return stream[index] if index >= 0 and index < len(stream) else None


def _filler_tasks(ends: Ends, stream: list[Work], now: int) -> list[Task]:
    """Everything in a round but attention."""
    loading = _at(stream, now + 3)
    projecting = _at(stream, now + 2) if now + 2 >= OPENING_TILES else None
    publishing = _at(stream, now + 1)
    writing = _at(stream, now - 1)  # late, so that its small DMAs have long arrived
    finishing = _at(stream, now - 2)
    opening: list[Task] = []
    early: list[Task] = []  # short tasks, dealt among the QKV matmuls
    late: list[Task] = []  # and among those of the output projection
    qkv: list[Task] = []
    output: list[Task] = []
    if loading != None:
        opening, late = load_tasks(ends.source, loading.tile)
        opening.append((1, _load_table, loading, 0))
    if publishing != None:
        early = _publish_tasks(ends, publishing)
    if writing != None:
        late = [(1, _finish_write, writing, 0)] + late
    if projecting != None:
        matmuls, owed = project_tasks(ends.source, projecting.tile)
        qkv = [(1, _read_prior, (projecting, ends.sink), 0)] + matmuls
        late = owed + late
        late.extend([(1, _find_slots, projecting, 0), (1, _begin_history, projecting, 0)])
    if finishing != None and finishing.has_queries:
        before, output = finish_tasks(
            finishing.tile, finishing.attended, ends.output_weights, ends.output
        )
        early = early + before if is_gen2() else before + early
    return opening + interleave(qkv, early) + interleave(output, late)


def _open_pass(ends: Ends, stream: list[Work]) -> list[Task]:
    """Project the first tile, and return what is left of the second.

    DMAs queue, so the small ones go between those of the weights.
    """
    tiles = []
    for work in stream:
        tiles.append(work.tile)
    opening = plan_opening(ends.source, tiles)
    last_loads = len(opening.loads) - len(opening.loads) // 4
    run(opening.loads[:1])
    for work in stream:
        _load_table(work, 0)
    run(opening.loads[1:last_loads])
    for work in stream:
        _read_prior((work, ends.sink), 0)
    run(opening.loads[last_loads:])
    for work in stream:
        _find_slots(work, 0)
    run(opening.shared)
    for work in stream:
        _begin_history(work, 0)
    run(opening.endings[0])
    return opening.endings[1] if len(stream) > 1 else []


def run_pass(ends: Ends, plan: Pass) -> None:
    load_priors(ends.cache)
    stream = _plan_work(ends, plan)
    second_tile = _open_pass(ends, between(stream, 0, OPENING_TILES))
    run(interleave(second_tile, _filler_tasks(ends, stream, -1)))
    pipeline = Pipeline()
    for now in range(len(stream) + 2):
        work = _at(stream, now)
        if is_narrow(ends.shape):
            attention = narrow_tasks(pipeline, work if work != None and work.has_queries else None)
        else:
            attention = wide_tasks(work, _at(stream, now - 1))
        if work == None:
            attention.append(pause(total_weight(attention)))  # the last tile's projection waits
        tasks = interleave(_filler_tasks(ends, stream, now), attention)
        if now == 0 and ends.output_weights != None:
            tasks = interleave(tasks, ends.output_weights.loads + ends.output_weights.bias_loads)
        run(tasks)
