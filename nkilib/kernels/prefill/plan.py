"""The prefill planner: from a shape and a chip, how the work is tiled and split between cores."""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.geometry import (
    Geometry,
    Heads,
    all_heads,
    first_key_tile,
    group_size,
    is_narrow,
)
from nkilib.kernels.hardware import BANK, MAX_INSTRUCTIONS, TILE, ceil_div, sbuf_budget, share
from nkilib.kernels.projection import resident_bytes

_SMALL_TILES_BYTES = 6144  # slots, masks, statistics, and RoPE's tables and products


@dataclass(frozen=True)
class Span(nl.NKIObject):
    """Consecutive token tiles of one sequence."""

    sequence: int
    first: int
    stop: int
    is_shared: bool  # the other core reads or writes the same heads of this sequence


@dataclass(frozen=True)
class Pass(nl.NKIObject):
    """One sweep over the tokens with some heads' weights resident."""

    heads: Heads
    spans: list[Span]
    writes_cache: bool


@dataclass(frozen=True)
class Plan(nl.NKIObject):
    passes: list[Pass]  # of this core
    stretch_tiles: int  # of a wide window's keys in SBUF at once: more spread fixed costs
    fuses_output: bool  # otherwise the passes store attention, and one projection follows them


def _stretch_choices(shape: Geometry) -> list[int]:
    """Best first."""
    return [0] if is_narrow(shape) else [16, 8]


def sbuf_bytes(shape: Geometry, heads: Heads, stretch: int, fuses_output: bool) -> int:
    """A pass's SBUF per partition, from above. A test holds this against the simulator."""
    q_bytes = heads.q_count * shape.d_head * 2
    kv_bytes = heads.kv_count * shape.d_head * 2
    slices = ceil_div(shape.hidden + 1, TILE)  # the bias is one more row
    inputs = slices * TILE * 2
    total = slices * (q_bytes + 2 * kv_bytes) + 2 * inputs + _SMALL_TILES_BYTES
    total += 6 * q_bytes + 16 * kv_bytes + 4 * heads.kv_count * TILE * 2
    if is_narrow(shape):
        # Four heads' scores in fp32 and two layouts of probabilities, each double-buffered;
        # and two more tiles the size of Q, since a tile's last heads end in the next round.
        attention = 4 * 2 * TILE * 16 + 2 * q_bytes
    else:
        # A strip of probabilities, two stretches of keys for each sweep and two of values.
        attention = stretch * (BANK * 2 + 4 * TILE * 2 + 2 * (shape.d_head + 1) * 2)
        # Queries with their maxima, for a tile and one more KV head; and that head's P V.
        group = heads.q_count // heads.kv_count
        attention += 3 * BANK * 2 + (heads.q_count + group) * TILE * 2
        attention += group * (shape.d_head + 1) * 4
    if fuses_output:
        attention += resident_bytes(shape.q_heads * shape.d_head, shape.hidden) + 2 * BANK * 2
    # While a pass opens, trn1 holds a third tile of inputs and none of the rest.
    return total + max(attention, inputs)


def _fits(shape: Geometry, heads: Heads, stretch: int, fuses_output: bool) -> bool:
    return sbuf_bytes(shape, heads, stretch, fuses_output) <= sbuf_budget()


