"""The attend stage: online softmax with sinks, as a four-deep software pipeline.

A `Unit` is a few heads' queries against one block of keys. In one step of the pipeline

    unit n      score         Tensor: Q.T K           Vector: out of PSUM, masked, with row maxima
    unit n - 1  exponentiate  Scalar: exp, row sums
    unit n - 2  transpose     Tensor and Scalar on trn1, DMA from trn2 on
    unit n - 3  weigh         Tensor: P V             Vector: accumulate, at the end normalise

Scores are query-major, so that maxima and sums run along the free axis. The sink is the maximum
that a row starts from, and one more column of its first block.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.folding import fold_scores, unfold
from nkilib.kernels.formats import inverse_of
from nkilib.kernels.hardware import BANK, HALF_TILE, TILE, ceil_div, is_gen2, matmul, psum, sbuf
from nkilib.kernels.lanes import apply, combine
from nkilib.kernels.masks import evict_scores
from nkilib.kernels.moves import (
    Transpose,
    scalar_copy,
    tensor_transpose,
    transpose_part,
    transpose_parts,
    transposes_per_bank,
)
from nkilib.kernels.tasks import Task, interleave, pause

PIPELINE_DEPTH = 3  # steps after its own until a unit is done
# 2^60: stands for a sink of -inf. It is finite, yet far above any masked score.
_NO_SINK = 1.152921504606847e18
LARGEST_SINK = 16777216.0  # 2^24: past it, dividing by the scale and back loses whole units
_SPARE = 16  # elements after the probabilities: room for a sink's term, in whole 32 bytes


@dataclass
class Chunk(nl.NKIObject):
    """Keys whose scores leave PSUM together. No part straddles a bank."""

    parts: list[nl.NkiTensor]  # SBUF [d, keys...]; 64-wide heads are in both halves of the array
    width: int
    mask: Any = None


@dataclass
class Stripe(nl.NKIObject):
    """Scores whose values lie `run` consecutive keys to a partition, as a gather leaves them."""

    partitions: int
    run: int


@dataclass
class Block(nl.NKIObject):
    """The keys and values of one softmax step."""

    chunks: list[Chunk]
    values: list[nl.NkiTensor]  # SBUF [<= 128 (key), d]
    stripes: Any = None  # list[Stripe]; None if every tile of values is 128 consecutive keys
    fold: Any = None  # a Fold: the only chunk has two tiles of keys, but the width of one
    identity: Any = None  # for transposing stripes; see `transposed_in_psum`


@dataclass
class Softmax(nl.NKIObject):
    """The running state of some heads' query rows."""

    queries: list[nl.NkiTensor]  # per head, SBUF [d, rows or more]
    first_partitions: list[int]  # of each: 0 or 64
    scale: float
    negated_peak: nl.NkiTensor  # SBUF [rows, heads] fp32; starts as `negated_sinks`
    output: nl.NkiTensor  # SBUF [rows, heads, d]
    total: Any = None  # SBUF [rows, heads] fp32
    weighted: Any = None  # SBUF [rows, heads, d] fp32


@dataclass
class Unit(nl.NKIObject):
    state: Softmax
    block: Block
    is_first: bool  # of its state's blocks
    is_last: bool
    logits: Any = None  # SBUF [rows, heads, keys and, in a first block, the sink] fp32
    scores: Any = None  # the keys' part of them
    peaks: Any = None  # SBUF [rows, heads, chunks]
    old_peak: Any = None  # negated, like the state's
    new_peak: Any = None
    decay: Any = None  # SBUF [rows, heads]: exp(old peak - new peak)
    sums: Any = None  # SBUF [rows, heads]
    probabilities: Any = None  # SBUF [rows, heads * keys + _SPARE] bf16, not normalised
    transposed: Any = None  # SBUF [128 (key), heads * tiles of values, rows]
    inverse: Any = None  # in a last block, SBUF [rows, heads]: of the state's total
    weighted: Any = None  # per head, PSUM [rows, d]


