"""Reading the block tables at run time: from positions in a sequence to block numbers."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.paged.cache import PagedCache
from nkilib.kernels.tile.copies import load_broadcast
from nkilib.kernels.tile.elementwise import converted, iota, scalar_op, scalar_tensor_op
from nkilib.kernels.tile.hardware import TILE, hbm_scratch, is_gen2, sbuf
from nkilib.kernels.tile.indices import (
    SHIFT_DIVIDE_SHORTFALL,
    floor_divide,
    index_dtype,
    remainder,
    shift_divide,
    take_along,
)
from nkilib.kernels.tile.integers import ceil_div
from nkilib.kernels.tile.types import Span, Tensor, known

_ENTRIES_AHEAD = 320  # loaded at once, so that one DMA serves a whole call of usual length


@dataclass
class BlockLookup(nl.NKIObject):
    """The blocks of some positions. The fields are SBUF tiles of one shape."""

    positions: Tensor
    logical: Tensor  # column of the block table
    blocks: Tensor  # its entry; junk for a position outside the table


def token_rows(cache: PagedCache, found: BlockLookup) -> Tensor:
    """The positions' rows in `cache.values`, as fp32."""
    slots = remainder(found.positions, found.logical, cache.layout.block_size)
    return cache.layout.token_rows(found.blocks, slots)


@dataclass
class SequenceTable(nl.NKIObject):
    """Part of one sequence's table, in every partition. Offsets count from its first new token."""

    cache: PagedCache
    sequence: int
    prior: Tensor  # SBUF [128, 1]
    tokens: int  # the offset past which nothing is worth loading ahead
    start: int = 0  # the offsets that `entries` cover
    stop: int = 0
    entries: Tensor | None = None  # SBUF [128, n] fp32
    first: Tensor | None = None  # SBUF [128, 1]: their first column; None if they are the whole row


def load_entries(table: SequenceTable, start: int, stop: int) -> None:
    """See that the entries for offsets start:stop are loaded, or on their way."""
    cache = table.cache
    width = cache.width
    block_size = cache.layout.block_size
    if table.entries != None and (
        table.first == None or (table.start <= start and stop <= table.stop)
    ):
        return
    spare = 1 + SHIFT_DIVIDE_SHORTFALL  # entries that may lie before `start`
    if width <= _ENTRIES_AHEAD:
        count = width
    else:
        ahead = min(ceil_div(table.tokens - start, block_size) + 2, _ENTRIES_AHEAD)
        count = min(width, max(ceil_div(stop - start, block_size), ahead) + spare)
    if count == width:
        table.entries = load_broadcast(cache.given.block_tables, table.sequence * width, width)
        table.first = None
        return
    table.start = start
    table.stop = start + (count - spare) * block_size
    position = scalar_op(table.prior, nl.add, float(start), nl.maximum, 0.0, nl.int32)
    table.first = scalar_op(shift_divide(position, block_size), nl.minimum, float(width - count))
    source = cache.given.block_tables.ap(
        [[0, TILE], [1, count]],
        offset=table.sequence * width,
        scalar_offset=converted(table.first[:1, :], nl.int32),
        indirect_dim=1,
    )
    table.entries = sbuf((TILE, count), nl.float32)
    nisa.dma_copy(dst=table.entries, src=source)


def look_up_offsets(table: SequenceTable, offsets: Tensor, start: int, stop: int) -> BlockLookup:
    """Look up [128, n] offsets, all of them in start:stop."""
    load_entries(table, start, stop)
    positions = scalar_op(offsets, nl.add, table.prior)
    logical = floor_divide(positions, table.cache.layout.block_size)
    columns = logical if table.first == None else scalar_op(logical, nl.subtract, table.first)
    return BlockLookup(positions, logical, take_along(known(table.entries), columns))


