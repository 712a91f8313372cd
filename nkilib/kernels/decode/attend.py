"""Decode's attention: each (cohort, pack) goes through the softmax pipeline, a group at a time.

Queries of different KV heads take different halves of the array, with zeros in the other half,
so one matmul scores both heads. Likewise one matmul weighs both heads' values, and each row
keeps its own head's half.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import (
    PIPELINE_DEPTH,
    Block,
    Chunk,
    Pipeline,
    Softmax,
    Stripe,
    Unit,
)
from nkilib.kernels.cache import Cache
from nkilib.kernels.decode.cohorts import (
    Cohorts,
    find_bounds,
    found_runs,
    look_up,
    sinks_of_pack,
)
from nkilib.kernels.decode.faults import new_faults, note_runs, poison_by_token, without_faults
from nkilib.kernels.decode.features import Features, head_runs, stacked_heads
from nkilib.kernels.decode.gather import (
    Group,
    byte_tokens,
    clean,
    gather,
    transposed_keys,
    zero_bad_runs,
)
from nkilib.kernels.decode.halves import floor_peak, merged_with_other_core
from nkilib.kernels.decode.plan import GATHERS_AHEAD, DecodePlan
from nkilib.kernels.finite import zero_unbounded
from nkilib.kernels.geometry import Geometry, Heads, group_size
from nkilib.kernels.hardware import BANK, HALF_TILE, TILE, ceil_div, core_count, is_gen2, sbuf
from nkilib.kernels.lanes import apply
from nkilib.kernels.linear.operands import slices_of
from nkilib.kernels.masks import Mask, column_numbers, make_mask, part_of
from nkilib.kernels.moves import engine_copy, identity_matrix, tensor_transpose, transposed_in_psum
from nkilib.kernels.projection import piece_bounds
from nkilib.kernels.tasks import run

_GROUPS_PER_LOOKUP = 32


@dataclass
class Pack(nl.NKIObject):
    """This core's new tokens' Q, K and V for one pack of KV heads."""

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
    new_mask: Any = None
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
    runs: Any = None  # the last one finished
    columns: Any = None  # the groups that the latest covers
    byte_tokens: Any = None
    identity: Any = None  # on trn1, for narrow transposes and packed keys
    numbers: Any = None  # for masks
    faults: Any = None  # None if a tile of scores holds a single token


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
        attention.packs.append(Pack(heads))
    for item in range(plan.first_item, plan.stop_item):
        pack = attention.packs[item // total - first_pack]
        start = item % total * plan.cohort_tokens
        stop = min(tokens, start + plan.cohort_tokens)
        sequences = ceil_div(stop - start, shape.tokens)
        for index in range(plan.first_group, plan.stop_group):
            count = sequences * min(plan.group_runs, plan.runs - index * plan.group_runs)
            group = Group(cache, pack.heads, plan.run, count) if count > 0 else None
            visit = Visit(pack, item % total - first, start, stop, index, group, Block([], [], []))
            attention.visits.append(visit)
    return attention


def _column(attention: Attention, visit: Visit) -> int:
    return visit.cohort * attention.cohorts.plan.groups + visit.index


def _begin_look_up(attention: Attention, column: int) -> None:
    cohorts = attention.cohorts
    stop = min(column + _GROUPS_PER_LOOKUP, cohorts.count * cohorts.plan.groups)
    attention.found = look_up(cohorts, column, stop)
    attention.columns = (column, stop)


def begin_look_ups(attention: Attention) -> None:
    """Start on all that the first visits need to know."""
    cohorts = attention.cohorts
    plan = cohorts.plan
    if is_gen2():
        attention.identity = identity_matrix(TILE, nl.bfloat16)
    if plan.runs > 0:
        _begin_look_up(attention, _column(attention, attention.visits[0]))
        attention.byte_tokens = byte_tokens(cohorts.cache, plan.run)
    widest = plan.cohort_sequences * max(plan.group_runs * plan.run, cohorts.shape.tokens)
    attention.numbers = column_numbers(widest)
    find_bounds(cohorts, attention.sink != None)
    if plan.cohort_tokens > 1:
        tokens = plan.tokens[1] - plan.tokens[0]
        attention.faults = new_faults(tokens, cohorts.shape.tokens, plan.cohort_tokens, plan.runs)


def _gather(attention: Attention, index: int) -> None:
    if index >= len(attention.visits):
        return
    visit = attention.visits[index]
    cohorts = attention.cohorts
    group = visit.group
    if group != None:
        column = _column(attention, visit)
        if column < attention.columns[0] or column >= attention.columns[1]:
            _begin_look_up(attention, column)
        if attention.found != None:
            attention.runs = found_runs(cohorts, attention.found[0], attention.found[1])
            attention.found = None
        group.runs = attention.runs
        group.column = column - attention.columns[0]
        gather(group)


def gather_first_visit(attention: Attention) -> None:
    """No more yet: GpSimd must be free when the cores exchange their projections."""
    _gather(attention, 0)


def _mask(
    attention: Attention, visit: Visit, first: Any, last: Any, start: int, width: int
) -> Mask:
    rows = (visit.stop - visit.start) * attention.cohorts.plan.rows_per_token
    own = slice(visit.cohort, visit.cohort + 1)
    return make_mask(first[:rows, own], last[:rows, own], start, width, attention.numbers)


def _clean(attention: Attention, index: int) -> None:
    if index >= len(attention.visits):
        return
    visit = attention.visits[index]
    group = visit.group
    if group == None:
        return
    clean(group, attention.byte_tokens)
    plan = attention.cohorts.plan
    if plan.cohort_sequences > 1:
        # Later chips transpose and mask without arithmetic, so there a bad key harms no one else.
        for words in [group.raw_keys, group.values] if is_gen2() else [group.values]:
            mask = zero_bad_runs(words, group.cache.dtype)
            note_runs(
                attention.faults, mask, visit.start - plan.tokens[0], visit.stop - plan.tokens[0]
            )


def _prepare(attention: Attention, index: int) -> None:
    """Put a visit's cached keys into its block, and make its masks."""
    if index >= len(attention.visits):
        return
    visit = attention.visits[index]
    cohorts = attention.cohorts
    pack = visit.pack
    if pack.negated_sinks == None:
        pack.negated_sinks = sinks_of_pack(cohorts, attention.sink, pack.heads)
    count = visit.stop - (visit.start - visit.start % cohorts.shape.tokens)
    if visit.index == 0 and count > 1:
        visit.new_mask = _mask(attention, visit, cohorts.first_new, cohorts.last_new, 0, count)
    block = visit.block
    block.identity = attention.identity
    group = visit.group
    if group == None:
        return
    keys = transposed_keys(group, attention.identity)
    start = visit.index * cohorts.plan.group_runs * group.run
    width = group.count * group.run
    mask = _mask(attention, visit, cohorts.first_prior, cohorts.last_prior, start, width)
    per_bank = BANK // group.run
    for first in range(0, group.count, 2 * per_bank):
        stop = min(group.count, first + 2 * per_bank)
        chunk = Chunk(
            [], (stop - first) * group.run, part_of(mask, first * group.run, stop * group.run)
        )
        for bank in range(first, stop, per_bank):
            chunk.parts.append(keys[:, bank : min(stop, bank + per_bank)])
        visit.block.chunks.append(chunk)
    visit.block.stripes.append(Stripe(group.count, group.run))
    for token in range(group.run):
        visit.block.values.append(group.values[:, token, :])