def negated_sinks(sinks: Any, rows: int, heads: int) -> nl.NkiTensor:
    """The first `negated_peak`, from SBUF [rows, heads] or None."""
    if sinks != None:
        clamped = apply(sinks, nl.maximum, -_NO_SINK, nl.minimum, LARGEST_SINK)
        return apply(clamped, nl.multiply, -1.0)
    result = sbuf((rows, heads), nl.float32)
    nisa.memset(dst=result, value=_NO_SINK, engine=nisa.engine.vector)
    return result


def _key_count(block: Block) -> int:
    count = 0
    for chunk in block.chunks:
        count += chunk.width
    return count


def multiply_keys(dst: nl.NkiTensor, queries: nl.NkiTensor, first: int, keys: nl.NkiTensor) -> None:
    """Scores into PSUM, from queries [d, rows] that start at partition `first`.

    Keys of twice their depth are there in both halves of the array. That needs 128 rows (rule R10).
    """
    if queries.shape[0] == keys.shape[0]:
        matmul(dst=dst, stationary=queries, moving=keys)
        return
    # Neighbouring heads take different halves of the array, and run at the same time.
    nisa.nc_matmul(
        dst=dst,
        stationary=queries,
        moving=keys[first : first + HALF_TILE],
        tile_position=(first, 0),
        tile_size=(HALF_TILE, TILE),
    )


def _begin_scores(unit: Unit) -> None:
    state = unit.state
    rows, heads = state.negated_peak.shape
    keys = _key_count(unit.block)
    unit.logits = sbuf((rows, heads, keys + 1 if unit.is_first else keys), nl.float32)
    unit.scores = unit.logits[:, :, :keys]
    unit.peaks = sbuf((rows, heads, len(unit.block.chunks)), nl.float32)
    if unit.is_first:
        scalar_copy(unit.logits[:, :, keys], state.negated_peak, -1.0 / state.scale)


def _multiply_heads(banks: nl.NkiTensor, state: Softmax, first: int, chunk: Chunk) -> None:
    """Scores of the heads from `first` on into PSUM [rows, one or two heads, keys].

    Each head has its own banks: halves of the array that run together cannot share one.
    """
    column = 0
    for part in chunk.parts:
        width = part.size // part.shape[0]
        for head in range(first, first + banks.shape[1]):
            dst = banks[:, head - first, column : column + width]
            multiply_keys(dst, state.queries[head], state.first_partitions[head], part)
        column += width


def _score(unit: Unit, step: int) -> None:
    """One chunk against two heads."""
    chunks = unit.block.chunks
    rows, heads = unit.state.negated_peak.shape
    if step == 0:
        _begin_scores(unit)
    pair, index = divmod(step, len(chunks))
    chunk = chunks[index]
    start = 0
    for earlier in chunks[:index]:
        start += earlier.width
    own = slice(2 * pair, min(2 * pair + 2, heads))
    columns = unit.state.queries[0].shape[1]
    sums = psum((columns, min(2, heads - 2 * pair), ceil_div(chunk.width, BANK) * BANK))
    _multiply_heads(sums, unit.state, 2 * pair, chunk)
    scores = unit.scores[:, :, start : start + chunk.width]
    peaks = unit.peaks[:, own, index : index + 1]
    has_peaks = evict_scores(scores[:, own, :], sums[:rows, :, : chunk.width], chunk.mask, peaks)
    if 2 * pair + 2 >= heads:
        if not has_peaks:
            nisa.tensor_reduce(dst=unit.peaks[:, :, index], op=nl.maximum, data=scores, axis=2)
        if index == len(chunks) - 1:
            _raise_peak(unit)


def _score_folded(unit: Unit, first: int) -> None:
    """Two pairs of heads, or else what is left of one, since two tiles fill only half a bank."""
    rows, heads = unit.state.negated_peak.shape
    if first == 0:
        _begin_scores(unit)
    pairs = 2 if heads - first >= 4 else 1
    count = min(2, heads - first)
    sums = psum((rows, count, 2, 2 * TILE)).permute((0, 2, 1, 3))[:, :pairs]
    for pair in range(pairs):
        _multiply_heads(sums[:, pair], unit.state, first + 2 * pair, unit.block.chunks[0])
    scores = unit.scores[:, first : first + pairs * count, :].reshape_dim(1, (pairs, count))
    fold_scores(scores, sums, unit.block.fold)


