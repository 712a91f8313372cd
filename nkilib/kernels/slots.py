"""From positions in a sequence to rows of the paged cache, at run time."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache, length_of
from nkilib.kernels.hardware import TILE, ceil_div, index_dtype, sbuf
from nkilib.kernels.lanes import apply, combine, ramp, remainder
from nkilib.kernels.moves import converted
from nkilib.kernels.tables import Places, Table, look_up_run

_FAR = 8589934592.0  # past any row
# Tiles of tokens looked up together, which bounds the scratch space whatever the context.
TILES_PER_LOOKUP = 32


@dataclass
class Slots(nl.NKIObject):
    """DMA indices for tiles of tokens, as [token, tile]. Dropped tokens are out of range."""

    value_rows: nl.NkiTensor
    key_rows: nl.NkiTensor
    is_odd: Any = None  # uint8, for packed keys: the token is the second of its pair
    is_even: Any = None  # uint8, for writing them
    follows_new: Any = None  # uint8: it is odd, and the first of its pair is a new token too
    is_dropped: Any = None  # uint8, for reading


def _capacity(cache: Cache) -> float:
    return float(cache.tables.shape[1] * cache.block_size)


def lacks_block(cache: Cache, places: Places) -> nl.NkiTensor:
    """1 where a position has no block: it lies outside the table, or its entry is -1."""
    lacks = apply(places.blocks, nl.less, 0.0)
    lacks = combine(places.positions, nl.less, 0.0, nl.maximum, lacks)
    return combine(places.positions, nl.greater_equal, _capacity(cache), nl.maximum, lacks)


def slot_rows(cache: Cache, places: Places) -> nl.NkiTensor:
    """Rows in `cache.values`, as fp32."""
    slot = remainder(places.positions, places.logical, cache.block_size)
    block_rows = float(cache.kv_heads * cache.block_size)
    return combine(places.blocks, nl.multiply, block_rows, nl.add, slot)


def rows_of(cache: Cache, places: Places) -> tuple[nl.NkiTensor, nl.NkiTensor, Any]:
    """Rows in `cache.values` and `cache.keys`, and for packed keys the parity, all fp32."""
    value_rows = slot_rows(cache, places)
    if not cache.is_packed:
        return value_rows, value_rows, None
    parity = apply(converted(places.positions, nl.int32), nl.bitwise_and, 1, dtype=nl.int32)
    key_rows = apply(combine(parity, nl.multiply, -1.0, nl.add, value_rows), nl.multiply, 0.5)
    return value_rows, key_rows, parity


def _indices(plane: nl.NkiTensor, rows: nl.NkiTensor, dropped: nl.NkiTensor) -> nl.NkiTensor:
    """A dropped token gets the row after the last, which the DMA skips."""
    rows = combine(dropped, nl.multiply, _FAR, nl.add, rows)
    return apply(rows, nl.minimum, float(plane.shape[0]), dtype=index_dtype())


def slots_to_read(table: Table, first_tile: int, tiles: int, reach: int) -> Slots:
    """Slots of the prior. Tile -1 ends with its last token; the last `reach` tokens are kept."""
    cache = table.cache
    offsets = ramp(TILE, tiles, first_tile * TILE, 1, TILE)
    places = look_up_run(table, offsets, first_tile * TILE, (first_tile + tiles) * TILE)
    dropped = combine(
        offsets, nl.less, -float(reach), nl.maximum, lacks_block(cache, places), nl.uint8
    )
    value_rows, key_rows, parity = rows_of(cache, places)
    indices = _indices(cache.values, value_rows, dropped)
    slots = Slots(indices, indices, is_dropped=dropped)
    if cache.is_packed:
        slots.key_rows = _indices(cache.keys, key_rows, dropped)
        slots.is_odd = converted(parity, nl.uint8)
    return slots


def slots_to_write(
    cache: Cache, places: Places, offsets: nl.NkiTensor, length: Any, first_kept: Any
) -> Slots:
    """Slots of new tokens, which `offsets` numbers from 0. `length` is a constant or a column."""
    lacks = lacks_block(cache, places)
    lacks = combine(offsets, nl.greater_equal, length, nl.maximum, lacks)
    value_rows, key_rows, parity = rows_of(cache, places)
    indices = _indices(cache.values, value_rows, _or_before(lacks, places.positions, first_kept))
    if not cache.is_packed:
        return Slots(indices, indices)
    # A pair is written once: by its odd token, or by the even one if that ends the sequence.
    is_even = apply(parity, nl.equal, 0.0, dtype=nl.uint8)
    has_next = apply(offsets, nl.add, 1.0, nl.less, length)
    lacks = combine(
        lacks, nl.maximum, 0.0, nl.maximum, combine(parity, nl.equal, 0.0, nl.multiply, has_next)
    )
    if first_kept != None:
        lacks = _or_before(
            lacks, combine(parity, nl.multiply, -1.0, nl.add, places.positions), first_kept
        )
    follows_new = combine(offsets, nl.greater, 0.0, nl.multiply, parity, nl.uint8)
    is_odd = converted(parity, nl.uint8)
    return Slots(indices, _indices(cache.keys, key_rows, lacks), is_odd, is_even, follows_new)


def _or_before(flags: nl.NkiTensor, positions: nl.NkiTensor, limit: Any) -> nl.NkiTensor:
    return flags if limit == None else combine(positions, nl.less, limit, nl.maximum, flags)


def first_position_kept(table: Table, tokens: int) -> Any:
    """The oldest position worth storing, as [128, 1]; None if the shapes say that all are.

    A recycled window may hand the block in which the prior ends to later new tokens as well.
    They must win, and scatters on two cores have no order, so the earlier ones are dropped.
    """
    cache = table.cache
    size = cache.block_size
    if tokens < size or cache.tables.shape[1] == 1:
        return None
    length = length_of(cache, table.sequence, tokens)
    end = apply(table.origin, nl.add, length, nl.minimum, _capacity(cache))
    later_blocks = ceil_div(tokens, size)
    step = max(1, TILES_PER_LOOKUP * TILE // size)
    reused = sbuf((TILE, ceil_div(later_blocks, step)), nl.float32)
    own_block = None
    own_column = None
    for first in range(0, later_blocks, step):
        count = min(step, later_blocks - first)
        offsets = ramp(TILE, count + 1, first * size, 0, size)
        places = look_up_run(table, offsets, first * size, (first + count) * size + 1)
        if first == 0:
            own_block = converted(places.blocks[:, :1], nl.float32)
            own_column = places.logical[:, :1]
        filled = apply(places.logical[:, 1:], nl.multiply, -float(size), nl.add, end)
        filled = combine(places.blocks[:, 1:], nl.equal, own_block, nl.multiply, filled)
        column = first // step
        nisa.tensor_reduce(dst=reused[:, column : column + 1], op=nl.maximum, data=filled, axis=1)
    most = sbuf((TILE, 1), nl.float32)
    nisa.tensor_reduce(dst=most, op=nl.maximum, data=reused, axis=1)
    overwritten = apply(most, nl.maximum, 0.0, nl.minimum, float(size))
    return combine(own_column, nl.multiply, float(size), nl.add, overwritten)


def slots_of_new_tiles(
    table: Table, first_tile: int, tiles: int, tokens: int, first_kept: Any
) -> Slots:
    offsets = ramp(TILE, tiles, first_tile * TILE, 1, TILE)
    places = look_up_run(table, offsets, first_tile * TILE, (first_tile + tiles) * TILE)
    length = length_of(table.cache, table.sequence, tokens)
    return slots_to_write(table.cache, places, offsets, length, first_kept)
