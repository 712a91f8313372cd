"""Reading the block table at run time: from positions in a sequence to block numbers."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache
from nkilib.kernels.hardware import TILE, ceil_div, index_dtype, is_gen2, sbuf
from nkilib.kernels.lanes import (
    QUOTIENT_SHORTFALL,
    apply,
    combine,
    pick,
    quotient,
    ramp,
    shifted_quotient,
)
from nkilib.kernels.moves import converted, load_broadcast

_ENTRIES_AHEAD = 320  # loaded at once, so that one DMA serves a whole call of usual length


@dataclass
class Places(nl.NKIObject):
    """Where some positions lie. The fields are SBUF tiles of one shape."""

    positions: nl.NkiTensor
    logical: nl.NkiTensor  # column of the block table
    blocks: nl.NkiTensor  # its entry; junk for a position outside the table


@dataclass
class Table(nl.NKIObject):
    """A stretch of one sequence's table, in every partition. Offsets count from `origin`."""

    cache: Cache
    sequence: int
    origin: nl.NkiTensor  # SBUF [128, 1] fp32: a position
    horizon: int  # the offset past which nothing is worth loading ahead
    start: int = 0  # the offsets that `entries` cover
    stop: int = 0
    entries: Any = None  # SBUF [128, n] fp32
    first: Any = None  # SBUF [128, 1] fp32: their first column; None if they are the whole row


def cover(table: Table, start: int, stop: int) -> None:
    """See that the entries for offsets start:stop are loaded, or on their way."""
    cache = table.cache
    width = cache.tables.shape[1]
    if table.entries != None and (
        table.first == None or (table.start <= start and stop <= table.stop)
    ):
        return
    spare = 1 + QUOTIENT_SHORTFALL  # entries that may lie before `start`
    if width <= _ENTRIES_AHEAD:
        count = width
    else:
        ahead = min(ceil_div(table.horizon - start, cache.block_size) + 2, _ENTRIES_AHEAD)
        count = min(width, max(ceil_div(stop - start, cache.block_size), ahead) + spare)
    if count == width:
        table.entries = load_broadcast(cache.tables, table.sequence * width, width)
        table.first = None
        return
    table.start = start
    table.stop = start + (count - spare) * cache.block_size
    position = apply(table.origin, nl.add, float(start), nl.maximum, 0.0, nl.int32)
    first = shifted_quotient(position, cache.block_size)
    table.first = apply(first, nl.minimum, float(width - count))
    source = cache.tables.ap(
        [[0, TILE], [1, count]],
        offset=table.sequence * width,
        scalar_offset=converted(table.first[:1, :], nl.int32),
        indirect_dim=1,
    )
    table.entries = sbuf((TILE, count), nl.float32)
    nisa.dma_copy(dst=table.entries, src=source)


def look_up_run(table: Table, offsets: nl.NkiTensor, start: int, stop: int) -> Places:
    """Place [128, n] offsets, all of them in start:stop."""
    cover(table, start, stop)
    positions = apply(offsets, nl.add, table.origin)
    logical = quotient(positions, table.cache.block_size)
    columns = logical if table.first == None else apply(logical, nl.subtract, table.first)
    return Places(positions, logical, pick(table.entries, columns))


def _gather_entries(cache: Cache, dst: nl.NkiTensor, numbers: nl.NkiTensor) -> None:
    """Fill each partition of `dst` with consecutive entries, from its own number on."""
    rows, count = dst.shape
    flat = cache.tables.reshape((cache.tables.size, 1))
    step = 1 if is_gen2() else count  # rule R5
    for first in range(0, count, step):
        source = flat.ap(
            [[1, rows], [1, step]], offset=first, vector_offset=numbers, indirect_dim=0
        )
        nisa.dma_copy(dst=dst[:, first : first + step], src=source)


def look_up_each(cache: Cache, sequences: nl.NkiTensor, positions: nl.NkiTensor) -> Places:
    """Place [P, n] positions in the sequences that a like tile names, by one gather per column."""
    width = cache.tables.shape[1]
    logical = quotient(positions, cache.block_size)
    inside = apply(logical, nl.maximum, 0.0, nl.minimum, float(width - 1))
    numbers = combine(sequences, nl.multiply, float(width), nl.add, inside)
    numbers = apply(numbers, nl.minimum, float(cache.tables.size - 1), dtype=index_dtype())
    blocks = sbuf(positions.shape, nl.int32)
    for column in range(positions.shape[1]):
        _gather_entries(cache, blocks[:, column : column + 1], numbers[:, column : column + 1])
    return Places(positions, logical, blocks)


@dataclass
class Excerpts(nl.NKIObject):
    """The same number of consecutive entries from each of some sequences' tables."""

    cache: Cache
    first: int  # sequence
    count: int  # entries of each
    entries: nl.NkiTensor  # SBUF [128, sequences * count], the same in every partition


def _excerpt_start(cache: Cache, count: int, origins: nl.NkiTensor) -> nl.NkiTensor:
    return apply(
        quotient(origins, cache.block_size), nl.minimum, float(cache.tables.shape[1] - count)
    )


def load_whole_rows(cache: Cache, first: int, stop: int) -> Excerpts:
    width = cache.tables.shape[1]
    entries = load_broadcast(cache.tables, first * width, (stop - first) * width)
    return Excerpts(cache, first, width, entries)


def load_excerpts(
    cache: Cache, first: int, stop: int, origins: nl.NkiTensor, count: int
) -> Excerpts:
    """Load `count` entries of the sequences first:stop, each from its own position on.

    `origins` is SBUF [indexed_rows(sequences), 1].
    """
    width = cache.tables.shape[1]
    rows = ramp(origins.shape[0], 1, first * width, width, 0)
    starts = _excerpt_start(cache, count, origins)
    numbers = combine(rows, nl.minimum, (stop - 1.0) * width, nl.add, starts, index_dtype())
    gathered = sbuf((origins.shape[0], count), nl.int32)
    _gather_entries(cache, gathered, numbers)
    # Only a load from HBM can repeat a row in every partition.
    scratch = nl.ndarray((stop - first, count), dtype=nl.int32, buffer=nl.private_hbm)
    nisa.dma_copy(dst=scratch, src=gathered[: stop - first, :])
    return Excerpts(cache, first, count, load_broadcast(scratch, 0, scratch.size))


def look_up_excerpts(
    excerpts: Excerpts, sequences: nl.NkiTensor, origins: nl.NkiTensor, positions: nl.NkiTensor
) -> Places:
    """As `look_up_each`, without a DMA. `origins` has the excerpt's origin for each position."""
    cache = excerpts.cache
    logical = quotient(positions, cache.block_size)
    numbers = combine(sequences, nl.multiply, float(excerpts.count), nl.add, logical)
    if excerpts.count < cache.tables.shape[1]:
        numbers = combine(
            _excerpt_start(cache, excerpts.count, origins), nl.multiply, -1.0, nl.add, numbers
        )
    if excerpts.first > 0:
        numbers = apply(numbers, nl.subtract, float(excerpts.first * excerpts.count))
    return Places(positions, logical, pick(excerpts.entries[: positions.shape[0], :], numbers))
