"""One call's view of the cache: its tensors, and the sequences' run-time values."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.paged.layout import CacheArguments, CacheLayout, check_layout, check_tables
from nkilib.kernels.spec.checks import check_keys_and_values, expect_rank
from nkilib.kernels.tile.copies import load_broadcast
from nkilib.kernels.tile.elementwise import reciprocal, scalar_op
from nkilib.kernels.tile.hardware import is_gen2
from nkilib.kernels.tile.indices import take_along
from nkilib.kernels.tile.types import Scalar, Tensor, known


@dataclass
class CacheScales(nl.NKIObject):
    """Of an FP8 cache, as SBUF [128, 1] fp32: value = code x scale."""

    k: Tensor
    v: Tensor
    k_inverse: Tensor
    v_inverse: Tensor


@dataclass
class PagedCache(nl.NKIObject):
    given: CacheArguments
    layout: CacheLayout
    keys: Tensor  # the planes, in HBM
    values: Tensor
    width: int  # of the block tables
    capacity: int  # positions that one of their rows covers
    # In SBUF, fp32 and alike in all partitions. A schedule loads them where they delay nothing.
    priors: Tensor | None = None  # [128, 1 or batch]
    lengths: Tensor | None = None  # [128, batch]; None without `seq_lens`
    scales: CacheScales | None = None  # None for bf16
    # See `ordering`.
    reads: Tensor | None = None
    permit: Tensor | None = None


def open_cache(
    given: CacheArguments, batch: int, tokens: int, kv_heads: int, block_size: int, d_head: int
) -> PagedCache:
    """Check the arguments. Nothing is loaded yet."""
    layout = check_layout(given, kv_heads, block_size, d_head)
    check_tables(given, batch, tokens, block_size)
    keys = layout.plane(given.k_cache, 2 if layout.is_packed else 1)
    width = given.block_tables.shape[1]
    return PagedCache(
        given, layout, keys, layout.plane(given.v_cache, 1), width, width * block_size
    )


def open_cache_for(given: CacheArguments, k: Tensor, v: Tensor) -> PagedCache:
    """As `open_cache`, for a kernel that is given new K and V in place of sizes."""
    check_keys_and_values(k, v)
    expect_rank("v_cache", given.v_cache, 4, "[blocks, num_kv_heads, block_size, d_head]")
    batch, tokens, kv_heads, d_head = k.shape
    return open_cache(given, batch, tokens, kv_heads, given.v_cache.shape[2], d_head)


def load_priors(cache: PagedCache) -> None:
    given = cache.given
    if cache.priors == None:
        cache.priors = load_broadcast(given.prior_tokens, 0, given.prior_tokens.shape[0])
        if given.seq_lens != None:
            cache.lengths = load_broadcast(given.seq_lens, 0, given.seq_lens.shape[0])


def load_scales(cache: PagedCache) -> None:
    given = cache.given
    if cache.scales == None and given.k_scale != None and given.v_scale != None:
        k_scale = load_broadcast(given.k_scale, 0, 1)
        v_scale = load_broadcast(given.v_scale, 0, 1)
        cache.scales = CacheScales(k_scale, v_scale, reciprocal(k_scale), reciprocal(v_scale))


def prior_of(cache: PagedCache, sequence: int) -> Tensor:
    """SBUF [128, 1]: how many tokens of one sequence are cached."""
    priors = known(cache.priors)
    column = sequence if priors.shape[1] > 1 else 0
    return priors[:, column : column + 1]


def priors_of(cache: PagedCache, sequences: Tensor) -> Tensor:
    """The prior of each sequence that a [P, n] tile names."""
    priors = known(cache.priors)
    if priors.shape[1] == 1:
        return priors[: sequences.shape[0], :].broadcast(1, sequences.shape[1])
    return take_along(priors, sequences)


def length_of(cache: PagedCache, sequence: int, tokens: int) -> Scalar:
    """How many of a sequence's `tokens` new ones are real."""
    if cache.lengths == None:
        return float(tokens)
    return scalar_op(cache.lengths[:, sequence : sequence + 1], nl.minimum, float(tokens))


def lengths_of(cache: PagedCache, sequences: Tensor, tokens: int) -> Scalar:
    """Likewise, for each sequence that a [P, 1] tile names."""
    if cache.lengths == None:
        return float(tokens)
    return scalar_op(take_along(cache.lengths, sequences), nl.minimum, float(tokens))


def rows_at(
    cache: PagedCache, plane: Tensor, indices: Tensor, first_head: int, heads: int
) -> Tensor:
    """View a plane as [P, KV heads, one row], from [P, 1] indices."""
    row = plane.shape[1]
    head = cache.layout.head_stride()
    offset = first_head * head
    if is_gen2() and offset > 0:  # nor may an offset leave the row there (rule R5)
        indices = scalar_op(indices, nl.add, float(offset // row), dtype=indices.dtype)
        offset = 0
    pattern = [[row, indices.shape[0]], [head, heads], [1, row]]
    return plane.ap(pattern, offset=offset, vector_offset=indices, indirect_dim=0)


def gather_rows(
    cache: PagedCache, dst: Tensor, plane: Tensor, indices: Tensor, first_head: int, skips: bool
) -> None:
    """Fill [P, KV heads, one row]. With `skips`, an index past the plane changes nothing."""
    mode = nisa.oob_mode.skip if skips else nisa.oob_mode.error
    step = 1 if is_gen2() else dst.shape[1]  # on trn1 an index reaches a single row (rule R5)
    for head in range(0, dst.shape[1], step):
        source = rows_at(cache, plane, indices, first_head + head, step)
        nisa.dma_copy(dst=dst[:, head : head + step, :], src=source, oob_mode=mode)
