"""The keys and values that one sequence's queries look back on, during prefill.

Tiles are numbered from the first new token, so the prior's are negative and end flush against
it: every window edge is then known at compile time, and only the start of the prior is not.
A narrow window keeps its two tiles in SBUF. A wide one appends every tile to a bf16 scratch in
HBM and reads it back a block at a time, so that SBUF use does not grow with the context.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import Block, Chunk
from nkilib.kernels.cache_read import begin_read, finish_read
from nkilib.kernels.folding import make_fold
from nkilib.kernels.geometry import Geometry, Heads, first_key_tile, is_narrow, prior_reach
from nkilib.kernels.hardware import BANK, TILE, ceil_div, is_gen2, sbuf, share
from nkilib.kernels.lanes import apply, combine, ramp
from nkilib.kernels.masks import make_mask
from nkilib.kernels.moves import feature_stack, repeat, scalar_copy, transpose_tasks
from nkilib.kernels.slots import TILES_PER_LOOKUP, slots_to_read
from nkilib.kernels.tables import Table
from nkilib.kernels.tasks import run

_TILES_PER_CHUNK = BANK // TILE
_READS_IN_FLIGHT = 2


@dataclass
class History(nl.NKIObject):
    shape: Geometry
    heads: Heads
    table: Table  # counted from the prior's end
    masks: dict[str, Any]  # those that do not depend on the prior, shared by all sequences
    recent: list[tuple[nl.NkiTensor, nl.NkiTensor]]  # narrow: K and V of the tiles so far
    reads: list[Any]  # tiles of the prior on their way from the cache
    next_tile: int  # the one that `append` takes
    oldest_tile: int
    key_scratch: Any = None  # wide: HBM [128 (d), KV heads, tiles, 128 (key)]
    value_scratch: Any = None  # wide: HBM [128 (key), KV heads, tiles, d]
    slots: Any = None  # of the prior


def new_history(
    shape: Geometry, heads: Heads, table: Table, first: int, stop: int, masks: Any
) -> History:
    """An empty history for the queries of tiles first:stop. Only a narrow window starts past 0."""
    oldest = first_key_tile(shape, 0) if first == 0 else first - 1
    history = History(shape, heads, table, masks, [], [], oldest, oldest)
    if not is_narrow(shape):
        tiles = (TILE, heads.kv_count, stop - oldest)
        history.key_scratch = nl.ndarray(tiles + (TILE,), nl.bfloat16, buffer=nl.private_hbm)
        history.value_scratch = nl.ndarray(
            tiles + (shape.d_head,), nl.bfloat16, buffer=nl.private_hbm
        )
    return history


def filling_array(keys: nl.NkiTensor) -> nl.NkiTensor:
    """[128 (token), KV heads * 128] from [128, KV heads, d].

    A 64-wide query head may sit in either half of the array, so its keys go in both.
    """
    _, count, d_head = keys.shape
    if d_head < TILE:
        doubled = sbuf((TILE, count, 2, d_head), nl.bfloat16)
        scalar_copy(doubled, repeat(keys, 2, 2))
        keys = doubled
    return keys.reshape((TILE, count * TILE))


def append(history: History, keys: nl.NkiTensor, values: nl.NkiTensor) -> None:
    """Take the next tile: K from `filling_array`, and V, which must stay as it is."""
    keys_t = feature_stack(keys.shape[1])
    run(transpose_tasks(keys_t, keys, not is_gen2()))
    if history.key_scratch == None:
        history.recent.append((keys_t, values))
    else:
        index = history.next_tile - history.oldest_tile
        nisa.dma_copy(dst=history.key_scratch[:, :, index, :], src=keys_t)
        nisa.dma_copy(dst=history.value_scratch[:, :, index, :], src=values)
    history.next_tile += 1


def _request_prior_tile(history: History) -> None:
    index = len(history.reads)
    tile = history.oldest_tile + index
    if tile >= 0:
        return
    if index % TILES_PER_LOOKUP == 0:
        count = min(TILES_PER_LOOKUP, -tile)
        reach = prior_reach(history.shape)
        history.slots = slots_to_read(history.table, tile, count, reach)
    read = begin_read(history.table.cache, history.heads, history.slots, index % TILES_PER_LOOKUP)
    history.reads.append(read)


def request_prior(history: History) -> None:
    """Start to read the prior, all of it if the window is narrow. `append_prior` comes later."""
    for _ in range(_READS_IN_FLIGHT):
        _request_prior_tile(history)


def append_prior(history: History) -> None:
    for index in range(-history.oldest_tile):
        _request_prior_tile(history)
        keys, values = finish_read(history.table.cache, history.reads[index])
        history.reads[index] = None
        append(history, filling_array(keys), values)


@dataclass
class Fetch(nl.NKIObject):
    """A block of one KV head for one tile of queries, and what it takes to fill it."""

    history: History
    query_tile: int
    head: int  # counted from the history's first
    bounds: list[int]  # the first tile of each chunk, then the end of the last
    block: Block
    is_first: bool
    is_last: bool


def _folds(history: History, query_tile: int) -> bool:
    return is_gen2() and history.shape.window == TILE and query_tile > 0


def plan_fetches(
    history: History, query_tile: int, head: int, chunks_per_block: int
) -> list[Fetch]:
    """Cut a tile's keys into blocks, counting back from the diagonal so that masks repeat."""
    oldest = first_key_tile(history.shape, query_tile)
    if _folds(history, query_tile):
        block = Block([Chunk([], TILE)], [])
        return [Fetch(history, query_tile, head, [oldest, query_tile + 1], block, True, True)]
    bounds = [query_tile + 1, max(oldest, query_tile - 1)]
    while bounds[-1] > oldest:
        bounds.append(max(oldest, bounds[-1] - _TILES_PER_CHUNK))
    bounds.reverse()
    count = ceil_div(len(bounds) - 1, chunks_per_block)
    fetches = []
    for index in range(count):
        first, stop = share(len(bounds) - 1, index, count)
        block = Block([], [])
        for chunk in range(first, stop):
            block.chunks.append(Chunk([], (bounds[chunk + 1] - bounds[chunk]) * TILE))
        own = bounds[first : stop + 1]
        fetches.append(Fetch(history, query_tile, head, own, block, index == 0, index == count - 1))
    return fetches


