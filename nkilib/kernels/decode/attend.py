"""Decode's attention: each (cohort, pack) goes through the softmax pipeline, a group at a time.

Queries of different KV heads take different halves of the array, with zeros in the other half,
so one matmul scores both heads. Likewise one matmul weighs both heads' values, and each row
keeps its own head's half.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import PIPELINE_DEPTH, Block, Chunk, Pipeline, Softmax, Stripe, Unit
from nkilib.kernels.cache import Cache
from nkilib.kernels.decode.cohorts import (
    Cohorts,
    find_bounds,
    look_up_cohorts,
    runs_of_cohorts,
    runs_of_sequence,
    sinks_of_pack,
)
from nkilib.kernels.decode.features import Features, head_runs, stacked_heads
from nkilib.kernels.decode.gather import Group, byte_tokens, gather, prepare
from nkilib.kernels.decode.plan import DecodePlan
from nkilib.kernels.geometry import Geometry, Heads, group_size
from nkilib.kernels.hardware import BANK, TILE, ceil_div, sbuf
from nkilib.kernels.lanes import apply
from nkilib.kernels.masks import make_mask
from nkilib.kernels.moves import engine_copy, tensor_transpose, transposed_in_psum
from nkilib.kernels.tasks import Task, interleave, run

_GROUPS_PER_LOOKUP = 8
_GATHERS_AHEAD = 3


@dataclass
class Pack(nl.NKIObject):
    """The new tokens' Q, K and V for one pack of KV heads."""

    index: int
    heads: Heads
    negated_sinks: Any = None  # SBUF [128 (row), cohorts]
    queries: Any = None  # SBUF [KV heads * d, tokens * rows per token]
    keys: Any = None  # SBUF [KV heads * d, tokens], in the units of the cache's codes
    values: Any = None  # SBUF [KV heads * d, tokens]


@dataclass
class Visit(nl.NKIObject):
    """One group of one cohort and pack. The first group also covers the new tokens."""

    pack: Pack
    cohort: int  # among this core's
    start: int  # its tokens
    stop: int
    index: int  # of the group
    group: Any  # None if no query sees the prior
    block: Block
    state: Any = None


@dataclass
class Attention(nl.NKIObject):
    cohorts: Cohorts
    features: Features
    sink: Any
    packs: list[Pack]
    visits: list[Visit]
    output: nl.NkiTensor  # SBUF [128 (feature), tiles, tokens]; 0 where the other core attends
    found: Any = None  # the look-up in progress
    runs: Any = None


