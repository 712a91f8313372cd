"""Resolves the run-time indices of a view into the elements that it really touches."""

from __future__ import annotations

from typing import Any

import numpy as np

from nkilib.sim import dtypes
from nkilib.sim.constants import SBUF
from nkilib.sim.core import Core
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.layout import analyse, byte_mask
from nkilib.sim.operand import Operand, static_operand
from nkilib.sim.registers import VirtualRegister
from nkilib.sim.slicing import Indirection
from nkilib.sim.tensor import NkiTensor


class Rows(Operand):
    """An operand of which only some slices of dimension 0 move: those marked in `valid`.

    For a gather or scatter, `rows` holds the element offset of each valid slice.
    """

    __slots__ = ("rows", "valid")
    valid: np.ndarray

    def _windows(self) -> np.ndarray:
        """The pattern of one slice at every element offset where it fits."""
        itemsize, layout = self.access.itemsize, self.layout
        count = self.access.buffer.partition_bytes // itemsize - layout.high + layout.low
        return np.ndarray(
            (count, *self.shape[1:]),
            dtypes.BITS[itemsize],
            self.storage.bytes,
            -layout.low * itemsize,
            [itemsize, *(stride * itemsize for stride in self.strides[1:])],
        )

    def gather(self) -> np.ndarray:
        assert self.rows is not None
        return self._windows()[self.rows + self.layout.low]

    def scatter(self, bits: np.ndarray) -> None:
        assert self.rows is not None
        self._windows()[self.rows + self.layout.low] = bits.reshape(-1, *self.shape[1:])


class Columns(Operand):
    """A tile read or written at run-time offsets within each partition (`.indirect()`)."""

    __slots__ = ("_columns", "_whole")
    _columns: np.ndarray
    _whole: Operand

    def bits(self) -> np.ndarray:
        return np.take_along_axis(self._whole.bits(), self._columns, axis=1)

    def store_bits(self, bits: np.ndarray) -> None:
        np.put_along_axis(self._whole.bits(), self._columns, bits.reshape(self.shape), axis=1)


def _index_tile(index: Any, rule: str, allowed: frozenset[str] = dtypes.INT32) -> Operand:
    if not isinstance(index, NkiTensor) or index.buffer is not SBUF or index.is_indirect():
        raise violation(rule, f"run-time indices must be a plain SBUF tile, not {index!r}")
    if index.dtype not in allowed:
        raise violation(rule, f"indices must be {' or '.join(sorted(allowed))}, not {index.dtype}")
    return static_operand(index)


def _in_bounds(
    core: Core, view: NkiTensor, indices: np.ndarray, low: int, high: int, skip: bool
) -> np.ndarray:
    """Which indices keep elements `low` to `high`, counted from the view's offset, in range."""
    indirection, buffer = view._indirection, view._storage.buffer
    assert indirection is not None
    size = buffer.partition_bytes // dtypes.ITEMSIZE[view.dtype]
    starts = indices * indirection.stride + (view.offset % size if view._on_chip else view.offset)
    valid = (indices >= 0) & (starts + low >= 0) & (starts + high < size)
    if not skip and not valid.all():
        raise violation(
            "D6",
            f"run-time index {indices[~valid][0]} reaches outside {view._storage.label}, whose "
            f"indexed dimension has {indirection.limit} entries",
        )
    if core.strict:
        clear = np.where(valid, indices < indirection.limit, (indices > 0) & (starts + low >= size))
        if not clear.all():
            raise strict_violation(
                "D6",
                f"run-time index {indices[~clear][0]} is negative or only partly out of range "
                f"(the dimension has {indirection.limit} entries); to skip, use a large uint32",
            )
    return valid


def _mark_indirect(operand: Operand, index: Any) -> Operand:
    access = operand.access
    if operand.space != "hbm":
        operand.region  # noqa: B018 - computed now, while the access is still exact
    access.start, access.stop, access.indirect = 0, access.buffer.partition_bytes, True
    operand.index = index
    return operand


