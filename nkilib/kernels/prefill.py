"""The prefill pipeline: tiles of 128 tokens flow through every stage, several tiles at a time.

In round i the Tensor engine alternates between attention, which leaves it idle while the Vector
and Scalar engines do the softmax, and the projections of other tiles, which fill those gaps:

    tile i + 3  load       hidden states, transposed; slots in the cache
    tile i + 2  project    QKV and RoPE
    tile i + 1  publish    Q and K transposed; K and V to the history and the cache
    tile i      attend     (its last units spill into round i + 1)
    tile i - 2  finish     output projection and store

A last tile of fewer than 128 tokens is padded with zeros, which causality hides.
"""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.attention import PIPELINE_DEPTH, Pipeline, Softmax, Unit, negated_sinks
from nkilib.kernels.cache import Cache, wait_for_other_core
from nkilib.kernels.cache_write import Writer, finish_write
from nkilib.kernels.geometry import Geometry, Heads, group_size
from nkilib.kernels.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.history import (
    Fetch,
    History,
    append,
    append_prior,
    fetch,
    new_history,
    plan_fetches,
    request_prior,
)
from nkilib.kernels.moves import feature_stack, load_broadcast, scalar_copy, transpose_tasks
from nkilib.kernels.plan import Pass, Span, Tiling
from nkilib.kernels.tasks import Task, interleave, run
from nkilib.kernels.token_tiles import (
    OPENING_TILES,
    Source,
    TokenTile,
    finish_tasks,
    load_tasks,
    new_tile,
    opening_tasks,
    project_tasks,
)


@dataclass
class Sweep(nl.NKIObject):
    """What one pass reads and writes."""

    shape: Geometry
    source: Source
    cache: Cache
    sink: Any  # HBM [batch, query heads], or None
    output_weights: Any  # Weights; None to store the attention itself
    output: nl.NkiTensor  # HBM [batch, tokens, hidden size or query heads * d]
    tiling: Tiling


@dataclass
class Sequence(nl.NKIObject):
    """One span's state."""

    span: Span
    history: History
    writer: Any  # None if the pass leaves the cache alone
    sink: Any
    negated_sinks: Any = None  # SBUF [128, heads of the pass]


@dataclass
class Work(nl.NKIObject):
    """One tile's state. A tile before its span's first gives only keys and values."""

    sequence: Sequence
    tile: TokenTile
    queries: Any = None  # SBUF [128 (d, of one or two heads), tiles, 128 (token)]
    attended: Any = None  # SBUF [128 (token), heads, d]
    fetches: Any = None  # list[Fetch]
    slots: Any = None
    write: Any = None


def _has_queries(work: Work) -> bool:
    return work.tile.index >= work.sequence.span.first


def _plan_work(sweep: Sweep, plan: Pass) -> list[Work]:
    shape = sweep.shape
    masks: dict[str, Any] = dict()
    stream = []
    for span in plan.spans:
        history = new_history(
            shape, plan.heads, sweep.cache, span.sequence, span.first, span.stop, masks
        )
        writer = None
        if plan.writes_cache:
            writer = Writer(
                sweep.cache, plan.heads, span.sequence, shape.tokens, span.first, span.stop
            )
        sequence = Sequence(span, history, writer, sweep.sink)
        if span.first > 0:
            # Even a window of 1 needs the key before its first, to complete a packed pair.
            history.oldest_tile = span.first - 1
            history.next_tile = span.first - 1
        for index in range(max(0, span.first - 1), span.stop):
            tile = new_tile(shape, plan.heads, span.sequence, index, index >= span.first)
            stream.append(Work(sequence, tile))
    return stream


def _look_up(work: Work, _: int) -> None:
    sequence = work.sequence
    heads = sequence.history.heads
    if work.tile.index == sequence.span.first:
        request_prior(sequence.history, 0)
        sinks = None
        if sequence.sink != None:
            first = sequence.span.sequence * sequence.sink.shape[1] + heads.first_q
            sinks = load_broadcast(sequence.sink, first, heads.q_count, TILE)
        sequence.negated_sinks = negated_sinks(sinks, TILE, heads.q_count)
    if sequence.writer != None and _has_queries(work):
        sequence.writer.find_slots(work.tile.index)
        work.slots = sequence.writer.slots


def _publish(work: Work, _: int) -> None:
    sequence = work.sequence
    tile = work.tile
    if tile.index == 0:
        append_prior(sequence.history, 0)
    if tile.index == sequence.span.first and sequence.span.is_shared:
        wait_for_other_core(sequence.history.cache)
    # K and V outlive Q by several rounds, so they move to a tile of their own.
    count = tile.heads.kv_count
    both = sbuf((TILE, 2 * count, tile.features.shape[2]), nl.bfloat16)
    scalar_copy(both, tile.features[:, tile.features.shape[1] - 2 * count :, :])
    keys = both[:, :count, :]
    values = both[:, count:, :]
    append(sequence.history, keys, values)
    if sequence.writer != None and _has_queries(work):
        work.write = sequence.writer.begin(tile.index, work.slots, keys, values)
    elif sequence.writer != None:
        sequence.writer.follow(keys)