def _gather_entries(cache: PagedCache, dst: Tensor, numbers: Tensor) -> None:
    """Fill each partition of `dst` with consecutive entries, from its own number on."""
    rows, count = dst.shape
    tables = cache.given.block_tables
    flat = tables.reshape((tables.size, 1))
    step = 1 if is_gen2() else count  # rule R5
    for first in range(0, count, step):
        own = (
            numbers if first == 0 else scalar_op(numbers, nl.add, float(first), dtype=numbers.dtype)
        )
        source = flat.ap([[1, rows], [1, step]], vector_offset=own, indirect_dim=0)
        nisa.dma_copy(dst=dst[:, first : first + step], src=source)


def look_up_each(cache: PagedCache, sequences: Tensor, positions: Tensor) -> BlockLookup:
    """Look up [P, n] positions in the sequences that a like tile names, by a gather per column."""
    logical = floor_divide(positions, cache.layout.block_size)
    inside = scalar_op(logical, nl.maximum, 0.0, nl.minimum, float(cache.width - 1))
    numbers = scalar_tensor_op(sequences, nl.multiply, float(cache.width), nl.add, inside)
    last = float(cache.given.block_tables.size - 1)
    numbers = scalar_op(numbers, nl.minimum, last, dtype=index_dtype())
    blocks = sbuf(positions.shape, nl.int32)
    for column in range(positions.shape[1]):
        _gather_entries(cache, blocks[:, column : column + 1], numbers[:, column : column + 1])
    return BlockLookup(positions, logical, blocks)


@dataclass
class BatchTable(nl.NKIObject):
    """The same number of consecutive entries from each of some sequences' tables."""

    cache: PagedCache
    first: int  # sequence
    count: int  # entries of each
    entries: Tensor  # SBUF [128, sequences * count] fp32, the same in every partition


def _first_entry(cache: PagedCache, count: int, origins: Tensor) -> Tensor:
    logical = floor_divide(origins, cache.layout.block_size)
    return scalar_op(logical, nl.minimum, float(cache.width - count))


def batch_table_gathers(count: int) -> int:
    """What `load_batch_table` of `count` entries costs, in gathers of single entries."""
    return count + 1 if is_gen2() else 2


def load_whole_rows(cache: PagedCache, sequences: Span) -> BatchTable:
    first, stop = sequences
    width = cache.width
    entries = load_broadcast(cache.given.block_tables, first * width, (stop - first) * width)
    return BatchTable(cache, first, width, entries)


def load_batch_table(cache: PagedCache, sequences: Span, origins: Tensor, count: int) -> BatchTable:
    """Load `count` entries of some sequences, each from its own position on.

    `origins` is SBUF [indexed_rows(sequences), 1].
    """
    first, stop = sequences
    width = cache.width
    rows = iota(origins.shape[0], 1, first * width, width, 0)
    starts = _first_entry(cache, count, origins)
    numbers = scalar_tensor_op(
        rows, nl.minimum, (stop - 1.0) * width, nl.add, starts, index_dtype()
    )
    gathered = sbuf((origins.shape[0], count), nl.int32)
    _gather_entries(cache, gathered, numbers)
    # Only a load from HBM can repeat a row in every partition.
    scratch = hbm_scratch((stop - first, count), nl.int32)
    nisa.dma_copy(dst=scratch, src=gathered[: stop - first, :])
    return BatchTable(cache, first, count, load_broadcast(scratch, 0, scratch.size))


def look_up_in_batch(
    table: BatchTable, sequences: Tensor, origins: Tensor, positions: Tensor
) -> BlockLookup:
    """As `look_up_each`, without a DMA. `origins` has the sequence's origin for each position."""
    cache = table.cache
    logical = floor_divide(positions, cache.layout.block_size)
    numbers = scalar_tensor_op(sequences, nl.multiply, float(table.count), nl.add, logical)
    if table.count < cache.width:
        starts = _first_entry(cache, table.count, origins)
        numbers = scalar_tensor_op(starts, nl.multiply, -1.0, nl.add, numbers)
    if table.first > 0:
        numbers = scalar_op(numbers, nl.subtract, float(table.first * table.count))
    return BlockLookup(positions, logical, take_along(table.entries, numbers))
