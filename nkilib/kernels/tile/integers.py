"""Integer arithmetic at compile time."""

from nkilib.kernels.tile.types import Span


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def share(count: int, part: int, parts: int) -> Span:
    """One of `parts` runs that split `count` items, longest first."""
    return ceil_div(count * part, parts), ceil_div(count * (part + 1), parts)
