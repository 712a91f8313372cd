"""The cache-read stage of prefill: the prior, a tile at a time and a token per partition, in bf16.

Slots that no query may see are never fetched, and read as zero.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache, gather_rows, note_read
from nkilib.kernels.geometry import Heads
from nkilib.kernels.hardware import TILE, sbuf
from nkilib.kernels.moves import converted, copy_rows, scalar_copy
from nkilib.kernels.slots import TILES_PER_LOOKUP, Slots, slots_to_read
from nkilib.kernels.tables import Table
from nkilib.kernels.tasks import between

_READS_IN_FLIGHT = 2


@dataclass
class Read(nl.NKIObject):
    """One tile of the prior."""

    keys: nl.NkiTensor  # SBUF [128 (token), KV heads, d]; until unpacked, FP8 pairs of 2 d
    values: nl.NkiTensor
    slots: Slots
    column: int  # of `slots`


def _gather(cache: Cache, plane: nl.NkiTensor, indices: nl.NkiTensor, heads: Heads) -> nl.NkiTensor:
    tile = sbuf((TILE, heads.kv_count, plane.shape[1]), cache.dtype)
    nisa.memset(dst=tile.view(nl.int32), value=0, engine=nisa.engine.vector)
    gather_rows(cache, tile, plane, indices, heads.first_kv, nisa.oob_mode.skip)
    return tile


def _unpack(cache: Cache, read: Read) -> None:
    shape = read.values.shape
    # Choose each token's half of its pair as bytes: the other half may be NaN.
    lanes = read.keys.view(nl.uint8).reshape_dim(2, (shape[2], 2))
    codes = converted(lanes[:, :, :, 0], nl.uint8)
    copy_rows(codes, lanes[:, :, :, 1], read.slots.is_odd[:, read.column : read.column + 1])
    keys = sbuf(shape, nl.bfloat16)
    values = sbuf(shape, nl.bfloat16)
    scalar_copy(keys, codes.view(read.keys.dtype), cache.k_scale)
    scalar_copy(values, read.values, cache.v_scale)
    read.keys = keys
    read.values = values


@dataclass
class PriorReader(nl.NKIObject):
    """Reads the tiles from -count to -1 in order, a few ahead of their use."""

    table: Table  # counted from the prior's end
    heads: Heads
    count: int
    reach: int  # tokens to read, at most
    waiting: list[Read]
    requested: int = 0
    slots: Any = None

    def request(self) -> None:
        """Start the first reads. Put other work between this and `take`."""
        cache = self.table.cache
        while self.requested < self.count and len(self.waiting) < _READS_IN_FLIGHT:
            column = self.requested % TILES_PER_LOOKUP
            if column == 0:
                left = self.count - self.requested
                self.slots = slots_to_read(
                    self.table, -left, min(TILES_PER_LOOKUP, left), self.reach
                )
            key_rows = self.slots.key_rows[:, column : column + 1]
            value_rows = self.slots.value_rows[:, column : column + 1]
            keys = _gather(cache, cache.keys, key_rows, self.heads)
            values = _gather(cache, cache.values, value_rows, self.heads)
            self.waiting.append(Read(keys, values, self.slots, column))
            self.requested += 1

    def take(self) -> Read:
        read = self.waiting[0]
        self.waiting = between(self.waiting, 1, len(self.waiting))
        self.request()
        note_read(self.table.cache, read.keys, read.values)
        if self.table.cache.is_packed:
            _unpack(self.table.cache, read)
        return read
