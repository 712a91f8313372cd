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
from nkilib.kernels.cache import Cache, load_priors, load_scales, prior_of, wait_for_other_core
from nkilib.kernels.cache_write import Writer, finish_write
from nkilib.kernels.geometry import Geometry, Heads, group_size, is_narrow
from nkilib.kernels.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.history import (
    Fetch,
    History,
    append,
    append_prior,
    fetch,
    filling_array,
    new_history,
    plan_fetches,
    request_prior,
)
from nkilib.kernels.moves import feature_stack, load_broadcast, scalar_copy, transpose_tasks
from nkilib.kernels.plan import Pass, Span, Tiling
from nkilib.kernels.tables import Table, cover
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
    keys: Any = None  # SBUF [128 (token), KV heads, d]
    values: Any = None
    array_keys: Any = None  # see `filling_array`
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
        table = Table(
            sweep.cache, span.sequence, prior_of(sweep.cache, span.sequence), shape.tokens
        )
        history = new_history(shape, plan.heads, table, span.first, span.stop, masks)
        writer = None
        if plan.writes_cache:
            writer = Writer(table, plan.heads, shape.tokens, span.first, span.stop)
        sequence = Sequence(span, history, writer, sweep.sink)
        for index in range(max(0, span.first - 1), span.stop):
            tile = new_tile(shape, plan.heads, span.sequence, index, index >= span.first)
            stream.append(Work(sequence, tile))
    return stream


def _load_table(work: Work, _: int) -> None:
    history = work.sequence.history
    if work.tile.index == work.sequence.span.first:
        cover(history.table, history.oldest_tile * TILE, (history.oldest_tile + 1) * TILE)


def _read_prior(work: Work, _: int) -> None:
    sequence = work.sequence
    history = sequence.history
    if work.tile.index != sequence.span.first:
        return
    request_prior(history)
    load_scales(history.table.cache)
    sinks = None
    if sequence.sink != None:
        first = sequence.span.sequence * sequence.sink.shape[1] + history.heads.first_q
        sinks = load_broadcast(sequence.sink, first, history.heads.q_count, TILE)
    sequence.negated_sinks = negated_sinks(sinks, TILE, history.heads.q_count)


def _look_up(work: Work, _: int) -> None:
    sequence = work.sequence
    history = sequence.history
    if sequence.writer != None and _has_queries(work):
        sequence.writer.find_slots(work.tile.index)
        work.slots = sequence.writer.slots
    if is_narrow(history.shape):
        _wait_for_readers(work)


def _wait_for_readers(work: Work) -> None:
    """Once the whole prior has been requested: neither core writes until both have read."""
    span = work.sequence.span
    if work.tile.index == span.first and span.is_shared:
        wait_for_other_core(work.sequence.history.table.cache)


def _append_prior(work: Work, _: int) -> None:
    history = work.sequence.history
    if work.tile.index == 0:
        append_prior(history)
    if not is_narrow(history.shape):
        _wait_for_readers(work)


def _separate_keys(work: Work, _: int) -> None:
    """K and V outlive Q by several rounds, so they move to a tile of their own."""
    features = work.tile.features
    count = work.tile.heads.kv_count
    both = sbuf((TILE, 2 * count, features.shape[2]), nl.bfloat16)
    scalar_copy(both, features[:, features.shape[1] - 2 * count :, :])
    work.keys = both[:, :count, :]
    work.values = both[:, count:, :]
    work.array_keys = filling_array(work.keys)


def _publish(work: Work, _: int) -> None:
    writer = work.sequence.writer
    append(work.sequence.history, work.array_keys, work.values)
    if writer != None and _has_queries(work):
        work.write = writer.begin(work.tile.index, work.slots, work.keys, work.values)
    elif writer != None:
        writer.follow(work.keys)


def _finish_write(work: Work, _: int) -> None:
    if work.write != None:
        finish_write(work.write, 0)
        work.write = None


def _publish_tasks(sweep: Sweep, work: Work) -> list[Task]:
    """Make a tile ready for attention, and start to fetch its first block."""
    tasks: list[Task] = [(1, _separate_keys, work, 0)]
    if not _has_queries(work):
        return tasks + [(1, _publish, work, 0)]
    heads = work.tile.heads
    queries = work.tile.features[:, : heads.q_count, :].flatten_dims(1, 2)
    work.queries = feature_stack(queries.shape[1])
    work.attended = sbuf((TILE, heads.q_count, sweep.shape.d_head), nl.bfloat16)
    work.fetches = []
    for head in range(heads.kv_count):
        work.fetches.extend(
            plan_fetches(work.sequence.history, work.tile.index, head, sweep.tiling.chunks)
        )
    tasks.extend(transpose_tasks(work.queries, queries, not is_gen2()))
    return tasks + [(1, _publish, work, 0), (1, fetch, work.fetches[0], 0)]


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


def _filler_tasks(sweep: Sweep, stream: list[Any], now: int) -> list[Task]:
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
    if projecting != None:
        qkv = [(1, _read_prior, projecting, 0)] + project_tasks(sweep.source, projecting.tile)
    if finishing != None and _has_queries(finishing):
        before, output = finish_tasks(
            finishing.tile, finishing.attended, sweep.output_weights, sweep.output
        )
        early = early + before if is_gen2() else before + early
    if loading != None:
        opening, late = load_tasks(sweep.source, loading.tile)
        opening.append((1, _load_table, loading, 0))
    if publishing != None:
        late = [(1, _finish_write, publishing, 0)] + late
    if projecting != None:
        late.extend([(1, _look_up, projecting, 0), (1, _append_prior, projecting, 0)])
    return opening + interleave(qkv, early) + interleave(output, late)


def _for_each(function: Any, stream: list[Work]) -> list[Task]:
    tasks: list[Task] = []
    for work in stream:
        tasks.append((1, function, work, 0))
    return tasks


def _open_pass(sweep: Sweep, stream: list[Work]) -> None:
    """Project the first tiles. DMAs queue, so the small ones go early, between the weights'."""
    tiles = []
    for work in stream:
        tiles.append(work.tile)
    loads, projections = opening_tasks(sweep.source, tiles)
    rest = len(loads) - len(loads) // 4
    run(loads[:1] + _for_each(_load_table, stream) + loads[1:rest])
    run(_for_each(_read_prior, stream) + loads[rest:])
    run(_for_each(_look_up, stream))
    # The prior's transposes fit before the last of the weights arrive.
    last = len(projections) - len(projections) // 6
    run(projections[:last] + _for_each(_append_prior, stream) + projections[last:])


def run_pass(sweep: Sweep, plan: Pass) -> None:
    load_priors(sweep.cache)
    stream = _plan_work(sweep, plan)
    _open_pass(sweep, stream[:OPENING_TILES])
    pipeline = Pipeline()
    for now in range(-1, len(stream) + 2):
        attention = _attend_tasks(sweep, pipeline, _at(stream, now))
        tasks = interleave(_filler_tasks(sweep, stream, now), attention)
        if now == 0 and sweep.output_weights != None:
            tasks = interleave(tasks, sweep.output_weights.loads + sweep.output_weights.bias_loads)
        run(tasks)
