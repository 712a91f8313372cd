"""The shape of one call, and the integer arithmetic of the attention window."""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.hardware import TILE, ceil_div


@dataclass(frozen=True)
class Geometry(nl.NKIObject):
    """Everything that specialises a kernel. Priors and block tables are run-time values."""

    batch: int
    tokens: int  # new tokens per sequence
    hidden: int  # 0 for a kernel without projections
    q_heads: int
    kv_heads: int
    d_head: int
    window: int  # query i sees key j when 0 <= i - j < window; never 0 here
    capacity: int  # positions that one row of the block table covers
    scale: float


@dataclass(frozen=True)
class Heads(nl.NKIObject):
    """Consecutive query heads, and the KV heads that they use."""

    first_q: int
    q_count: int
    first_kv: int
    kv_count: int


def all_heads(shape: Geometry) -> Heads:
    return Heads(0, shape.q_heads, 0, shape.kv_heads)


def group_size(shape: Geometry) -> int:
    """Query heads per KV head."""
    return shape.q_heads // shape.kv_heads


def is_narrow(shape: Geometry) -> bool:
    """Whether a tile of queries sees no further back than the tile before it."""
    return shape.window <= TILE + 1


def prior_reach(shape: Geometry) -> int:
    """The most cached tokens that a query can see, whatever the prior turns out to be."""
    if is_narrow(shape):
        return shape.window - 1
    return min(shape.window - 1, shape.capacity - shape.tokens)


def first_key_tile(shape: Geometry, query_tile: int) -> int:
    """The oldest tile that a query tile sees. Tile 0 starts at the first new token."""
    return max(query_tile - ceil_div(shape.window - 1, TILE), -ceil_div(prior_reach(shape), TILE))