def token_spans(batch: int, tokens: int, core: int, cores: int) -> list[Span]:
    """This core's half of all tiles. A sequence cut in two comes first on both cores."""
    tiles = ceil_div(tokens, TILE)
    first, stop = share(batch * tiles, core, cores)
    spans: list[Span] = []
    for sequence in range(first // tiles, ceil_div(stop, tiles)):
        start = max(0, first - sequence * tiles)
        end = min(tiles, stop - sequence * tiles)
        if end - start < tiles:
            spans = [Span(sequence, start, end, True)] + spans
        else:
            spans.append(Span(sequence, start, end, False))
    return spans


def _whole_sequences(shape: Geometry, is_shared: bool) -> list[Span]:
    spans = []
    for sequence in range(shape.batch):
        spans.append(Span(sequence, 0, ceil_div(shape.tokens, TILE), is_shared))
    return spans


def _whole_group_passes(shape: Geometry, stretch: int, first: int, stop: int) -> list[Pass]:
    """As few passes as fit over KV heads first:stop; none if even one head does not fit."""
    group = group_size(shape)
    most = stop - first
    while most > 0 and not _fits(shape, Heads(0, most * group, 0, most), stretch, False):
        most -= 1
    passes = []
    count = ceil_div(stop - first, most) if most > 0 else 0
    for index in range(count):
        start, end = share(stop - first, index, count)
        heads = Heads((first + start) * group, (end - start) * group, first + start, end - start)
        passes.append(Pass(heads, _whole_sequences(shape, False), True))
    return passes


def _split_group_passes(
    shape: Geometry, stretch: int, heads: Heads, writes_cache: bool, is_shared: bool
) -> list[Pass]:
    """Passes over some query heads of one KV head. Each reads the prior, so the last one writes."""
    most = heads.q_count
    while most > 1 and not _fits(shape, Heads(0, most, 0, 1), stretch, False):
        most -= 1
    count = ceil_div(heads.q_count, most)
    passes = []
    for index in range(count):
        start, end = share(heads.q_count, index, count)
        is_last = index == count - 1
        part = Heads(heads.first_q + start, end - start, heads.first_kv, 1)
        spans = _whole_sequences(shape, is_shared and is_last)
        passes.append(Pass(part, spans, writes_cache and is_last))
    return passes


def _head_passes(shape: Geometry, stretch: int, core: int, cores: int) -> list[Pass]:
    group = group_size(shape)
    if shape.kv_heads < cores and group > 1:
        first, stop = share(group, core, cores)
        return _split_group_passes(
            shape, stretch, Heads(first, stop - first, 0, 1), core == 0, True
        )
    first, stop = share(shape.kv_heads, core, cores)
    passes = _whole_group_passes(shape, stretch, first, stop)
    if len(passes) == 0:
        for head in range(first, stop):
            heads = Heads(head * group, group, head, 1)
            passes.extend(_split_group_passes(shape, stretch, heads, True, False))
    return passes


def plan_prefill(shape: Geometry, core: int, cores: int, has_output: bool) -> Plan:
    """Plan one core's work.

    If all weights fit, one pass does everything, and two cores split the tokens. Otherwise, and
    when later tokens see many more keys than earlier ones, the heads are split instead.
    """
    tiles = shape.batch * ceil_div(shape.tokens, TILE)
    splits_tokens = cores == 1 or (is_narrow(shape) and tiles >= cores)
    for stretch in _stretch_choices(shape):
        if has_output and splits_tokens and _fits(shape, all_heads(shape), stretch, True):
            return Plan(
                [Pass(all_heads(shape), token_spans(shape.batch, shape.tokens, core, cores), True)],
                stretch,
                True,
            )
    for stretch in _stretch_choices(shape):
        if _fits(shape, Heads(0, group_size(shape), 0, 1), stretch, False):
            return Plan(_head_passes(shape, stretch, core, cores), stretch, False)
    stretch = _stretch_choices(shape)[-1]
    assert _fits(shape, Heads(0, 1, 0, 1), stretch, False), (
        f"hidden_states has a hidden size of {shape.hidden}; that is past the limit at which one "
        f"head's weights fit the {sbuf_budget()} bytes of an SBUF partition"
    )
    return Plan(_head_passes(shape, stretch, core, cores), stretch, False)


def reading_only(plan: Pass) -> Pass:
    """A pass over whole sequences that leaves the cache alone, and so need not wait for a core."""
    spans = []
    for span in plan.spans:
        spans.append(Span(span.sequence, span.first, span.stop, False))
    return Pass(plan.heads, spans, False)


def plan_projection(shape: Geometry, core: int, cores: int) -> list[Pass]:
    """Plan one core's share of a QKV projection without attention."""
    spans = token_spans(shape.batch, shape.tokens, core, cores)
    passes = []
    if len(spans) > 0:
        alone = plan_prefill(shape, 0, 1, False)
        for part in alone.passes:
            passes.append(Pass(part.heads, spans, False))
    return passes


def check_instruction_limit(shape: Geometry) -> None:
    """Refuse a call whose unrolled program would be too long, by an estimate that errs high."""
    tiles = ceil_div(shape.tokens, TILE)
    key_tiles = 0.0
    for tile in range(tiles):
        key_tiles += tile + 1 - first_key_tile(shape, tile)
    slices = ceil_div(shape.hidden, TILE) + 1
    per_head = 20.0 + slices * shape.d_head / 200
    per_tile = shape.q_heads * per_head + shape.kv_heads * (80.0 + 3 * slices)
    prior = -first_key_tile(shape, 0) * shape.kv_heads * 24.0
    estimate = shape.batch * (key_tiles * shape.q_heads * 2.5 + tiles * per_tile + prior)
    assert estimate <= MAX_INSTRUCTIONS, (
        f"hidden_states has {shape.batch} x {shape.tokens} tokens, which with {shape.q_heads} "
        f"heads and {shape.capacity} positions in block_tables would pass the compiler's limit "
        f"of 5,000,000 instructions; prefill in shorter chunks or narrow the table"
    )