def _finish_write(work: Work, _: int) -> None:
    if work.write != None:
        finish_write(work.write, 0)
        work.write = None


def _publish_tasks(sweep: Sweep, work: Work) -> list[Task]:
    """Make a tile ready for attention, and start to fetch its first block."""
    tasks: list[Task] = [(1, _publish, work, 0)]
    if not _has_queries(work):
        return tasks
    heads = work.tile.heads
    queries = work.tile.features[:, : heads.q_count, :].flatten_dims(1, 2)
    work.queries = feature_stack(queries.shape[1])
    work.attended = sbuf((TILE, heads.q_count, sweep.shape.d_head), nl.bfloat16)
    work.fetches = []
    for head in range(heads.kv_count):
        work.fetches.extend(
            plan_fetches(work.sequence.history, work.tile.index, head, sweep.tiling.chunks)
        )
    return tasks + transpose_tasks(work.queries, queries, not is_gen2())


def _softmax_states(sweep: Sweep, work: Work, heads: Heads, kv_head: int) -> list[Softmax]:
    shape = sweep.shape
    per_tile = TILE // shape.d_head
    group = min(group_size(shape), heads.q_count)
    states = []
    for first in range(kv_head * group, (kv_head + 1) * group, sweep.tiling.heads):
        stop = min(first + sweep.tiling.heads, (kv_head + 1) * group)
        queries = []
        starts = []
        for head in range(first, stop):
            start = head % per_tile * shape.d_head
            queries.append(work.queries[start : start + shape.d_head, head // per_tile, :])
            starts.append(start)
        sinks = work.sequence.negated_sinks[:, first:stop]
        states.append(Softmax(queries, starts, shape.scale, sinks, work.attended[:, first:stop, :]))
    return states


def _attend_tasks(sweep: Sweep, pipeline: Pipeline, work: Any) -> list[Task]:
    tasks: list[Task] = []
    steps = 0
    fetches: list[Fetch] = work.fetches if work != None and _has_queries(work) else []
    states: list[Softmax] = []
    for index in range(len(fetches)):
        current = fetches[index]
        if index + 1 < len(fetches):
            tasks.append((0, fetch, fetches[index + 1], 0))
        if current.is_first:
            states = _softmax_states(sweep, work, work.tile.heads, current.head)
        for state in states:
            tasks.extend(
                pipeline.step(Unit(state, current.block, current.is_first, current.is_last))
            )
            steps += 1
    # However few its units, a round completes those of the round before.
    for _ in range(steps, PIPELINE_DEPTH):
        tasks.extend(pipeline.step(None))
    return tasks


def _at(stream: list[Any], index: int) -> Any:
    return stream[index] if index >= 0 and index < len(stream) else None


def _filler_tasks(sweep: Sweep, stream: list[Work], now: int) -> list[Task]:
    """Everything in a round but attention."""
    loading = _at(stream, now + 3)
    projecting = _at(stream, now + 2) if now + 2 >= OPENING_TILES else None
    publishing = _at(stream, now + 1)
    finishing = _at(stream, now - 2)
    opening: list[Task] = []
    early: list[Task] = []  # short tasks, dealt among the QKV matmuls
    late: list[Task] = []  # and among those of the output projection
    qkv: list[Task] = []
    output: list[Task] = []
    if publishing != None:
        early = _publish_tasks(sweep, publishing)
        if _has_queries(publishing):
            early.append((1, fetch, publishing.fetches[0], 0))
    if projecting != None:
        qkv = [(1, _look_up, projecting, 0)] + project_tasks(sweep.source, projecting.tile)
    if finishing != None and _has_queries(finishing):
        before, output = finish_tasks(
            finishing.tile, finishing.attended, sweep.output_weights, sweep.output
        )
        early = early + before if is_gen2() else before + early
    if loading != None:
        opening, late = load_tasks(sweep.source, loading.tile)
    if publishing != None:
        late.append((1, _finish_write, publishing, 0))
    return opening + interleave(qkv, early) + interleave(output, late)


def run_pass(sweep: Sweep, plan: Pass) -> None:
    stream: list[Any] = _plan_work(sweep, plan)
    first_tiles = []
    look_ups: list[Task] = []
    for work in stream[:OPENING_TILES]:
        first_tiles.append(work.tile)
        look_ups.append((1, _look_up, work, 0))
    loads, projections = opening_tasks(sweep.source, first_tiles)
    run(loads + look_ups + projections)
    pipeline = Pipeline()
    for now in range(-1, len(stream) + 2):
        attention = _attend_tasks(sweep, pipeline, _at(stream, now))
        run(interleave(_filler_tasks(sweep, stream, now), attention))
        if now == -1 and sweep.output_weights != None:
            run(sweep.output_weights.loads + sweep.output_weights.bias_loads)
