"""The cache-write stage: quantize one tile of new K and V, and scatter it to its slots.

Packed keys are written as whole pairs, since a DMA of single bytes is slow. Each odd token takes
its predecessor along. Where a pair is only half new, the old pair is read first and merged.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache, gather_rows, rows_at
from nkilib.kernels.formats import largest_code, quantize
from nkilib.kernels.geometry import Heads
from nkilib.kernels.hardware import TILE, indexed_rows, sbuf
from nkilib.kernels.lanes import apply
from nkilib.kernels.moves import copy_rows
from nkilib.kernels.slots import (
    TILES_PER_LOOKUP,
    Slots,
    first_position_kept,
    slots_of_new_tiles,
)
from nkilib.kernels.tables import Table


@dataclass
class Write(nl.NKIObject):
    """One tile on its way to the cache."""

    cache: Cache
    heads: Heads
    keys: nl.NkiTensor  # SBUF [indexed_rows(tokens), KV heads, d] bf16, after RoPE
    values: nl.NkiTensor
    key_before: Any  # SBUF [1, KV heads, d]: the new token before the tile, if there is one
    is_edge: bool  # the tile may hold the first or last new token of a sequence
    has_neighbours: bool = True  # false if no sequence has two new tokens
    slots: Any = None
    column: int = 0  # of `slots`
    shifted: Any = None  # `keys`, one partition down
    pairs: Any = None  # SBUF [tokens, KV heads, 2 d] FP8


def _column(write: Write, tile: nl.NkiTensor) -> nl.NkiTensor:
    return tile[: write.keys.shape[0], write.column : write.column + 1]


def _scatter(
    write: Write, plane: nl.NkiTensor, rows: nl.NkiTensor, tile: nl.NkiTensor, head: int
) -> None:
    """One head at a time: AWS's kernels avoid scattering several rows per index."""
    dst = rows_at(write.cache, plane, _column(write, rows), write.heads.first_kv + head, 1)
    nisa.dma_copy(dst=dst, src=tile[:, head : head + 1, :], oob_mode=nisa.oob_mode.skip)


def _quantize(dst: nl.NkiTensor, src: nl.NkiTensor, inverse_scale: nl.NkiTensor) -> None:
    quantize(dst, src, inverse_scale, largest_code(dst.dtype))


def begin_write(write: Write) -> None:
    """Start the DMAs that packed keys wait for. Put other work before `finish_write`."""
    if not write.cache.is_packed:
        return
    tokens, heads, d_head = write.keys.shape
    write.pairs = sbuf((tokens, heads, 2 * d_head), write.cache.dtype)
    if write.has_neighbours:
        write.shifted = sbuf(write.keys.shape, nl.bfloat16)
        first = write.keys[:1, :, :] if write.key_before == None else write.key_before
        nisa.dma_copy(dst=write.shifted[:1, :, :], src=first)
        if tokens > 1:
            nisa.dma_copy(dst=write.shifted[1:, :, :], src=write.keys[: tokens - 1, :, :])
    if write.is_edge:
        nisa.memset(dst=write.pairs.view(nl.uint8), value=0, engine=nisa.engine.vector)
        indices = _column(write, write.slots.key_rows)
        cache = write.cache
        gather_rows(
            cache, write.pairs, cache.keys, indices, write.heads.first_kv, nisa.oob_mode.skip
        )


def _merge(write: Write, lane: nl.NkiTensor, codes: nl.NkiTensor, flags: nl.NkiTensor) -> None:
    copy_rows(lane, codes.view(nl.uint8), _column(write, flags))


def _pack_keys(write: Write) -> None:
    shape = write.keys.shape
    inverse = write.cache.k_inverse
    if not write.is_edge:
        lanes = write.pairs.reshape_dim(2, (shape[2], 2))
        _quantize(lanes[:, :, :, 0], write.shifted, inverse)
        _quantize(lanes[:, :, :, 1], write.keys, inverse)
        return
    # As bytes, so that the old half survives whatever it holds.
    lanes = write.pairs.view(nl.uint8).reshape_dim(2, (shape[2], 2))
    codes = sbuf(shape, write.pairs.dtype)
    _quantize(codes, write.keys, inverse)
    _merge(write, lanes[:, :, :, 0], codes, write.slots.is_even)
    _merge(write, lanes[:, :, :, 1], codes, write.slots.is_odd)
    if write.has_neighbours:
        codes = sbuf(shape, write.pairs.dtype)
        _quantize(codes, write.shifted, inverse)
        _merge(write, lanes[:, :, :, 0], codes, write.slots.follows_new)


