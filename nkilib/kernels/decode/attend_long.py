"""Decode's attention over long contexts, where a sequence has too few rows to fill the partitions.

Scores are key-major. A query tile is one sequence, and a *stack* is a few query tiles that share
the softmax's instructions. A work item is one chunk of one query tile. Its K goes through gather,
clean, transpose and scores, a round each. Its V follows some rounds behind, so as to be clean when
the softmax of the whole stack is done.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.decode.head_groups import GroupQKV, arrange_group, place_heads
from nkilib.kernels.decode.plan import RUNS_AHEAD, AttentionSchedule, DecodePlan
from nkilib.kernels.decode.qkv import DecodeQKV
from nkilib.kernels.decode.query_tiles import QueryTiles, look_up_runs
from nkilib.kernels.paged.gather_runs import (
    RunMapping,
    byte_tokens,
    gather_plane,
    key_masks,
    key_tiles,
    live_bytes,
    map_runs,
    masked_words,
    staged_masks,
    transposed_keys,
)
from nkilib.kernels.softmax.key_major import (
    KeyMajorConstants,
    KeyMajorSoftmax,
    KeyMajorStep,
    add_pv,
    begin_softmax,
    key_major_constants,
    key_major_step,
    normalised,
    rescale_and_sum,
    score_tiles,
    sinks_as_scores,
    softmax_tasks,
)
from nkilib.kernels.softmax.masks import PENALTY
from nkilib.kernels.softmax.non_finite import (
    BadTokens,
    add_poison,
    no_bad_tokens,
    poison_by_token,
    without_bad_elements,
    zero_bad_features,
)
from nkilib.kernels.softmax.split_kv import merge_key_major
from nkilib.kernels.spec.heads import HeadRange
from nkilib.kernels.spec.window import look_back, prior_reach
from nkilib.kernels.tile.copies import repeat
from nkilib.kernels.tile.elementwise import fill, iota, scalar_op, scalar_tensor_op, tensor_op
from nkilib.kernels.tile.hardware import BANK, TILE, is_gen2, psum, sbuf
from nkilib.kernels.tile.indices import floor_divide
from nkilib.kernels.tile.integers import ceil_div
from nkilib.kernels.tile.tasks import (
    Task,
    between,
    indexed_task,
    indexed_tasks,
    interleave,
    run,
    task,
)
from nkilib.kernels.tile.tensor_engine import matmul
from nkilib.kernels.tile.transpose import identity_matrix, tensor_transpose
from nkilib.kernels.tile.types import Span, Tensor, known

_CHUNKS_PER_LOOKUP = 32
_TILES_PER_TASK = 8


@dataclass
class LongContext(nl.NKIObject):
    """What all work items share. The tiles are in SBUF."""

    qkv: DecodeQKV
    tiles: QueryTiles
    output: Tensor
    mappings: dict[str, RunMapping]  # by the first chunk of their look-up
    groups: dict[str, GroupQKV]  # by their first KV head
    bad: BadTokens | None = None  # None if a stack holds a single token
    constants: KeyMajorConstants | None = None
    identity: Tensor | None = None  # on trn1, for packed keys
    byte_tokens: Tensor | None = None
    slots: Tensor | None = None  # [128, 2, run, tokens]: a key's place in its run; less the token
    causal: Tensor | None = None  # [new key, 1, token] of a stack: their mask


@dataclass
class Stack(nl.NKIObject):
    heads: HeadRange
    sequences: Span
    tokens: Span  # among this core's
    state: KeyMajorSoftmax | None = None
    new_values: Tensor | None = None  # SBUF [tokens, KV heads * d]


@dataclass
class StackChunk(nl.NKIObject):
    """One step of a stack's softmax. The first chunk has one more tile, for the new tokens."""

    stack: Stack
    index: int
    step: KeyMajorStep | None = None


@dataclass
class LongItem(nl.NKIObject):
    context: LongContext
    chunk: StackChunk
    sequence: int
    rows: Span  # among the stack's
    key_tiles: list[Tensor]  # SBUF [KV heads * d, runs], for each token of a run
    mapping: RunMapping | None = None  # its own column
    masks: Tensor | None = None  # see `live_bytes`
    penalty: Tensor | None = None  # see `score_tiles`
    keys: Tensor | None = None  # as gathered, and then as cleaned
    values: Tensor | None = None
    pv: Tensor | None = None  # PSUM [KV heads * d, rows]