def _find_folded_peaks(unit: Unit, _: int) -> None:
    nisa.tensor_reduce(dst=unit.peaks[:, :, 0], op=nl.maximum, data=unit.scores, axis=2)
    _raise_peak(unit)


def _score_tasks(unit: Unit) -> list[Task]:
    heads = len(unit.state.queries)
    if unit.block.fold == None:
        return _steps(_score, unit, ceil_div(heads, 2) * len(unit.block.chunks))
    tasks: list[Task] = []
    for first in range(0, heads, 2):
        if first % 4 == 0 or heads - first == 1:
            tasks.append((1, _score_folded, unit, first))
    return tasks + [(1, _find_folded_peaks, unit, 0)]


def _raise_peak(unit: Unit) -> None:
    state = unit.state
    peak = unit.peaks[:, :, 0]
    if len(unit.block.chunks) > 1:
        peak = sbuf(state.negated_peak.shape, nl.float32)
        nisa.tensor_reduce(dst=peak, op=nl.maximum, data=unit.peaks, axis=2)
    unit.old_peak = state.negated_peak
    unit.new_peak = combine(peak, nl.multiply, -state.scale, nl.minimum, unit.old_peak)
    state.negated_peak = unit.new_peak


def _exponentiate(unit: Unit, head: int) -> None:
    rows, heads, keys = unit.scores.shape
    if head == 0:
        # Only the sum needs the sink's term. It lands on the next head's first key, which follows.
        unit.probabilities = sbuf((rows, heads * keys + _SPARE), nl.bfloat16)
        unit.sums = sbuf((rows, heads), nl.float32)
        unit.decay = sbuf((rows, heads), nl.float32)
    shift = unit.new_peak[:, head : head + 1]
    if not unit.is_first:
        old = unit.old_peak[:, head : head + 1]
        nisa.activation(unit.decay[:, head : head + 1], nl.exp, old, bias=shift, scale=-1.0)
    nisa.activation(
        dst=unit.probabilities[:, head * keys : head * keys + unit.logits.shape[2]],
        op=nl.exp,
        data=unit.logits[:, head, :],
        scale=unit.state.scale,
        bias=shift,
        reduce_op=nl.add,
        reduce_res=unit.sums[:, head : head + 1],
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )


def _make_room_for_transpose(unit: Unit) -> None:
    rows, heads = unit.new_peak.shape
    unit.transposed = sbuf((TILE, heads * len(unit.block.values), rows), nl.bfloat16)


def _transpose_dense(unit: Unit, part: int) -> None:
    if part == 0:
        _make_room_for_transpose(unit)
    source = unit.probabilities[:, : unit.probabilities.shape[1] - _SPARE]
    dst = unit.transposed if unit.block.fold == None else unit.transposed[:, ::2, :]
    transpose_part(Transpose(dst, source, not is_gen2()), part)


def _unfold(unit: Unit, _: int) -> None:
    unfold(unit.transposed[:, ::2, :], unit.transposed[:, 1::2, :], unit.block.fold)


def _transpose_striped(unit: Unit, tile: int) -> None:
    """The bank of tiles that starts at `tile`, for a unit of one head."""
    if tile == 0:
        _make_room_for_transpose(unit)
    rows = unit.new_peak.shape[0]
    first_tile = 0
    column = 0
    for stripe in unit.block.stripes:
        keys = stripe.partitions * stripe.run
        if first_tile <= tile and tile < first_tile + stripe.run:
            scores = unit.probabilities[:, column : column + keys]
            scores = scores.reshape_dim(1, (stripe.partitions, stripe.run))
            stop = min(tile + transposes_per_bank(rows), first_tile + stripe.run)
            sources = []
            for index in range(tile, stop):
                sources.append(scores[:, :, index - first_tile])
            dst = unit.transposed[: stripe.partitions, tile:stop, :]
            tensor_transpose(dst, sources, 1.0, unit.block.identity)
        first_tile += stripe.run
        column += keys


