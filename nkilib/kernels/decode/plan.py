"""The decode planner: how few tokens of many sequences are packed to fill the engines' lanes.

A *cohort* is a run of new tokens whose queries, for one *pack* of KV heads, share a tile: a row
per (token, KV head, query head). Its keys are gathered in *runs* of consecutive tokens, one run
to a partition, and a *group* is up to 128 runs. Each row sees one stretch of a group's keys.
"""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.geometry import Geometry, group_size, prior_reach
from nkilib.kernels.hardware import TILE, ceil_div, sbuf_budget, share

MAX_TOKENS = 8
MAX_BATCH_TOKENS = 512  # the moving size of one matmul
_LONGEST_RUN = 16  # divides every block size
_GROUP_OVERHEAD = 8  # its gathers and small instructions, as a length of run
# Below this many keys in all, doing the attention on both cores beats exchanging its halves.
_KEYS_WORTH_AN_EXCHANGE = 512
_WORKING_BYTES = 98304  # SBUF for weights in flight and the attention pipeline


@dataclass(frozen=True)
class DecodePlan(nl.NKIObject):
    pack: int  # KV heads side by side in the array: two 64-wide ones, or one
    rows_per_token: int
    cohort_tokens: int
    cohort_sequences: int
    run: int
    runs: int  # per sequence; 0 if no query sees the prior
    groups: int  # per cohort; more than one only if that is a single sequence
    group_runs: int  # per sequence and group
    first_item: int  # this core's share of the (cohort, pack) pairs
    stop_item: int
    is_split: bool  # the other core attends for the rest


def _runs(shape: Geometry, run: int) -> int:
    reach = prior_reach(shape)
    return 0 if reach == 0 else min(ceil_div(reach + run - 1, run), shape.capacity // run)


def _cost(shape: Geometry, run: int, most_sequences: int) -> int:
    """Every pass over a group takes time in proportion to its runs' length, plus a fixed cost."""
    runs = max(1, _runs(shape, run))
    sequences = max(1, min(most_sequences, TILE // runs))
    return ceil_div(shape.batch, sequences) * ceil_div(runs, TILE) * (run + _GROUP_OVERHEAD)


def check_decode_limits(shape: Geometry) -> None:
    assert shape.tokens <= MAX_TOKENS, (
        f"hidden_states has {shape.tokens} tokens per sequence; the limit for decode is "
        f"{MAX_TOKENS}, so call swa_fused_cte"
    )
    tokens = shape.batch * shape.tokens
    assert tokens <= MAX_BATCH_TOKENS and shape.batch <= TILE, (
        f"hidden_states has {shape.batch} x {shape.tokens} tokens; the limit for decode is a batch "
        f"of {TILE}, and {MAX_BATCH_TOKENS} tokens in all"
    )
    assert group_size(shape) <= TILE, (
        f"num_q_heads is {group_size(shape)} times num_kv_heads; the limit for decode is {TILE}"
    )
    # Resident for every token: hidden states, then Q, K and V with the attention that they give.
    features = (shape.q_heads + 2 * shape.kv_heads) * shape.d_head
    resident = features + max(
        shape.hidden, shape.q_heads * shape.d_head + 2 * group_size(shape) * TILE
    )
    most = (sbuf_budget() - _WORKING_BYTES // 2) * TILE // (2 * resident)
    assert tokens <= most, (
        f"hidden_states has {shape.batch} x {shape.tokens} tokens; at this hidden size and head "
        f"count SBUF sets the limit for decode at {most} in all, so split the batch"
    )


def plan_decode(shape: Geometry, core: int, cores: int) -> DecodePlan:
    group = group_size(shape)
    pack = 2 if shape.d_head < TILE and shape.kv_heads % 2 == 0 and 2 * group <= TILE else 1
    rows = pack * group
    sequences = max(1, min(shape.batch, TILE // (rows * shape.tokens)))
    if shape.batch * prior_reach(shape) > _KEYS_WORTH_AN_EXCHANGE:
        sequences = min(sequences, ceil_div(shape.batch, cores))
    run = 2
    for longer in (4, 8, _LONGEST_RUN):
        if _cost(shape, longer, sequences) < _cost(shape, run, sequences):
            run = longer
    runs = _runs(shape, run)
    sequences = max(1, min(sequences, TILE // max(1, runs)))
    tokens = sequences * shape.tokens
    while tokens * rows > TILE or (sequences == 1 and shape.tokens % tokens != 0):
        tokens -= 1
    groups = max(1, ceil_div(runs, TILE))
    items = ceil_div(shape.batch * shape.tokens, tokens) * (shape.kv_heads // pack)
    is_split = cores > 1 and items > 1
    first, stop = share(items, core, cores) if is_split else (0, items)
    return DecodePlan(
        pack,
        rows,
        tokens,
        sequences,
        run,
        runs,
        groups,
        ceil_div(runs, groups),
        first,
        stop,
        is_split,
    )