def _no_rows(view: NkiTensor, valid: np.ndarray) -> Rows:
    """A `Rows` shaped like the view, whose layout is that of one slice."""
    # Built on a single element, which is always in range, then given the view's own pattern.
    partition_stride = view.strides[: view._on_chip]
    collapsed = partition_stride + (0,) * (view.ndim - view._on_chip)
    operand = Rows(view._derive(view.shape, collapsed, 0), 0)
    operand.strides = view.strides
    operand.layout = analyse(view.shape[1:], view.strides[1:])
    operand.access.pattern = analyse(view.shape, view.strides).pattern[view._on_chip :]
    operand.valid, operand.rows = valid, np.empty(0, np.int64)
    operand._region = (0, 0)
    return operand


def _scalar(core: Core, view: NkiTensor, indirection: Indirection, skip: bool) -> Operand:
    index = indirection.index
    if isinstance(index, VirtualRegister):
        value, from_fraction = np.array([index._read()]), index._from_fraction
    else:
        index = _index_tile(index, "D3")
        if index.shape != (1, 1):
            raise violation("D3", f"scalar_offset must have shape (1, 1), not {index.shape}")
        value, from_fraction = core.values_of(index).reshape(1), index.storage.from_fraction
    if from_fraction:
        core.report(
            "R3",
            "a scalar_offset made by multiplying with a fraction has been corrupt on a device; "
            "divide by an integer shift",
        )
    layout = analyse(view.shape[view._on_chip :], view.strides[view._on_chip :])
    if _in_bounds(core, view, value, layout.low, layout.high, skip)[0]:
        return _mark_indirect(
            Operand(view, view.offset + int(value[0]) * indirection.stride), index
        )
    return _mark_indirect(_no_rows(view, np.zeros(view.shape[0], bool)), index)


def _vector(core: Core, view: NkiTensor, indirection: Indirection, skip: bool) -> Operand:
    index = _index_tile(indirection.index, "D4")
    count = view.shape[0]
    if index.partitions * index.free < count:
        raise violation("D4", f"{count} rows need as many indices, but the tile is {index}")
    indices = core.values_of(index).T.reshape(-1)[:count]
    layout = analyse(view.shape[1:], view.strides[1:])
    operand = _no_rows(view, _in_bounds(core, view, indices, layout.low, layout.high, skip))
    operand.rows = indices[operand.valid] * indirection.stride + view.offset
    return _mark_indirect(operand, index)


def snake_order(tile: np.ndarray, group: int = 16) -> np.ndarray:
    """One list for each group of partitions, in which item i is tile[i % group, i // group]."""
    groups = tile.reshape(-1, group, tile.shape[1])
    return groups.transpose(0, 2, 1).reshape(len(groups), -1)


def _columns(core: Core, view: NkiTensor, indirection: Indirection, group: int) -> Operand:
    index = _index_tile(indirection.index, "G4", dtypes.INT32 | {"uint16"})
    partitions, count = view.shape
    if index.partitions != partitions or partitions % group or count > group * index.free:
        raise violation(
            "G4",
            f"{count} offsets for each group of {group} of {partitions} partitions cannot come "
            f"from {index}",
        )
    columns = snake_order(core.values_of(index), group)[:, :count].repeat(group, axis=0)
    if columns.min() < 0 or columns.max() >= indirection.limit:
        raise violation("D6", f"an offset is outside the tile's {indirection.limit} elements")
    operand = Columns(view, view.offset)
    whole = view._derive((partitions, indirection.limit), (view.strides[0], 1), view.offset)
    operand._whole, operand._columns = Operand(whole, view.offset), columns
    element = byte_mask((), operand.access.itemsize) << operand.access.start
    touched = sum(element << int(c) * operand.access.itemsize for c in np.unique(columns))
    operand._region = (operand.region[0], touched)
    return _mark_indirect(operand, index)


def resolve(core: Core, view: NkiTensor, *, skip: bool = False, group: int = 16) -> Operand:
    """The operand for a view with a run-time index. `skip` drops rows that are out of range."""
    indirection = view._indirection
    assert indirection is not None
    if indirection.kind == "columns":
        return _columns(core, view, indirection, group)
    return (_scalar if indirection.kind == "scalar" else _vector)(core, view, indirection, skip)
