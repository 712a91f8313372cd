"""Reading the block table at run time: from positions in a sequence to block numbers."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache
from nkilib.kernels.hardware import TILE, ceil_div, sbuf
from nkilib.kernels.lanes import apply, combine, pick, quotient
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
    entries: Any = None  # SBUF [128, n] int32
    first: Any = None  # SBUF [128, 1] fp32: their first column; None if they are the whole row


def cover(table: Table, start: int, stop: int) -> None:
    """See that the entries for offsets start:stop are loaded, or on their way."""
    cache = table.cache
    width = cache.tables.shape[1]
    if table.entries != None and (
        table.first == None or (table.start <= start and stop <= table.stop)
    ):
        return
    if width <= _ENTRIES_AHEAD:
        count = width
    else:
        ahead = min(ceil_div(table.horizon - start, cache.block_size) + 2, _ENTRIES_AHEAD)
        count = min(width, max(ceil_div(stop - start, cache.block_size), ahead) + 1)
    if count == width:
        table.entries = load_broadcast(cache.tables, table.sequence * width, width, TILE)
        table.first = None
        return
    table.start = start
    table.stop = start + (count - 1) * cache.block_size
    first = quotient(apply(table.origin, nl.add, float(start)), cache.block_size)
    table.first = apply(first, nl.maximum, 0.0, nl.minimum, float(width - count))
    source = cache.tables.ap(
        [[0, TILE], [1, count]],
        offset=table.sequence * width,
        scalar_offset=converted(table.first[:1, :], nl.int32),
        indirect_dim=1,
    )
    table.entries = sbuf((TILE, count), nl.int32)
    nisa.dma_copy(dst=table.entries, src=source)


def look_up_run(table: Table, offsets: nl.NkiTensor, start: int, stop: int) -> Places:
    """Place [128, n] offsets, all of them in start:stop."""
    cover(table, start, stop)
    positions = apply(offsets, nl.add, table.origin)
    logical = quotient(positions, table.cache.block_size)
    columns = logical if table.first == None else apply(logical, nl.subtract, table.first)
    return Places(positions, logical, pick(table.entries, columns))


def _entry_numbers(cache: Cache, sequences: nl.NkiTensor, logical: nl.NkiTensor) -> nl.NkiTensor:
    width = cache.tables.shape[1]
    inside = apply(logical, nl.maximum, 0.0, nl.minimum, float(width - 1))
    return combine(sequences, nl.multiply, float(width), nl.add, inside)


def look_up_each(cache: Cache, sequences: nl.NkiTensor, positions: nl.NkiTensor) -> Places:
    """Place [P, n] positions in the sequences that a like tile names, by one gather per column."""
    rows, columns = positions.shape
    logical = quotient(positions, cache.block_size)
    last = float(cache.tables.size - 1)
    entries = apply(_entry_numbers(cache, sequences, logical), nl.minimum, last, dtype=nl.uint32)
    flat = cache.tables.reshape((cache.tables.size, 1))
    blocks = sbuf((rows, columns), nl.int32)
    for column in range(columns):
        indices = entries[:, column : column + 1]
        source = flat.ap([[1, rows], [1, 1]], vector_offset=indices, indirect_dim=0)
        nisa.dma_copy(dst=blocks[:, column : column + 1], src=source)
    return Places(positions, logical, blocks)


def look_up_in_rows(
    cache: Cache, sequences: nl.NkiTensor, positions: nl.NkiTensor, first: int, stop: int
) -> Places:
    """As `look_up_each` for the sequences first:stop, by loading their whole rows of the table."""
    start = first * cache.tables.shape[1]
    count = (stop - first) * cache.tables.shape[1]
    entries = load_broadcast(cache.tables, start, count, positions.shape[0])
    logical = quotient(positions, cache.block_size)
    numbers = apply(_entry_numbers(cache, sequences, logical), nl.subtract, float(start))
    return Places(positions, logical, pick(entries, numbers))