def _update_total(unit: Unit, _: int) -> None:
    state = unit.state
    unit.weighted = []
    if unit.is_first:
        state.total = unit.sums
        if not unit.is_last:
            state.weighted = sbuf(state.output.shape, nl.float32)
    else:
        for head in range(len(state.queries)):
            own = slice(head, head + 1)
            _decay_and_add(state.total[:, own], unit.decay[:, own], unit.sums[:, own])
    if unit.is_last:
        unit.inverse = inverse_of(state.total)


def _weigh(unit: Unit, head: int) -> None:
    values = unit.block.values
    rows, _, d_head = unit.state.output.shape
    sums = psum((rows, d_head))
    for tile in range(len(values)):
        weights = unit.transposed[: values[tile].shape[0], head * len(values) + tile, :]
        matmul(dst=sums, stationary=weights, moving=values[tile])
    unit.weighted.append(sums)


def _accumulate(unit: Unit, head: int) -> None:
    state = unit.state
    sums = unit.weighted[head]
    if not unit.is_first:
        _decay_and_add(state.weighted[:, head, :], unit.decay[:, head : head + 1], sums)
        sums = state.weighted[:, head, :]
    elif not unit.is_last:
        scalar_copy(state.weighted[:, head, :], sums)
    if unit.is_last:
        scalar_copy(state.output[:, head, :], sums, unit.inverse[:, head : head + 1])


def _decay_and_add(running: nl.NkiTensor, decay: nl.NkiTensor, term: nl.NkiTensor) -> None:
    nisa.scalar_tensor_tensor(
        dst=running, data=running, op0=nl.multiply, operand0=decay, op1=nl.add, operand1=term
    )


def _steps(function: Any, unit: Unit, count: int) -> list[Task]:
    tasks: list[Task] = []
    for index in range(count):
        tasks.append((1, function, unit, index))
    return tasks


def _transpose_tasks(unit: Unit) -> list[Task]:
    rows, heads = unit.state.negated_peak.shape
    if unit.block.stripes == None:
        parts = transpose_parts(heads * _key_count(unit.block), not is_gen2())
        return _steps(_transpose_dense, unit, parts)
    tasks: list[Task] = []
    first = 0
    for stripe in unit.block.stripes:
        for tile in range(first, first + stripe.run, transposes_per_bank(rows)):
            tasks.append((1, _transpose_striped, unit, tile))
        first += stripe.run
    return tasks


def _weigh_tasks(unit: Unit) -> list[Task]:
    """Spaced so that no engine waits: the matmuls take longer the more keys there are."""
    heads = len(unit.state.queries)
    tasks = _steps(_unfold, unit, 0 if unit.block.fold == None else 1)
    tasks.extend([(1, _update_total, unit, 0), pause(3), (1, _weigh, unit, 0)])
    for head in range(heads):
        if head + 1 < heads:
            tasks.append((1, _weigh, unit, head + 1))
        tasks.extend([pause(len(unit.block.values) // 4), (1, _accumulate, unit, head)])
    return tasks + [pause(2)]


@dataclass
class Pipeline(nl.NKIObject):
    """The units in flight, each named for the stage that it takes next."""

    to_exponentiate: Any = None
    to_transpose: Any = None
    to_weigh: Any = None

    def step(self, unit: Any) -> list[Task]:
        """The tasks that take in a unit, or None, and move the others on by one stage."""
        tasks = [] if unit == None else _score_tasks(unit)
        if self.to_transpose != None:
            tasks = interleave(tasks, _transpose_tasks(self.to_transpose))
        if self.to_exponentiate != None:
            heads = len(self.to_exponentiate.state.queries)
            tasks = interleave(_steps(_exponentiate, self.to_exponentiate, heads), tasks)
        if self.to_weigh != None:
            tasks = interleave(tasks, _weigh_tasks(self.to_weigh))
        self.to_weigh = self.to_transpose
        self.to_transpose = self.to_exponentiate
        self.to_exponentiate = unit
        return tasks
