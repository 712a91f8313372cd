"""A wide window's keys and values: a bf16 scratch in HBM, so that SBUF use does not grow with them.

New tokens must meet each other in bf16, not as the cache stores them. The prior is copied in
first, which lines it up with them and reads it before anything overwrites it.

Each value has one more element, 1 for a real token, so that P V also sums P. A slot before the
prior's start has 0 there, zero values, and the key of the first new token. Any query that reaches
the slot sees that token too, so no maximum changes, and no mask depends on the prior's length.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import TILE, is_gen2, sbuf
from nkilib.kernels.moves import copy_rows, repeat, scalar_copy
from nkilib.kernels.prefill.state import Sequence, Work, filling_array, transposed_keys

SHIFT_ROWS = 3  # a row's maximum is subtracted as bf16 terms, of which three hold any fp32


@dataclass
class Archive(nl.NKIObject):
    keys: nl.NkiTensor  # HBM [128 (d) and then SHIFT_ROWS of ones, KV heads, tiles, 128 (key)]
    values: nl.NkiTensor  # HBM [128 (key), KV heads, tiles, d + 1]
    ones: nl.NkiTensor  # SBUF [SHIFT_ROWS, 128]
    oldest: int  # the number of the first tile


def new_archive(sequence: Sequence) -> Archive:
    tiles = (sequence.heads.kv_count, sequence.prior.count + sequence.span.stop)
    keys = (TILE + SHIFT_ROWS,) + tiles + (TILE,)
    values = (TILE,) + tiles + (sequence.shape.d_head + 1,)
    return Archive(
        nl.ndarray(keys, dtype=nl.bfloat16, buffer=nl.private_hbm),
        nl.ndarray(values, dtype=nl.bfloat16, buffer=nl.private_hbm),
        sbuf((SHIFT_ROWS, TILE), nl.bfloat16),
        -sequence.prior.count,
    )


def _extended(values: nl.NkiTensor) -> nl.NkiTensor:
    """A copy with room for the last element."""
    result = sbuf((TILE, values.shape[1], values.shape[2] + 1), nl.bfloat16)
    scalar_copy(result[:, :, : values.shape[2]], values)
    return result


def _store(archive: Archive, index: int, array_keys: nl.NkiTensor, values: nl.NkiTensor) -> None:
    nisa.dma_copy(
        dst=archive.keys[:TILE, :, index, :], src=transposed_keys(array_keys, not is_gen2())
    )
    nisa.dma_copy(dst=archive.values[:, :, index, :], src=values)


def _store_prior(sequence: Sequence, first_keys: nl.NkiTensor) -> None:
    _, heads, d_head = first_keys.shape
    # Only a load from HBM can repeat one row in every partition.
    row = nl.ndarray((1, heads, d_head), dtype=nl.bfloat16, buffer=nl.private_hbm)
    nisa.dma_copy(dst=row, src=first_keys[:1, :, :])
    stand_in = sbuf(first_keys.shape, nl.bfloat16)
    nisa.dma_copy(dst=stand_in, src=row.broadcast(0, TILE))
    for index in range(sequence.prior.count):
        read = sequence.prior.take()
        is_absent = read.slots.is_dropped[:, read.column : read.column + 1]
        copy_rows(read.keys, stand_in, is_absent)
        values = _extended(read.values)
        nisa.tensor_scalar(
            dst=values[:, :, d_head],
            data=is_absent.broadcast(1, heads),
            op0=nl.equal,
            operand0=0.0,
            engine=nisa.engine.vector,
        )
        _store(sequence.history, index, filling_array(read.keys), values)


def publish_wide(work: Work, _: int) -> None:
    """Add a tile to the archive; before the first, the prior."""
    sequence = work.sequence
    archive = sequence.history
    if work.tile.index == 0:
        nisa.memset(dst=archive.ones, value=1.0, engine=nisa.engine.vector)
        ones = nl.ndarray(archive.ones.shape, dtype=nl.bfloat16, buffer=nl.private_hbm)
        nisa.dma_copy(dst=ones, src=archive.ones)
        rows = archive.keys[TILE:].flatten_dims(1, 2)
        nisa.dma_copy(dst=rows, src=repeat(ones, 1, rows.shape[1]))
        if sequence.prior.count > 0:
            _store_prior(sequence, work.keys)
    values = _extended(work.values)
    nisa.memset(dst=values[:, :, sequence.shape.d_head], value=1.0, engine=nisa.engine.vector)
    _store(archive, work.tile.index - archive.oldest, work.array_keys, values)
