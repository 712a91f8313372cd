"""The cache-read stage of prefill: one tile of the prior, a token per partition, in bf16.

Slots that no query may see are never fetched, and read as zero.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache, rows_at
from nkilib.kernels.geometry import Heads
from nkilib.kernels.hardware import TILE, sbuf
from nkilib.kernels.moves import converted, scalar_copy, spread
from nkilib.kernels.slots import Slots


@dataclass
class Read(nl.NKIObject):
    """One tile of the prior as the cache stores it."""

    keys: nl.NkiTensor  # SBUF [128, KV heads, d], or for packed keys [128, KV heads, 2 d]
    values: nl.NkiTensor
    slots: Slots
    column: int  # of `slots`


def _gather(cache: Cache, plane: nl.NkiTensor, indices: nl.NkiTensor, heads: Heads) -> nl.NkiTensor:
    tile = sbuf((TILE, heads.kv_count, plane.shape[1]), plane.dtype)
    nisa.memset(dst=tile.view(nl.int32), value=0, engine=nisa.engine.vector)
    source = rows_at(cache, plane, indices, heads, 1)
    nisa.dma_copy(dst=tile, src=source, oob_mode=nisa.oob_mode.skip)
    return tile


def begin_read(cache: Cache, heads: Heads, slots: Slots, column: int) -> Read:
    keys = _gather(cache, cache.keys, slots.key_rows[:, column : column + 1], heads)
    values = _gather(cache, cache.values, slots.value_rows[:, column : column + 1], heads)
    return Read(keys, values, slots, column)


def finish_read(cache: Cache, read: Read) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """K and V as [128 (token), KV heads, d] bf16."""
    if not cache.is_packed:
        return read.keys, read.values
    shape = read.values.shape
    # Choose each token's half of its pair as bytes: the other half may be NaN.
    lanes = read.keys.view(nl.uint8).reshape_dim(2, (shape[2], 2))
    codes = converted(lanes[:, :, :, 0], nl.uint8)
    is_odd = spread(read.slots.is_odd[:, read.column : read.column + 1], shape[1], shape[2])
    nisa.tensor_copy_predicated(dst=codes, src=lanes[:, :, :, 1], predicate=is_odd)
    keys = sbuf(shape, nl.bfloat16)
    values = sbuf(shape, nl.bfloat16)
    scalar_copy(keys, codes.view(read.keys.dtype), cache.k_scale)
    scalar_copy(values, read.values, cache.v_scale)
    return keys, values
