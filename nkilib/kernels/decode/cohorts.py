"""Run-time indices for this core's cohorts: which runs to gather, and what each row sees.

Every tile has a column per cohort, so one instruction serves them all.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import negated_sinks
from nkilib.kernels.cache import Cache
from nkilib.kernels.decode.gather import Runs
from nkilib.kernels.decode.plan import DecodePlan
from nkilib.kernels.geometry import Geometry, Heads, prior_reach
from nkilib.kernels.hardware import TILE, ceil_div, index_dtype, indexed_rows, is_gen2, sbuf
from nkilib.kernels.lanes import apply, combine, pick, quotient, ramp, remainder
from nkilib.kernels.moves import repeat
from nkilib.kernels.slots import slot_rows
from nkilib.kernels.tables import (
    Places,
    load_excerpts,
    load_whole_rows,
    look_up_each,
    look_up_excerpts,
)

_MOST_ENTRIES = 2048  # past this, loading them into every partition costs more than gathers
_GATHERS_PER_EXCERPT = 2  # what its three DMAs cost


@dataclass
class Cohorts(nl.NKIObject):
    shape: Geometry
    plan: DecodePlan
    cache: Cache
    first: int
    count: int
    # SBUF [128 (row), cohorts] fp32: the first and last column of scores that a row sees.
    first_prior: Any = None  # counted from the start of the first group
    last_prior: Any = None
    first_new: Any = None  # counted from the cohort's first sequence's first new token
    last_new: Any = None
    sink_columns: Any = None  # among [sequence of these cohorts, query head of a pack]


def _window_start(cohorts: Cohorts, priors: nl.NkiTensor) -> nl.NkiTensor:
    """The position at which a sequence's first run starts."""
    oldest = apply(priors, nl.subtract, float(prior_reach(cohorts.shape)), nl.maximum, 0.0)
    return apply(quotient(oldest, cohorts.plan.run), nl.multiply, float(cohorts.plan.run))


def priors_of(cache: Cache, sequences: nl.NkiTensor) -> nl.NkiTensor:
    """The prior of each sequence that a [P, n] tile names."""
    rows, columns = sequences.shape
    if cache.priors.shape[1] == 1:
        return cache.priors[:rows, :].broadcast(1, columns)
    return pick(cache.priors[:rows, :], sequences)


def _sequences(cohorts: Cohorts, first: int, stop: int) -> tuple[int, int]:
    """The sequences of the cohorts first:stop, numbered through the whole batch."""
    tokens = cohorts.shape.tokens
    size = cohorts.plan.cohort_tokens
    return first * size // tokens, min(cohorts.shape.batch, ceil_div(stop * size, tokens))