def finish_write(write: Write) -> None:
    cache = write.cache
    keys = write.keys
    values = write.values
    if cache.is_packed:
        _pack_keys(write)
        keys = write.pairs
        values = sbuf(write.values.shape, cache.dtype)
        _quantize(values, write.values, cache.v_inverse)
    slots = write.slots
    if cache.permit != None and write.column == 0:  # the later columns' tiles share `slots`
        permit = cache.permit[: slots.key_rows.shape[0], :]
        slots.key_rows = apply(slots.key_rows, nl.add, permit, dtype=nl.uint32)
        slots.value_rows = apply(slots.value_rows, nl.add, permit, dtype=nl.uint32)
    # K and V take turns, since each scatter waits for the last one into its tensor.
    for head in range(write.heads.kv_count):
        _scatter(write, cache.keys, write.slots.key_rows, keys, head)
        _scatter(write, cache.values, write.slots.value_rows, values, head)


@dataclass
class Writer(nl.NKIObject):
    """Writes consecutive tiles of one sequence, looking their slots up a group at a time."""

    table: Table
    heads: Heads
    tokens: int
    first_tile: int
    stop_tile: int
    first_kept: Any = None
    slots: Any = None
    last_key: Any = None  # SBUF [1, KV heads, d]

    def find_slots(self, tile: int) -> None:
        """Call for every tile, in order, some time before `write`."""
        if tile == self.first_tile and tile * TILE < self.table.cache.block_size:
            self.first_kept = first_position_kept(self.table, self.tokens)
        if (tile - self.first_tile) % TILES_PER_LOOKUP == 0:
            count = min(TILES_PER_LOOKUP, self.stop_tile - tile)
            self.slots = slots_of_new_tiles(self.table, tile, count, self.tokens, self.first_kept)

    def follow(self, keys: nl.NkiTensor) -> None:
        """Note the keys of the tile before the next one to be written."""
        self.last_key = keys[TILE - 1 : TILE, :, :]

    def begin(self, tile: int, slots: Slots, keys: nl.NkiTensor, values: nl.NkiTensor) -> Write:
        """Begin to write [128, KV heads, d] tiles; `finish_write` does the rest."""
        count = indexed_rows(min(TILE, self.tokens - tile * TILE))
        may_end = (tile + 1) * TILE >= self.tokens or self.table.cache.seq_lens != None
        is_edge = tile == 0 or may_end
        write = Write(
            self.table.cache,
            self.heads,
            keys[:count, :, :],
            values[:count, :, :],
            self.last_key,
            is_edge,
        )
        write.slots = slots
        write.column = (tile - self.first_tile) % TILES_PER_LOOKUP
        begin_write(write)
        self.follow(keys)
        return write


def write_from_hbm(writer: Writer, keys: nl.NkiTensor, values: nl.NkiTensor) -> None:
    """Write all of a writer's tiles, from one sequence's K and V as [tokens, KV heads, d]."""
    heads = writer.heads
    size = (TILE, heads.kv_count, keys.shape[2])
    pending = None
    for tile in range(max(0, writer.first_tile - 1), writer.stop_tile):
        stop = min(writer.tokens, (tile + 1) * TILE)
        loaded = []
        for source in (keys, values):
            rows = source[tile * TILE : stop, heads.first_kv : heads.first_kv + heads.kv_count, :]
            loaded.append(sbuf(size, nl.bfloat16))
            if stop % TILE != 0:
                nisa.memset(dst=loaded[-1], value=0.0, engine=nisa.engine.vector)
            nisa.dma_copy(dst=loaded[-1][: stop - tile * TILE], src=rows)
        if tile < writer.first_tile:
            writer.follow(loaded[0])
            continue
        writer.find_slots(tile)
        write = writer.begin(tile, writer.slots, loaded[0], loaded[1])
        if pending != None:
            finish_write(pending)
        pending = write
    if pending != None:
        finish_write(pending)
