"""The cache-read stage of decode: a group of runs, gathered whole and made ready for attention.

One DMA index fetches a run of every head in the pack, so a run may hold slots that no query
sees. Those are zeroed as bits before any matmul meets them. FP8 stays as codes: the key scale
goes into Q, and the value scale into the result.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache, gather_rows
from nkilib.kernels.finite import bounded_rows, mask_rows
from nkilib.kernels.geometry import Heads
from nkilib.kernels.hardware import BANK, TILE, indexed_rows, is_gen2, matmul, psum, sbuf
from nkilib.kernels.lanes import apply, combine
from nkilib.kernels.moves import (
    repeat,
    scalar_copy,
    tensor_transpose,
    transposed_in_psum,
    transposes_per_bank,
)

_WORD_BYTES = 4


@dataclass
class Runs(nl.NKIObject):
    """Where runs are, as SBUF [128 (run), columns]."""

    rows: nl.NkiTensor  # among all runs of the cache; 0 stands in for one without a block
    stop_live: nl.NkiTensor  # fp32: a query may see the run's tokens first_live:stop_live
    first_live: Any  # None if the window holds the whole table


@dataclass
class Group(nl.NKIObject):
    cache: Cache
    heads: Heads
    run: int
    count: int  # of runs
    runs: Any = None
    column: int = 0  # of `runs`
    raw_keys: Any = None  # SBUF [runs, KV heads, run * d], until `clean` makes words of them
    raw_values: Any = None
    values: Any = None  # SBUF [runs, run, KV heads * d]


def byte_tokens(cache: Cache, run: int) -> nl.NkiTensor:
    """The token that owns each byte of one word from each row of a run: V's rows, then K's."""
    key_bytes = run // 2 * _WORD_BYTES if cache.is_packed else 0
    tile = sbuf((TILE, run * _WORD_BYTES + key_bytes), nl.float32)
    nisa.iota(dst=tile[:, : run * _WORD_BYTES], pattern=[[1, run], [0, _WORD_BYTES]])
    if cache.is_packed:
        nisa.iota(dst=tile[:, run * _WORD_BYTES :], pattern=[[2, run // 2], [0, 2], [1, 2]])
    return tile


def _column(group: Group, tile: nl.NkiTensor) -> nl.NkiTensor:
    return tile[: group.count, group.column : group.column + 1]


def _gather(group: Group, tensor: nl.NkiTensor) -> nl.NkiTensor:
    elements = group.run * group.cache.d_head
    plane = tensor.reshape((group.cache.values.shape[0] // group.run, elements))
    count = indexed_rows(group.count)
    tile = sbuf((count, group.heads.kv_count, elements), group.cache.dtype)
    indices = group.runs.rows[:count, group.column : group.column + 1]
    gather_rows(group.cache, tile, plane, indices, group.heads.first_kv, nisa.oob_mode.error)
    return tile[: group.count]


def gather(group: Group) -> None:
    group.raw_keys = _gather(group, group.cache.k_cache)
    group.raw_values = _gather(group, group.cache.v_cache)


def _mask_words(dst: nl.NkiTensor, raw: nl.NkiTensor, mask: nl.NkiTensor) -> nl.NkiTensor:
    """Fill int32 `dst` from [runs, heads, ...] and a mask word for each row.

    Returns it as [runs, rows, heads * words].
    """
    rows = mask.shape[1]
    heads = raw.shape[1]
    words = raw.view(nl.int32).reshape_dim(2, (rows, -1)).permute((0, 2, 1, 3))
    result = dst.reshape_dim(1, tuple(words.shape[1:]))
    nisa.tensor_tensor(
        dst=result,
        data1=words,
        data2=repeat(repeat(mask, 2, heads), 3, words.shape[3]),
        op=nl.bitwise_and,
        engine=nisa.engine.vector,
    )
    return result.flatten_dims(2, 3)


def _transposed_pairs(pairs: nl.NkiTensor, dtype: Any) -> nl.NkiTensor:
    """From trn2 on a transpose is bit-exact, so two FP8 codes can ride in one bf16."""
    count, rows, depth = pairs.shape
    result = sbuf((depth, rows, count), nl.bfloat16)
    for first in range(0, rows, transposes_per_bank(count)):
        stop = min(rows, first + transposes_per_bank(count))
        sources = []
        for row in range(first, stop):
            sources.append(pairs[:, row, :])
        bank = transposed_in_psum(sources)
        nisa.tensor_copy(dst=result[:, first:stop, :], src=bank, engine=nisa.engine.scalar)
    return result.view(dtype).reshape_dim(2, (count, 2)).permute((0, 2, 1, 3))


def _transposed_codes(dst: nl.NkiTensor, codes: nl.NkiTensor, identity: nl.NkiTensor) -> None:
    """trn1 transposes by a matmul anyway, and a matmul takes FP8 beside a bf16 identity."""
    depth, tokens, count = dst.shape
    for first in range(0, tokens, BANK // count):
        stop = min(tokens, first + BANK // count)
        bank = psum((depth, stop - first, count))
        for token in range(first, stop):
            lane = codes[:, token // 2, token % 2 :: 2]
            matmul(bank[:, token - first, :], lane, identity[:count, :count])
        scalar_copy(dst[:, first:stop, :], bank)


def transposed_keys(group: Group, identity: Any) -> nl.NkiTensor:
    """Cleaned keys as [KV heads * d, runs, ...], in the order of their positions."""
    words = group.raw_keys
    dtype = group.cache.dtype
    is_packed = group.cache.is_packed
    if is_packed and not is_gen2():
        return _transposed_pairs(words.view(nl.bfloat16), dtype)
    keys = words.view(dtype)
    result = sbuf((group.heads.kv_count * group.cache.d_head, group.run, group.count), nl.bfloat16)
    if is_packed:
        _transposed_codes(result, keys, identity)
    else:
        sources = []
        for token in range(group.run):
            sources.append(keys[:, token, :])
        tensor_transpose(result, sources)
    return result.permute((0, 2, 1))


def clean(group: Group, owners: nl.NkiTensor) -> None:
    """Fill `values`, and clean the keys. `owners` comes from `byte_tokens`."""
    tokens = owners[: group.count, :]
    first = group.runs.first_live
    stop = _column(group, group.runs.stop_live)
    live = apply(tokens, nl.less, stop, nl.multiply, 255.0, nl.uint8)
    if first != None:
        live = combine(tokens, nl.greater_equal, _column(group, first), nl.multiply, live, nl.uint8)
    masks = live.view(nl.int32)
    if (
        not is_gen2()
    ):  # an operand in PSUM doubles the Vector engine's rate; trn1's port is too busy
        masks = psum(masks.shape, nl.int32)
        nisa.tensor_copy(dst=masks, src=live.view(nl.int32), engine=nisa.engine.vector)
    value_mask = masks[:, : group.run]
    key_mask = masks[:, group.run :] if group.cache.is_packed else value_mask
    words = group.raw_values.view(nl.int32).size // group.count
    keys = sbuf((group.count, words), nl.int32)
    values = sbuf((group.count, words), nl.int32)
    group.raw_keys = _mask_words(keys, group.raw_keys, key_mask)
    group.values = _mask_words(values, group.raw_values, value_mask).view(group.cache.dtype)


def zero_bad_runs(words: nl.NkiTensor, dtype: Any) -> nl.NkiTensor:
    """Zero the runs of cleaned K or V that are not finite, and return their row mask."""
    flat = words.flatten_dims(1, 2)
    mask = bounded_rows(flat.view(dtype))
    mask_rows(flat, flat, mask)
    return mask