def _mask(history: History, query_tile: int, first_tile: int, width: int) -> Any:
    """The mask of a chunk, or None if every query sees all of it."""
    lead = (query_tile - first_tile) * TILE  # row r meets its own key in column lead + r
    lag = lead - history.shape.window + 1  # and its window opens in column lag + r
    last = min(lead, width)
    first = max(lag, -TILE)
    if first_tile >= 0 and first == -TILE and last == width:
        return None
    name = f"{first} {last} {width}"
    if first_tile >= 0 and name in history.masks:
        return history.masks[name]
    firsts = ramp(TILE, 1, first, 1, 0)
    if first_tile < 0:
        prior = history.table.origin
        start = apply(prior, nl.multiply, -1.0, nl.add, -float(first_tile * TILE))
        firsts = combine(start, nl.maximum, -1.0, nl.maximum, firsts)
    mask = make_mask(firsts, ramp(TILE, 1, last, 1, 0), width)
    if first_tile >= 0:
        history.masks[name] = mask
    return mask


def fetch(work: Fetch, _: int) -> None:
    """Fill a block. Its tiles must have been appended."""
    history = work.history
    block = work.block
    first = work.bounds[0] - history.oldest_tile
    count = work.bounds[-1] - work.bounds[0]
    if history.key_scratch == None:
        for tile in history.recent[first : first + count]:
            block.chunks[0].parts.append(tile[0][:, work.head, :])
            block.values.append(tile[1][:, work.head, :])
    else:
        keys = sbuf((TILE, count, TILE), nl.bfloat16)
        values = sbuf((TILE, count, history.shape.d_head), nl.bfloat16)
        nisa.dma_copy(dst=keys, src=history.key_scratch[:, work.head, first : first + count, :])
        nisa.dma_copy(dst=values, src=history.value_scratch[:, work.head, first : first + count, :])
        for index in range(len(block.chunks)):
            start = work.bounds[index] - work.bounds[0]
            stop = work.bounds[index + 1] - work.bounds[0]
            block.chunks[index].parts.append(keys[:, start:stop, :].flatten_dims(1, 2))
        for index in range(count):
            block.values.append(values[:, index, :])
    if _folds(history, work.query_tile):
        if "fold" not in history.masks:
            history.masks["fold"] = make_fold()
        block.fold = history.masks["fold"]
        return
    for index in range(len(block.chunks)):
        chunk = block.chunks[index]
        chunk.mask = _mask(history, work.query_tile, work.bounds[index], chunk.width)
