"""The attention window: query i sees key j when 0 <= i - j < window.

Prefill numbers its tiles of 128 tokens from the first new one. The prior's tiles are negative and
end flush against tile 0, so every edge of the window is known at compile time. Full attention has
no edge there, so its prior starts at the oldest tile, in any order; only an odd last tile is flush.
"""

from nkilib.kernels.spec.geometry import Geometry
from nkilib.kernels.tile.hardware import TILE
from nkilib.kernels.tile.integers import ceil_div, round_up
from nkilib.kernels.tile.types import Span

SHUFFLED_TILES = 8  # the tokens of a whole prior stay within their group of so many tiles


def look_back(shape: Geometry) -> int:
    """How many tokens before itself a query sees."""
    return shape.window - 1


def is_narrow(shape: Geometry) -> bool:
    """Whether a tile of queries sees no further back than the tile before it."""
    return look_back(shape) <= TILE


def slides(shape: Geometry) -> bool:
    """Whether the table holds positions that a later query no longer sees."""
    return shape.window < shape.capacity


def sees_whole_prior(shape: Geometry) -> bool:
    """Whether a wide window hides nothing that is cached."""
    return not is_narrow(shape) and not slides(shape)


def prior_reach(shape: Geometry) -> int:
    """The most cached tokens that a query can see, whatever the prior turns out to be."""
    if is_narrow(shape):
        return look_back(shape)
    return min(look_back(shape), shape.capacity - shape.least_tokens)


def first_key_tile(shape: Geometry, query_tile: int) -> int:
    """The oldest tile that a query tile sees."""
    oldest = -ceil_div(prior_reach(shape), TILE)
    if sees_whole_prior(shape):
        return oldest
    return max(query_tile - ceil_div(look_back(shape), TILE), oldest)


def key_tiles(shape: Geometry, query_tile: int) -> list[Span]:
    """The tiles that a query tile sees. If a late tile is no padding, the prior must be short."""
    oldest = first_key_tile(shape, query_tile)
    stop = oldest + round_up(ceil_div(shape.capacity, TILE) - query_tile, SHUFFLED_TILES)
    if sees_whole_prior(shape) and stop < 0:
        return [(oldest, stop), (0, query_tile + 1)]
    return [(oldest, query_tile + 1)]


def visible_columns(shape: Geometry, query_tile: int, key_tile: int, width: int) -> tuple[int, int]:
    """Among `width` keys from `key_tile` on, row r sees the columns first + r to last + r.

    A bound that excludes nothing is reported as -128 or as `width`.
    """
    own = (query_tile - key_tile) * TILE
    first = -TILE if sees_whole_prior(shape) else own - look_back(shape)
    return (first if first > 1 - TILE else -TILE), min(own, width)
