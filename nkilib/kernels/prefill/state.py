"""The records that prefill's stages share. Tiles of 128 tokens are numbered from the first new one.

The prior's tiles are negative, and end flush against the new tokens: every edge of the window is
then known at compile time, and only the start of the prior is not.
"""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.geometry import Geometry, Heads, group_size
from nkilib.kernels.hardware import TILE, sbuf
from nkilib.kernels.moves import feature_stack, repeat, scalar_copy, transpose_tasks
from nkilib.kernels.prefill.cache_read import PriorReader
from nkilib.kernels.prefill.plan import Span
from nkilib.kernels.prefill.token_tiles import TokenTile
from nkilib.kernels.tasks import run


@dataclass
class Sequence(nl.NKIObject):
    """One span of one sequence, in one pass."""

    shape: Geometry
    heads: Heads
    span: Span
    prior: PriorReader
    writer: Any  # None if the pass leaves the cache alone
    masks: dict[str, Any]  # those that do not depend on the prior, shared by all sequences
    history: Any = None  # keys and values so far, as `narrow` or `wide` keeps them
    negated_sinks: Any = None  # SBUF [128, heads of the pass]


@dataclass
class Work(nl.NKIObject):
    """One tile on its way. A tile before its span's first gives only keys and values."""

    sequence: Sequence
    tile: TokenTile
    has_queries: bool
    by_dma: bool  # how Q and K are transposed
    queries: Any = None  # SBUF [128 (d, of one or two heads), tiles, 128 (token)]
    keys: Any = None  # SBUF [128 (token), KV heads, d]
    values: Any = None
    array_keys: Any = None  # see `filling_array`
    attention: Any = None  # as `narrow` or `wide` plans it
    attended: Any = None  # SBUF [128 (token), heads, d]
    slots: Any = None
    write: Any = None


def heads_per_kv_head(sequence: Sequence) -> int:
    return min(group_size(sequence.shape), sequence.heads.q_count)


def query_head(work: Work, head: int) -> tuple[nl.NkiTensor, int]:
    """One head's queries as [d, 128], and the partition at which they start."""
    d_head = work.sequence.shape.d_head
    tile, half = divmod(head, TILE // d_head)
    return work.queries[half * d_head : (half + 1) * d_head, tile, :], half * d_head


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


def transposed_keys(array_keys: nl.NkiTensor, by_dma: bool) -> nl.NkiTensor:
    """[128 (d), KV heads, 128 (key)] from what `filling_array` returns."""
    result = feature_stack(array_keys.shape[1])
    run(transpose_tasks(result, array_keys, by_dma))
    return result