def _plan_items(context: LongContext) -> list[LongItem]:
    shape = context.tiles.shape
    plan = context.tiles.plan
    rows = plan.rows_per_token * shape.tokens
    items = []
    first_tile, stop_tile = plan.query_tiles
    for group in range(first_tile // shape.batch, ceil_div(stop_tile, shape.batch)):
        count = plan.rows_per_token
        heads = HeadRange(group * count, count, group * plan.kv_heads, plan.kv_heads)
        end = min(shape.batch, stop_tile - group * shape.batch)
        for first in range(max(0, first_tile - group * shape.batch), end, plan.stacked_tiles):
            stop = min(end, first + plan.stacked_tiles)
            tokens = (first * shape.tokens - plan.tokens[0], stop * shape.tokens - plan.tokens[0])
            stack = Stack(heads, (first, stop), tokens)
            for index in range(plan.own_chunks[0], plan.own_chunks[1]):
                chunk = StackChunk(stack, index)
                for place in range(stop - first):
                    own = (place * rows, (place + 1) * rows)
                    items.append(LongItem(context, chunk, first + place, own, []))
    return items


def _find_runs(item: LongItem) -> None:
    tiles = item.context.tiles
    mappings = item.context.mappings
    chunk = (item.sequence - tiles.first) * tiles.plan.chunks + item.chunk.index
    column = chunk % _CHUNKS_PER_LOOKUP
    first = chunk - column
    name = f"{first}"
    if mappings.get(name) == None:
        stop = min(first + _CHUNKS_PER_LOOKUP, tiles.count * tiles.plan.chunks)
        found, priors = look_up_runs(tiles, first, stop)
        mappings[name] = map_runs(tiles.shape, tiles.cache, tiles.plan.run, found, priors)
    mapping = mappings[name]
    own = slice(column, column + 1)
    first_live = None if mapping.first_live == None else mapping.first_live[:, own]
    item.mapping = RunMapping(mapping.rows[:, own], mapping.stop_live[:, own], first_live)


def _causal_penalty(tokens: int, per_sequence: int) -> Tensor:
    """New tokens see those of their own sequence, up to themselves."""
    sequences = floor_divide(iota(tokens, tokens, 0, 0, 1), per_sequence)
    before_own = scalar_tensor_op(
        sequences, nl.multiply, float(per_sequence), nl.greater, iota(tokens, tokens, 0, 1, 0)
    )
    unseen = scalar_tensor_op(iota(tokens, tokens, 0, 1, -1), nl.greater, 0.0, nl.add, before_own)
    return scalar_op(unseen, nl.multiply, PENALTY).expand_dim(1)


def _make_constants(context: LongContext) -> None:
    shape = context.tiles.shape
    plan = context.tiles.plan
    context.constants = key_major_constants()
    if is_gen2():
        context.identity = identity_matrix(TILE, nl.bfloat16)
    context.byte_tokens = byte_tokens(context.tiles.cache.layout, plan.run)
    context.slots = sbuf((TILE, 2, plan.run, shape.tokens), nl.float32)
    nisa.iota(context.slots[:, 0], [[1, plan.run], [0, shape.tokens]])
    slack = look_back(shape) - prior_reach(shape)  # by which `first_live` is later than the window
    nisa.iota(context.slots[:, 1], [[1, plan.run], [-1, shape.tokens]], offset=slack)
    tokens = plan.stacked_tiles * shape.tokens
    context.causal = _causal_penalty(tokens, shape.tokens)
    if tokens > 1:
        context.bad = no_bad_tokens(plan.tokens[1] - plan.tokens[0], shape.tokens, tokens, 0)


def _gather(item: LongItem, tensor: Tensor) -> Tensor:
    tiles = item.context.tiles
    rows = known(item.mapping).rows
    return gather_plane(tiles.cache, tensor, rows, item.chunk.stack.heads, tiles.plan.run)


def _gather_keys(item: LongItem) -> None:
    _find_runs(item)
    item.keys = _gather(item, item.context.tiles.cache.given.k_cache)


def _gather_values(item: LongItem) -> None:
    item.values = _gather(item, item.context.tiles.cache.given.v_cache)


def _clean_keys(item: LongItem) -> None:
    context = item.context
    tiles = context.tiles
    mapping = known(item.mapping)
    item.masks = live_bytes(known(context.byte_tokens), mapping.stop_live, mapping.first_live)
    masks = staged_masks(key_masks(tiles.cache.layout, item.masks, tiles.plan.run))
    item.keys = masked_words(known(item.keys), masks)
    slots = known(context.slots)[: tiles.plan.chunk_runs]
    item.penalty = scalar_op(slots[:, 0], nl.greater_equal, mapping.stop_live, nl.multiply, PENALTY)
    if mapping.first_live != None:
        too_old = scalar_op(slots[:, 1], nl.less, mapping.first_live, nl.multiply, PENALTY)
        item.penalty = tensor_op(item.penalty, nl.add, too_old)


def _clean_values(item: LongItem) -> None:
    tiles = item.context.tiles
    masks = staged_masks(known(item.masks)[:, : tiles.plan.run])
    item.values = masked_words(known(item.values), masks).view(tiles.cache.layout.dtype)


def _transpose_keys(item: LongItem, part: int) -> None:
    layout = item.context.tiles.cache.layout
    rows = _TILES_PER_TASK // 2 if layout.is_packed else _TILES_PER_TASK
    cleaned = known(item.keys)[:, part * rows : (part + 1) * rows, :]
    item.key_tiles.extend(key_tiles(transposed_keys(layout, cleaned, item.context.identity)))


def _group_qkv(context: LongContext, heads: HeadRange) -> GroupQKV:
    name = f"{heads.first_kv}"
    if context.groups.get(name) == None:
        group = arrange_group(context.qkv, heads, context.bad)
        if context.bad != None and not is_gen2():  # here every chip masks by arithmetic
            group.keys = without_bad_elements(context.bad, group.keys)
        context.groups[name] = group
    return context.groups[name]


def _begin_stack(context: LongContext, stack: Stack, has_sinks: bool) -> KeyMajorSoftmax:
    shape = context.tiles.shape
    variant = context.qkv.layer.variant
    heads = stack.heads
    first, stop = stack.sequences
    sinks = None
    if has_sinks and variant.sink != None:
        source = variant.sink[first:stop, heads.first_q : heads.first_q + heads.q_count]
        loaded = sbuf((TILE, stop - first, heads.q_count), nl.float32)
        nisa.dma_copy(dst=loaded, src=repeat(source, 0, TILE))
        by_token = scalar_op(repeat(loaded, 2, shape.tokens), nl.multiply, 1.0)
        sinks = by_token.flatten_dims(1, 3)
    row_max = sinks_as_scores(variant, sinks, (stop - first) * shape.tokens * heads.q_count)
    return begin_softmax(variant, known(context.constants), row_max, heads.kv_count * shape.d_head)


def _score_new_tokens(context: LongContext, stack: Stack, scores: Tensor) -> None:
    group = _group_qkv(context, stack.heads)
    scales = context.tiles.cache.scales
    start, stop = stack.tokens
    count = stop - start
    queries = group.queries[:, start * stack.heads.q_count : stop * stack.heads.q_count]
    fill(scores, -PENALTY)
    penalty = known(context.causal)[:count, :, :count]
    keys = [group.keys[:, start:stop]]
    score_tiles(context.qkv.layer.variant, scores[:count], keys, queries, penalty)
    values = sbuf((count, 1, group.values.shape[0]), nl.bfloat16)
    scale = 1.0 if scales == None else scales.v_inverse[:count, :]
    tensor_transpose(values, [group.values[:, start:stop]], scale, context.identity)
    stack.new_values = values[:, 0, :]


def _begin_step(item: LongItem) -> None:
    plan = item.context.tiles.plan
    chunk = item.chunk
    stack = chunk.stack
    is_first = chunk.index == plan.own_chunks[0]
    if is_first:
        stack.state = _begin_stack(item.context, stack, chunk.index == 0)
    tiles = plan.run + 1 if chunk.index == 0 else plan.run
    chunk.step = key_major_step(known(stack.state), plan.chunk_runs, tiles, is_first)
    if chunk.index == 0:
        _score_new_tokens(item.context, stack, chunk.step.scores[:, plan.run :, :])


def _tiles_per_bank(item: LongItem) -> int:
    return BANK // (item.rows[1] - item.rows[0])


def _score(item: LongItem, first: int) -> None:
    stack = item.chunk.stack
    stop = min(len(item.key_tiles), first + _tiles_per_bank(item))
    queries = _group_qkv(item.context, stack.heads).queries
    offset = stack.tokens[0] * stack.heads.q_count
    score_tiles(
        item.context.qkv.layer.variant,
        known(item.chunk.step).scores[:, first:stop, item.rows[0] : item.rows[1]],
        item.key_tiles[first:stop],
        queries[:, offset + item.rows[0] : offset + item.rows[1]],
        known(item.penalty)[:, first:stop, :],
    )


def _score_tasks(item: LongItem) -> list[Task]:
    tasks = [task(_begin_step, item)] if item.rows[0] == 0 else []
    for first in range(0, item.context.tiles.plan.run, _tiles_per_bank(item)):
        tasks.append(indexed_task(_score, item, first))
    return tasks


def _multiply_values(item: LongItem, part: int) -> None:
    step = known(item.chunk.step)
    values = known(item.values)
    probabilities = step.probabilities[:, :, item.rows[0] : item.rows[1]]
    if part == 0:
        item.pv = psum((values.shape[2], probabilities.shape[2]))
    pv = known(item.pv)
    if part == 0 and item.chunk.index == 0:
        new = known(item.chunk.stack.new_values)
        matmul(pv, new, probabilities[: new.shape[0], values.shape[1], :])
    for tile in range(part * _TILES_PER_TASK, (part + 1) * _TILES_PER_TASK):
        matmul(pv, values[:, tile, :], probabilities[:, tile, :])
    if (part + 1) * _TILES_PER_TASK == values.shape[1]:
        add_pv(step, item.rows, pv)


def _finish_stack(item: LongItem) -> None:
    context = item.context
    plan = context.tiles.plan
    stack = item.chunk.stack
    state = known(stack.state)
    if plan.own_chunks[1] - plan.own_chunks[0] < plan.chunks:
        merge_key_major(state)
    own = slice(plan.tokens[0] + stack.tokens[0], plan.tokens[0] + stack.tokens[1])
    place_heads(context.qkv, stack.heads, normalised(state), context.output[:, :, own])


def _ends_step(item: LongItem) -> bool:
    return item.sequence == item.chunk.stack.sequences[1] - 1


def _pv_tasks(item: LongItem) -> list[Task]:
    plan = item.context.tiles.plan
    tasks = [task(rescale_and_sum, known(item.chunk.step))] if item.rows[0] == 0 else []
    tasks.extend(indexed_tasks(_multiply_values, item, plan.run // _TILES_PER_TASK))
    if _ends_step(item) and item.chunk.index == plan.own_chunks[1] - 1:
        tasks.append(task(_finish_stack, item))
    return tasks


def _run_round(items: list[LongItem], index: int) -> None:
    """The round in which item `index` is transposed."""
    plan = items[0].context.tiles.plan
    lagging = index - plan.stacked_tiles - 2  # the item whose P V is due
    for item in between(items, index + RUNS_AHEAD, index + RUNS_AHEAD + 1):
        _gather_keys(item)
    for item in between(items, lagging + RUNS_AHEAD, lagging + RUNS_AHEAD + 1):
        _gather_values(item)
    cleaning = []
    tasks: list[Task] = []
    for item in between(items, index + 1, index + 2):
        cleaning.append(task(_clean_keys, item))
    for item in between(items, lagging + 1, lagging + 2):
        cleaning.append(task(_clean_values, item))
    for item in between(items, index, index + 1):
        tasks = indexed_tasks(_transpose_keys, item, plan.run // _TILES_PER_TASK)
    for item in between(items, lagging, lagging + 1):
        tasks = interleave(tasks, _pv_tasks(item))
    for item in between(items, index - 1, index):
        tasks = interleave(tasks, _score_tasks(item))
    for item in between(items, index - 2, index - 1):
        if _ends_step(item):
            tasks = interleave(softmax_tasks(known(item.chunk.step)), tasks)
    run(interleave(tasks, cleaning))


def _attend(items: list[LongItem]) -> None:
    context = items[0].context
    shape = context.tiles.shape
    plan = context.tiles.plan
    if context.bad != None and is_gen2():  # trn1's transposes would spread a bad query's row max
        zero_bad_features(context.bad, context.qkv.heads, shape.q_heads * shape.d_head)
    for index in range(1, len(items) + plan.stacked_tiles + 2):
        _run_round(items, index)
    if context.bad != None:
        own = context.output[:, :, plan.tokens[0] : plan.tokens[1]]
        add_poison(own, poison_by_token(context.bad))


def key_major_schedule(qkv: DecodeQKV, plan: DecodePlan, output: Tensor) -> AttentionSchedule:
    shape = qkv.layer.shape
    first, stop = plan.query_tiles
    if first // shape.batch < (stop - 1) // shape.batch:  # of several head groups
        first, stop = 0, shape.batch
    tiles = QueryTiles(shape, plan, qkv.layer.cache, first % shape.batch, stop - first)
    context = LongContext(qkv, tiles, output, {}, {})
    items = _plan_items(context)
    return AttentionSchedule(
        find_indices=[task(_find_runs, items[0]), task(_make_constants, context)],
        first_gathers=[indexed_task(_run_round, items, -RUNS_AHEAD)],
        prepare=indexed_tasks(_run_early_round, items, RUNS_AHEAD),
        attend=[task(_attend, items)],
    )


def _run_early_round(items: list[LongItem], index: int) -> None:
    _run_round(items, index + 1 - RUNS_AHEAD)
