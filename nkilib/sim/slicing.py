"""The kinds of index that a view takes, and a memory of what constant indices do."""

from typing import Any, NamedTuple

from nkilib.sim.layout import Dims

_PLAIN_BOUNDS = frozenset({int, type(None)})
_MAX_REMEMBERED = 2**14


class Indirection(NamedTuple):
    """A run-time part of a view's address: `index * stride` elements."""

    kind: str  # "scalar"; "vector" replaces dimension 0; "columns" replaces the free dimensions
    index: Any  # a tile or a register
    stride: int
    limit: int  # the size of the indexed dimension


class DynamicSlice(NamedTuple):
    start: Any  # a tile or a register
    size: int


Signature = tuple[Any, ...]
Slicing = tuple[Dims, Dims, bool, Signature]  # a view's shape, strides and whether it is on chip
outcomes: dict[Slicing, tuple[Dims, Dims, int]] = {}  # new shape and strides, and added offset


def signature_of(keys: tuple[Any, ...]) -> Signature | None:
    """Indices in hashable form, if all are Python integers or slices of them."""
    signature: Signature = ()
    for item in keys:
        if type(item) is int:
            signature += (item,)
        elif (
            type(item) is slice
            and type(item.start) in _PLAIN_BOUNDS  # 2.0 equals 2, but must be refused
            and type(item.stop) in _PLAIN_BOUNDS
            and type(item.step) in _PLAIN_BOUNDS
        ):
            signature += ((item.start, item.stop, item.step),)
        else:
            return None
    return signature


def remember(slicing: Slicing, shape: Dims, strides: Dims, added_offset: int) -> None:
    if len(outcomes) >= _MAX_REMEMBERED:
        outcomes.clear()
    outcomes[slicing] = (shape, strides, added_offset)