def prepare_first_visit(attention: Attention) -> None:
    """This needs nothing from the projection."""
    _clean(attention, 0)
    _prepare(attention, 0)


def _scaled_copy(dst: nl.NkiTensor, src: nl.NkiTensor, scales: Any, first: int, run: int) -> None:
    """Copy from partition `first` on. The runs take turns at two engines, to halve the time."""
    scale = 1.0 if scales == None else scales[first : first + src.shape[0], :]
    engine_copy(dst, src, scale, run == 0)


def _least_rows(depth: int) -> int:
    """How wide a tile of queries must be, or else `matmul` would pad every tile of keys."""
    return HALF_TILE if is_gen2() and depth < TILE else 0


def _arrange_pack(attention: Attention, pack: Pack) -> None:
    features = attention.features
    shape = features.shape
    cache = attention.cohorts.cache
    d_head = shape.d_head
    count = pack.heads.kv_count
    group = group_size(shape)
    own = features.heads[:, :, features.wanted[0] : features.wanted[1]]
    rows = own.shape[2] * count * group
    spare = _least_rows(count * d_head)
    pack.queries = sbuf((count * d_head, rows + spare), nl.bfloat16)
    if count > 1 or spare > 0:
        nisa.memset(dst=pack.queries, value=0.0, engine=nisa.engine.vector)
    queries = pack.queries[:, :rows].reshape_dim(1, (own.shape[2], count, group))
    for head in range(count):
        for heads in head_runs(own, d_head, pack.heads.first_q + head * group, group):
            dst = queries[head * d_head : (head + 1) * d_head, :, head, heads[1] :: TILE // d_head]
            first = (pack.heads.first_q + head * group + heads[1]) * d_head % TILE
            _scaled_copy(dst, heads[0], cache.k_scale, first, heads[1])
    pack.keys = stacked_heads(features, shape.q_heads + pack.heads.first_kv, count)
    pack.values = stacked_heads(
        features, shape.q_heads + shape.kv_heads + pack.heads.first_kv, count
    )
    if attention.faults != None:
        pack.values = without_faults(attention.faults, pack.values)
        if is_gen2():
            pack.keys = without_faults(attention.faults, pack.keys)
    if cache.is_packed:
        pack.keys = apply(
            pack.keys, nl.multiply, cache.k_inverse[: count * d_head, :], dtype=nl.bfloat16
        )


def _add_new_tokens(attention: Attention, visit: Visit) -> None:
    """Extend a cohort's first block by its sequences' new tokens, up to its own last."""
    cache = attention.cohorts.cache
    pack = visit.pack
    first = visit.start - attention.features.wanted[0]  # among the pack's tokens
    stop = first + visit.stop - visit.start
    start = first - first % attention.cohorts.shape.tokens
    count = stop - start
    visit.block.chunks.append(Chunk([pack.keys[:, start:stop]], count, visit.new_mask))
    values = sbuf((count, 1, pack.keys.shape[0]), nl.bfloat16)
    scale = cache.v_inverse[:count, :] if cache.is_packed else 1.0
    tensor_transpose(values, [pack.values[:, start:stop]], scale, attention.identity)
    visit.block.stripes.append(Stripe(count, 1))
    visit.block.values.append(values[:, 0, :])


def _begin_cohort(attention: Attention, visit: Visit) -> Softmax:
    pack = visit.pack
    if pack.queries == None:
        _arrange_pack(attention, pack)
    per_token = attention.cohorts.plan.rows_per_token
    first = (visit.start - attention.features.wanted[0]) * per_token
    rows = (visit.stop - visit.start) * per_token
    if visit.index == 0:
        _add_new_tokens(attention, visit)
        peak = pack.negated_sinks[:rows, visit.cohort : visit.cohort + 1]
    else:
        peak = floor_peak(rows)
    output = sbuf((rows, 1, pack.keys.shape[0]), nl.float32)
    scale = attention.cohorts.shape.scale
    stop = first + max(rows, _least_rows(pack.queries.shape[0]))
    return Softmax([pack.queries[:, first:stop]], [0], scale, peak, output)


def _place_result(attention: Attention, visit: Visit) -> None:
    """After a cohort's last group, move its rows to their heads and tokens in the output."""
    plan = attention.cohorts.plan
    if visit.index < plan.stop_group - 1:
        return
    rows = visit.state.output[:, 0, :]
    if plan.stop_group - plan.first_group < plan.groups:
        rows = merged_with_other_core(visit.state)
    shape = attention.cohorts.shape
    heads = visit.pack.heads
    d_head = shape.d_head
    group = group_size(shape)
    result = transposed_in_psum([rows])[:, 0, :]
    result = result.reshape_dim(1, (visit.stop - visit.start, heads.kv_count, group))
    output = attention.output[:, :, visit.start : visit.stop]
    for head in range(heads.kv_count):
        for places in head_runs(output, d_head, heads.first_q + head * group, group):
            src = result[head * d_head : (head + 1) * d_head, :, head, places[1] :: TILE // d_head]
            _scaled_copy(places[0], src, attention.cohorts.cache.v_scale, head * d_head, places[1])


def _zero_bad_queries(features: Features) -> None:
    """trn1's transposes would spread their scores. Their keys are bad too, and note the fault."""
    shape = features.shape
    own = features.heads[:, :, features.wanted[0] : features.wanted[1]]
    for rows in piece_bounds(0, shape.q_heads * shape.d_head, max(1, BANK // own.shape[2])):
        queries = slices_of(own, rows)
        zero_unbounded(queries, queries)


def attend(attention: Attention) -> None:
    """Fill `attention.output`. Call `prepare_first_visit` first."""
    plan = attention.cohorts.plan
    visits = attention.visits
    if core_count() > 1:
        nisa.memset(dst=attention.output, value=0.0, engine=nisa.engine.vector)
    if attention.faults != None and is_gen2():
        _zero_bad_queries(attention.features)
    for index in range(1, GATHERS_AHEAD):
        _gather(attention, index)
    pipeline = Pipeline()
    state = None
    poison = None
    for index in range(len(visits) + PIPELINE_DEPTH):
        unit = None
        if index < len(visits):
            visit = visits[index]
            is_first = visit.index == plan.first_group
            if is_first:
                state = _begin_cohort(attention, visit)
            visit.state = state
            unit = Unit(state, visit.block, is_first, visit.index == plan.stop_group - 1)
        _gather(attention, index + GATHERS_AHEAD)
        tasks = pipeline.step(unit)
        middle = len(tasks) * 2 // 3
        _clean(attention, index + 1)
        run(tasks[:middle] + [(1, _prepare, attention, index + 1)] + tasks[middle:])
        if index >= PIPELINE_DEPTH:
            _place_result(attention, visits[index - PIPELINE_DEPTH])
        if index == len(visits) - 1 and attention.faults != None:
            poison = poison_by_token(attention.faults, attention.cohorts.shape.tokens)
    if poison != None:  # one feature is enough, since the output projection sums them all
        first = attention.output[:1, 0, plan.tokens[0] : plan.tokens[1]]
        nisa.tensor_tensor(dst=first, data1=first, data2=poison, op=nl.add)