def plan_attention(
    shape: Geometry, plan: DecodePlan, cache: Cache, features: Features, sink: Any
) -> Attention:
    tokens = shape.batch * shape.tokens
    total = ceil_div(tokens, plan.cohort_tokens)
    # Items run through the cohorts of each pack in turn, so that one pack's queries are resident.
    first_pack, first = divmod(plan.first_item, total)
    last_pack, last = divmod(plan.stop_item - 1, total)
    if last_pack > first_pack:
        first, last = 0, total - 1
    cohorts = Cohorts(shape, plan, cache, first, last + 1 - first)
    output = sbuf((TILE, ceil_div(shape.q_heads * shape.d_head, TILE), tokens), nl.bfloat16)
    attention = Attention(cohorts, features, sink, [], [], output)
    for index in range(first_pack, last_pack + 1):
        heads = Heads(
            index * plan.rows_per_token, plan.rows_per_token, index * plan.pack, plan.pack
        )
        attention.packs.append(Pack(index, heads))
    for item in range(plan.first_item, plan.stop_item):
        pack = attention.packs[item // total - first_pack]
        start = item % total * plan.cohort_tokens
        stop = min(tokens, start + plan.cohort_tokens)
        sequences = ceil_div(stop - start, shape.tokens)
        for index in range(plan.groups):
            count = sequences * min(plan.group_runs, plan.runs - index * plan.group_runs)
            group = Group(cache, pack.heads, plan.run, count) if count > 0 else None
            visit = Visit(pack, item % total - first, start, stop, index, group, Block([], [], []))
            attention.visits.append(visit)
    return attention


def begin_look_up(attention: Attention) -> None:
    plan = attention.cohorts.plan
    if plan.runs > 0 and plan.groups == 1:
        attention.found = look_up_cohorts(attention.cohorts)
    find_bounds(attention.cohorts, attention.sink)


def _gather(attention: Attention, index: int) -> None:
    if index >= len(attention.visits) or attention.visits[index].group == None:
        return
    visit = attention.visits[index]
    cohorts = attention.cohorts
    plan = cohorts.plan
    group = visit.group
    if plan.groups == 1:
        group.column = visit.cohort
        if index == 0:
            attention.runs = runs_of_cohorts(cohorts, attention.found)
    else:
        group.column = visit.index % _GROUPS_PER_LOOKUP
        if group.column == 0:
            count = min(_GROUPS_PER_LOOKUP, plan.groups - visit.index)
            sequence = visit.start // cohorts.shape.tokens
            attention.runs = runs_of_sequence(cohorts, sequence, visit.index, count)
    group.runs = attention.runs
    first = attention.visits[0].group
    group.byte_tokens = byte_tokens(cohorts.cache, plan.run) if index == 0 else first.byte_tokens
    gather(group, 0)


def begin_gathers(attention: Attention) -> None:
    for index in range(_GATHERS_AHEAD):
        _gather(attention, index)


def _add_chunk(
    attention: Attention, visit: Visit, keys: nl.NkiTensor, first: Any, last: Any, start: int
) -> None:
    """Add keys whose first column is number `start` in the bounds' reckoning."""
    rows = (visit.stop - visit.start) * attention.cohorts.plan.rows_per_token
    first = first[:rows, visit.cohort : visit.cohort + 1]
    last = last[:rows, visit.cohort : visit.cohort + 1]
    if start > 0:
        first = apply(first, nl.subtract, float(start))
        last = apply(last, nl.subtract, float(start))
    width = keys.size // keys.shape[0]
    visit.block.chunks.append(Chunk([keys], width, make_mask(first, last, width)))


def prepare_prior(attention: Attention, index: int) -> None:
    """Put a visit's cached keys into its block. This needs nothing from the projection."""
    if index >= len(attention.visits) or attention.visits[index].group == None:
        return
    visit = attention.visits[index]
    cohorts = attention.cohorts
    group = visit.group
    prepare(group, 0)
    step = ceil_div(group.count, ceil_div(group.count * group.run, BANK))
    step = min(step, BANK // group.run)
    for first in range(0, group.count, step):
        keys = group.keys[:, first : min(group.count, first + step)]
        start = (visit.index * cohorts.plan.group_runs + first) * group.run
        _add_chunk(attention, visit, keys, cohorts.first_prior, cohorts.last_prior, start)
    visit.block.stripes.append(Stripe(group.count, group.run))
    for token in range(group.run):
        visit.block.values.append(group.values[:, token, :])


def _scaled_copy(dst: nl.NkiTensor, src: nl.NkiTensor, scales: Any, on_vector: bool) -> None:
    """Copy by either engine, so that a run of small copies takes half as long."""
    engine_copy(dst, src, 1.0 if scales == None else scales[: src.shape[0], :], on_vector)


def _arrange_pack(attention: Attention, pack: Pack) -> None:
    features = attention.features
    shape = features.shape
    cache = attention.cohorts.cache
    d_head = shape.d_head
    count = pack.heads.kv_count
    group = group_size(shape)
    tokens = features.heads.shape[2]
    queries = sbuf((count * d_head, tokens, count, group), nl.bfloat16)
    if count > 1:
        nisa.memset(dst=queries, value=0.0, engine=nisa.engine.gpsimd)
    for head in range(count):
        for heads in head_runs(features.heads, d_head, pack.heads.first_q + head * group, group):
            dst = queries[head * d_head : (head + 1) * d_head, :, head, heads[1] :: TILE // d_head]
            _scaled_copy(dst, heads[0], cache.k_scale, heads[1] == 0)
    pack.queries = queries.flatten_dims(1, 3)
    pack.keys = stacked_heads(features, shape.q_heads + pack.heads.first_kv, count)
    pack.values = stacked_heads(
        features, shape.q_heads + shape.kv_heads + pack.heads.first_kv, count
    )
    if cache.is_packed:
        pack.keys = apply(
            pack.keys, nl.multiply, cache.k_inverse[: count * d_head, :], dtype=nl.bfloat16
        )


def _begin_cohort(attention: Attention, visit: Visit) -> Softmax:
    """Add the new tokens to a cohort's first block, and start its softmax."""
    cohorts = attention.cohorts
    shape = cohorts.shape
    pack = visit.pack
    if pack.queries == None:
        _arrange_pack(attention, pack)
    start = visit.start - visit.start % shape.tokens
    count = visit.stop - start
    depth = pack.keys.shape[0]
    keys = pack.keys[:, start : visit.stop]
    if count == 1:
        visit.block.chunks.append(Chunk([keys], 1))
    else:
        _add_chunk(attention, visit, keys, cohorts.first_new, cohorts.last_new, 0)
    values = sbuf((count, 1, depth), nl.bfloat16)
    scale = cohorts.cache.v_inverse[:count, :] if cohorts.cache.is_packed else 1.0
    tensor_transpose(values, [pack.values[:, start : visit.stop]], scale)
    visit.block.stripes.append(Stripe(count, 1))
    visit.block.values.append(values[:, 0, :])

    per_token = cohorts.plan.rows_per_token
    rows = (visit.stop - visit.start) * per_token
    queries = pack.queries[:, visit.start * per_token : visit.stop * per_token]
    sinks = pack.negated_sinks[:rows, visit.cohort : visit.cohort + 1]
    return Softmax([queries], [0], shape.scale, sinks, sbuf((rows, 1, depth), nl.float32))


def _place_result(attention: Attention, index: int) -> None:
    """Move a finished cohort's rows to their heads and tokens in the output."""
    visit = attention.visits[index]
    shape = attention.cohorts.shape
    heads = visit.pack.heads
    d_head = shape.d_head
    group = group_size(shape)
    result = transposed_in_psum([visit.state.output[:, 0, :]])[:, 0, :]
    result = result.reshape_dim(1, (visit.stop - visit.start, heads.kv_count, group))
    output = attention.output[:, :, visit.start : visit.stop]
    for head in range(heads.kv_count):
        for places in head_runs(output, d_head, heads.first_q + head * group, group):
            src = result[head * d_head : (head + 1) * d_head, :, head, places[1] :: TILE // d_head]
            _scaled_copy(places[0], src, attention.cohorts.cache.v_scale, places[1] == 0)


def attend(attention: Attention) -> None:
    """Fill `attention.output`. The first visit must have been through `prepare_prior`."""
    plan = attention.cohorts.plan
    visits = attention.visits
    if plan.is_split:
        nisa.memset(dst=attention.output, value=0.0, engine=nisa.engine.vector)
    pipeline = Pipeline()
    for index in range(len(visits) + PIPELINE_DEPTH):
        unit = None
        if index < len(visits):
            visit = visits[index]
            visit.state = (
                _begin_cohort(attention, visit) if visit.index == 0 else visits[index - 1].state
            )
            unit = Unit(visit.state, visit.block, visit.index == 0, visit.index == plan.groups - 1)
        ahead: list[Task] = [(1, _gather, attention, index + _GATHERS_AHEAD)]
        ahead.append((1, prepare_prior, attention, index + 1))
        run(ahead[:1] + interleave(pipeline.step(unit), ahead[1:]))
        done = index - PIPELINE_DEPTH
        if done >= 0 and visits[done].index == plan.groups - 1:
            _place_result(attention, done)


def find_sinks(attention: Attention) -> None:
    for pack in attention.packs:
        pack.negated_sinks = sinks_of_pack(attention.cohorts, pack.index)