def _load_excerpts(cohorts: Cohorts, first_group: int, stop_group: int) -> Any:
    """The table entries that some groups need; None if a gather for each group costs less."""
    plan = cohorts.plan
    cache = cohorts.cache
    first, stop = _sequences(cohorts, first_group // plan.groups, ceil_div(stop_group, plan.groups))
    width = cache.tables.shape[1]
    count = min(width, ceil_div((plan.runs - 1) * plan.run, cache.block_size) + 1)
    gathers = _GATHERS_PER_EXCERPT + (count - 1 if is_gen2() and count < width else 0)
    if stop_group - first_group <= gathers or (stop - first) * count > _MOST_ENTRIES:
        return None
    if count == width:
        return load_whole_rows(cache, first, stop)
    priors = priors_of(cache, ramp(indexed_rows(stop - first), 1, first, 1, 0))
    return load_excerpts(cache, first, stop, _window_start(cohorts, priors), count)


def look_up(cohorts: Cohorts, first: int, stop: int) -> tuple[Places, nl.NkiTensor]:
    """Start to find some groups' runs, a column per group. Groups count through the cohorts."""
    plan = cohorts.plan
    cache = cohorts.cache
    tokens = cohorts.shape.tokens
    rows = indexed_rows(plan.cohort_sequences * plan.group_runs)
    first += cohorts.first * plan.groups
    stop += cohorts.first * plan.groups
    excerpts = _load_excerpts(cohorts, first, stop)
    runs = ramp(rows, stop - first, 0, 1, 0)
    if plan.groups == 1:
        sequences = ramp(rows, stop - first, first * plan.cohort_tokens, 0, plan.cohort_tokens)
    else:
        groups = ramp(rows, stop - first, first, 0, 1)
        cohort = quotient(groups, plan.groups)
        groups = remainder(groups, cohort, plan.groups)
        runs = combine(groups, nl.multiply, float(plan.group_runs), nl.add, runs)
        sequences = apply(cohort, nl.multiply, float(plan.cohort_tokens))
    if tokens > 1:
        sequences = quotient(sequences, tokens)
    if plan.cohort_sequences > 1:
        within = quotient(runs, plan.runs)
        runs = remainder(runs, within, plan.runs)
        # The rows that pad a gather repeat the last sequence's.
        sequences = combine(within, nl.minimum, plan.cohort_sequences - 1.0, nl.add, sequences)
        sequences = apply(sequences, nl.minimum, cohorts.shape.batch - 1.0)
    priors = priors_of(cache, sequences)
    origins = _window_start(cohorts, priors)
    positions = combine(runs, nl.multiply, float(plan.run), nl.add, origins)
    if excerpts == None:
        return look_up_each(cache, sequences, positions), priors
    return look_up_excerpts(excerpts, sequences, origins, positions), priors


def found_runs(cohorts: Cohorts, places: Places, priors: nl.NkiTensor) -> Runs:
    """Finish a `look_up`."""
    cache = cohorts.cache
    slots = slot_rows(cache, places)
    stop = combine(places.positions, nl.multiply, -1.0, nl.add, priors)
    first = None
    if cohorts.shape.window < cohorts.shape.capacity:
        first = apply(stop, nl.subtract, float(prior_reach(cohorts.shape)))
    # An entry past the prior may be stale, and name no block at all.
    is_live = combine(
        places.blocks, nl.greater_equal, 0.0, nl.multiply, apply(stop, nl.greater, 0.0)
    )
    rows = combine(slots, nl.multiply, 1.0 / cohorts.plan.run, nl.multiply, is_live, index_dtype())
    return Runs(rows, combine(stop, nl.maximum, 0.0, nl.multiply, is_live), first)


def find_bounds(cohorts: Cohorts, has_sinks: bool) -> None:
    """Fill in what each row sees, and where its sink is."""
    shape = cohorts.shape
    plan = cohorts.plan
    rows = ramp(TILE, cohorts.count, 0, 1, 0)
    within = quotient(rows, plan.rows_per_token)
    start = cohorts.first * plan.cohort_tokens
    tokens = combine(
        within, nl.multiply, 1.0, nl.add, ramp(TILE, cohorts.count, start, 0, plan.cohort_tokens)
    )
    sequences = quotient(tokens, shape.tokens)
    steps = remainder(tokens, sequences, shape.tokens)
    neighbours = quotient(within, shape.tokens)  # sequences before the row's in its cohort
    opening = apply(steps, nl.subtract, float(shape.window - 1))  # relative to the prior's end

    cohorts.last_new = combine(neighbours, nl.multiply, float(shape.tokens), nl.add, steps)
    first_new = apply(opening, nl.maximum, 0.0)
    cohorts.first_new = combine(neighbours, nl.multiply, float(shape.tokens), nl.add, first_new)
    if plan.runs > 0:
        priors = priors_of(cohorts.cache, sequences)
        keys = float(plan.runs * plan.run)
        position_zero = combine(
            neighbours, nl.multiply, keys, nl.subtract, _window_start(cohorts, priors)
        )
        cohorts.last_prior = combine(priors, nl.subtract, 1.0, nl.add, position_zero)
        oldest = combine(priors, nl.multiply, 1.0, nl.add, opening)
        cohorts.first_prior = combine(oldest, nl.maximum, 0.0, nl.add, position_zero)
    if has_sinks:
        heads = remainder(rows, within, plan.rows_per_token)
        sequences = apply(sequences, nl.subtract, float(start // shape.tokens))
        per_sequence = float(plan.rows_per_token)
        cohorts.sink_columns = combine(sequences, nl.multiply, per_sequence, nl.add, heads)


def sinks_of_pack(cohorts: Cohorts, sink: Any, heads: Heads) -> nl.NkiTensor:
    """Negated sinks as [128 (row), cohorts]."""
    if sink == None:
        return negated_sinks(None, TILE, cohorts.count)
    first, stop = _sequences(cohorts, cohorts.first, cohorts.first + cohorts.count)
    source = sink[first:stop, heads.first_q : heads.first_q + heads.q_count]
    sinks = sbuf((TILE, stop - first, heads.q_count), nl.float32)
    nisa.dma_copy(dst=sinks, src=repeat(source, 0, TILE))
    return negated_sinks(pick(sinks.flatten_dims(1, 2), cohorts.sink_columns), TILE, cohorts.count)
