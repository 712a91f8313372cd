"""The paged KV cache as kernels see it: rows of HBM, reached by gather and scatter.

A row of `values` is one token of one head. A row of `keys` is the same in bf16; in FP8 it is two
consecutive tokens, interleaved. Slot indices name the row of KV head 0, and one DMA reaches the
other heads at a fixed stride.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.formats import inverse_of, matmul_dtype
from nkilib.kernels.hardware import TILE, core_count, is_gen2
from nkilib.kernels.lanes import apply, combine, ramp
from nkilib.kernels.moves import from_other_core, load_broadcast


@dataclass
class Cache(nl.NKIObject):
    k_cache: nl.NkiTensor  # the arguments themselves
    v_cache: nl.NkiTensor
    keys: nl.NkiTensor  # HBM [rows, d] bf16, or [rows / 2, 2 d] FP8
    values: nl.NkiTensor  # HBM [rows, d]
    tables: nl.NkiTensor  # HBM [batch, width] int32
    prior_tokens: nl.NkiTensor  # HBM [1 or batch, 1] int32
    seq_lens: Any  # HBM [batch, 1] int32, or None
    scales: tuple[Any, Any]  # HBM, of K and V; None for bf16
    kv_heads: int
    block_size: int
    d_head: int
    is_packed: bool
    dtype: Any  # of the tiles that hold its elements: never e4m3fn before trn3 (rule R9)
    # SBUF fp32, the same in all 128 partitions. Kernels load them where they delay nothing.
    priors: Any = None  # [128, 1 or batch]
    lengths: Any = None  # [128, batch], from `seq_lens`
    k_scale: Any = None  # [128, 1]
    v_scale: Any = None
    k_inverse: Any = None
    v_inverse: Any = None
    reads: Any = None  # [128, 1]: depends on the gathers so far
    permit: Any = None  # [128, 1] zeros, ready once the other core has read its prior


def describe_cache(
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    block_tables: nl.NkiTensor,
    prior_tokens: nl.NkiTensor,
    k_scale: Any,
    v_scale: Any,
    seq_lens: Any,
) -> Cache:
    blocks, kv_heads, block_size, d_head = v_cache.shape
    rows = blocks * kv_heads * block_size
    is_packed = v_cache.dtype != nl.bfloat16
    keys = k_cache.reshape((rows // 2, 2 * d_head) if is_packed else (rows, d_head))
    values = v_cache.reshape((rows, d_head))
    return Cache(
        k_cache, v_cache, keys, values, block_tables, prior_tokens, seq_lens, (k_scale, v_scale),
        kv_heads, block_size, d_head, is_packed, matmul_dtype(v_cache.dtype),
    )  # fmt: skip


def load_priors(cache: Cache) -> None:
    if cache.priors == None:
        cache.priors = load_broadcast(cache.prior_tokens, 0, cache.prior_tokens.shape[0])
        if cache.seq_lens != None:
            cache.lengths = load_broadcast(cache.seq_lens, 0, cache.seq_lens.shape[0])


def load_scales(cache: Cache) -> None:
    if not cache.is_packed or cache.k_scale != None:
        return
    cache.k_scale = load_broadcast(cache.scales[0], 0, 1)
    cache.v_scale = load_broadcast(cache.scales[1], 0, 1)
    cache.k_inverse = inverse_of(cache.k_scale)
    cache.v_inverse = inverse_of(cache.v_scale)


def prior_of(cache: Cache, sequence: int) -> nl.NkiTensor:
    """SBUF [128, 1] fp32: how many tokens of one sequence are cached."""
    column = sequence if cache.priors.shape[1] > 1 else 0
    return cache.priors[:, column : column + 1]


def length_of(cache: Cache, sequence: int, tokens: int) -> Any:
    """How many of a sequence's new tokens are real: a constant, or SBUF [128, 1] fp32."""
    if cache.seq_lens == None:
        return float(tokens)
    return apply(cache.lengths[:, sequence : sequence + 1], nl.minimum, float(tokens))


def rows_at(
    cache: Cache, plane: nl.NkiTensor, indices: nl.NkiTensor, first_head: int, heads: int
) -> nl.NkiTensor:
    """View a plane as [P, KV heads, one row], from [P, 1] indices of rows of KV head 0."""
    row = plane.shape[1]
    head = cache.block_size * cache.d_head
    pattern = [[row, indices.shape[0]], [head, heads], [1, row]]
    return plane.ap(pattern, offset=first_head * head, vector_offset=indices, indirect_dim=0)


def gather_rows(
    cache: Cache,
    dst: nl.NkiTensor,
    plane: nl.NkiTensor,
    indices: nl.NkiTensor,
    first_head: int,
    oob_mode: Any,
) -> None:
    """Fill [P, KV heads, one row]. On trn1 an index reaches a single row (rule R5)."""
    step = 1 if is_gen2() else dst.shape[1]
    for head in range(0, dst.shape[1], step):
        source = rows_at(cache, plane, indices, first_head + head, step)
        nisa.dma_copy(dst=dst[:, head : head + step, :], src=source, oob_mode=oob_mode)


def note_read(cache: Cache, keys: nl.NkiTensor, values: nl.NkiTensor) -> None:
    """Have `wait_for_other_core` wait for two gathers."""
    if core_count() > 1:
        earlier = 0.0 if cache.reads == None else cache.reads
        cache.reads = combine(
            _first_byte(keys), nl.maximum, earlier, nl.maximum, _first_byte(values)
        )


def _first_byte(tile: nl.NkiTensor) -> nl.NkiTensor:
    return tile.view(nl.uint8)[:, 0, :1]


def permit_after(cache: Cache, received: nl.NkiTensor) -> None:
    """Hold writes back until a [128, m, n] tile has come from the other core.

    A `core_barrier` does not order reads before writes (rule R6), so data does: the tile must
    depend on that core's gathers, and the scatters add `cache.permit` to their indices.
    """
    earlier = 0.0 if cache.permit == None else cache.permit
    cache.permit = apply(_first_byte(received), nl.multiply, 0.0, nl.add, earlier)


def wait_for_other_core(cache: Cache) -> None:
    """Order both cores' noted gathers before their later scatters."""
    if cache.reads == None:
        cache.reads = ramp(TILE, 1, 0, 0, 0)
    permit_after(cache, from_other_core(cache.reads).expand_dim(1))
