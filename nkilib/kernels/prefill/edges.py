"""Where causality and the window cut through the scores of a tile of queries."""

from typing import Any

from nkilib.kernels.hardware import TILE
from nkilib.kernels.lanes import ramp
from nkilib.kernels.masks import column_numbers, make_mask
from nkilib.kernels.prefill.state import Work


def visible_columns(work: Work, first_tile: int, width: int) -> tuple[int, int]:
    """Among `width` keys from `first_tile` on, row r sees the columns first + r to last + r.

    A bound that excludes nothing is reported as -128 or as `width`.
    """
    own = (work.tile.index - first_tile) * TILE
    first = own - work.sequence.shape.window + 1
    return (first if first > 1 - TILE else -TILE), min(own, width)


def edge_mask(work: Work, first_tile: int, width: int) -> Any:
    """The Mask of those keys, or None if every query sees all of them."""
    first, last = visible_columns(work, first_tile, width)
    if first == -TILE and last == width:
        return None
    masks = work.sequence.masks
    name = f"{first} {last} {width}"
    if masks.get(name) == None:
        firsts = ramp(TILE, 1, first, 1, 0)
        masks[name] = make_mask(firsts, ramp(TILE, 1, last, 1, 0), 0, width, column_numbers(width))
    return masks[name]
