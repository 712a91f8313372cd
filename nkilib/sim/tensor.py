"""`NkiTensor`: a strided view of a storage, with NKI's view operations.

As in NKI, strides and offsets count elements of the storage flattened row by row, so on chip
the stride of dimension 0 is the number of elements in one partition.
"""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from math import prod
from operator import index as as_int
from typing import Any, NoReturn

from nkilib.sim import dtypes
from nkilib.sim.constants import PSUM, SBUF, MemoryRegion, NKIObject
from nkilib.sim.context import current_core
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.layout import Dims, analyse, reshaped_strides, row_major
from nkilib.sim.registers import VirtualRegister
from nkilib.sim.slicing import DynamicSlice, Indirection, outcomes, remember, signature_of
from nkilib.sim.storage import Storage

_EVERYTHING = slice(None)


def as_shape(shape: Any) -> Dims:
    try:
        dims = tuple(map(as_int, shape))
    except TypeError:
        raise violation("M4", f"a shape is a tuple of integers, not {shape!r}") from None
    if not dims or min(dims) < 1:
        raise violation("M4", f"shape {dims} is empty; every dimension must be at least 1")
    return dims


class NkiTensor(NKIObject):
    __slots__ = (
        "_indirection",
        "_on_chip",
        "_operand",
        "_slices",
        "_storage",
        "buffer",
        "dtype",
        "offset",
        "shape",
        "strides",
    )

    def __init__(
        self, shape: Dims, dtype: str, storage: Storage, buffer: MemoryRegion = SBUF, name: str = ""
    ) -> None:
        self.shape = shape
        self.strides = row_major(shape)
        self.offset = 0
        self.dtype = dtype
        self.buffer = buffer
        self._storage = storage
        self._on_chip = buffer is SBUF or buffer is PSUM
        self._indirection: Indirection | None = None
        self._operand: Any = None  # what instructions derive from a static view, kept for reuse
        self._slices: dict[Any, NkiTensor] | None = None

    def _derive(self, shape: Dims, strides: Dims, offset: int) -> NkiTensor:
        if len(shape) <= self._on_chip:  # views keep two dimensions on chip, and one in HBM
            shape, strides = (*shape, 1), (*strides, 1)
        view = object.__new__(NkiTensor)
        view.shape = shape
        view.strides = strides
        view.offset = offset
        view.dtype = self.dtype
        view.buffer = self.buffer
        view._storage = self._storage
        view._on_chip = self._on_chip
        view._indirection = self._indirection
        view._operand = view._slices = None
        return view

    def __repr__(self) -> str:
        return f"NkiTensor({self.shape}, {self.dtype}, {self.buffer.name})"

    @property
    def name(self) -> str:
        return self._storage.buffer.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_contiguous(self) -> bool:
        return analyse(self.shape[self._on_chip :], self.strides[self._on_chip :]).dense

    def get_pattern(self) -> list[list[int]]:
        return [list(pair) for pair in zip(self.strides, self.shape, strict=True)]

    def is_indirect(self) -> bool:
        return self._indirection is not None

    def _is_whole(self) -> bool:
        """Whether this is its storage's tensor, or a reshape or dtype view of that."""
        buffer = self._storage.buffer
        return (
            self._indirection is None
            and self.size * dtypes.ITEMSIZE[self.dtype]
            == buffer.partitions * buffer.partition_bytes
            and analyse(self.shape, self.strides).dense
        )

    @property
    def _first_is_fixed(self) -> bool:
        """Dimension 0 is the partitions, or the rows that a vector of indices picks."""
        return self._on_chip or (
            self._indirection is not None and self._indirection.kind == "vector"
        )

    def _dim(self, dim: int, *, movable: bool = False, extra: int = 0) -> int:
        rank = len(self.shape) + extra
        if not -rank <= dim < rank:
            raise violation("M4", f"{self} has no dimension {dim}")
        if movable and dim % rank == 0 and self._first_is_fixed:
            raise violation("M4", f"dimension 0 of {self} is its partitions and cannot change")
        return dim % rank

    def _replace(self, start: int, stop: int, shape: Dims, strides: Dims) -> NkiTensor:
        return self._derive(
            self.shape[:start] + shape + self.shape[stop:],
            self.strides[:start] + strides + self.strides[stop:],
            self.offset,
        )

    def __getitem__(self, key: Any) -> NkiTensor:
        keys = key if type(key) is tuple else (key,)
        signature = signature_of(keys)
        if signature is None or self._indirection is not None:
            return self._index(keys)
        # Kernels take the same slice again and again, and a view remembers its checks.
        if self._slices is None:
            self._slices = {}
        elif (view := self._slices.get(signature)) is not None:
            return view
        # They also slice every tile of one shape alike.
        slicing = (self.shape, self.strides, self._on_chip, signature)
        if known := outcomes.get(slicing):
            view = self._derive(known[0], known[1], self.offset + known[2])
        else:
            view = self._index(keys)
            remember(slicing, view.shape, view.strides, view.offset - self.offset)
        self._slices[signature] = view
        return view

    def _index(self, keys: tuple[Any, ...]) -> NkiTensor:
        shape, strides, offset = self.shape, self.strides, self.offset
        new_shape: list[int] = []
        new_strides: list[int] = []
        indirection = self._indirection
        dim = 0
        for item in keys:
            if item is Ellipsis:
                stop = max(dim, dim + len(shape) - len(keys) + 1)
                new_shape += shape[dim:stop]
                new_strides += strides[dim:stop]
                dim = stop
                continue
            if dim >= len(shape):
                raise violation("M4", f"{len(keys)} indices are too many for {self}")
            stride = strides[dim]
            if type(item) is slice:
                start, count, step = self._bounds(dim, item)
                offset += start * stride
                new_shape.append(count)
                new_strides.append(stride * step)
            elif type(item) in (NkiTensor, VirtualRegister, DynamicSlice):
                self._dim(dim, movable=True)
                index = item.start if isinstance(item, DynamicSlice) else item
                indirection = self._indirect("scalar", index, dim, indirection)
                if isinstance(item, DynamicSlice):
                    new_shape.append(item.size)
                    new_strides.append(stride)
            else:
                offset += self._position(dim, item) * stride
                if dim == 0 and self._on_chip:
                    new_shape.append(1)
                    new_strides.append(stride)
            dim += 1
        view = self._derive((*new_shape, *shape[dim:]), (*new_strides, *strides[dim:]), offset)
        if indirection is not None:
            view._indirection = indirection
            first = keys[0] if keys and indirection.kind == "vector" else Ellipsis
            if (
                first is not Ellipsis and (type(first) is not slice or view.shape[0] != shape[0])
            ) or (indirection.kind == "columns" and view.shape != shape):
                raise violation("D4", "the dimension that run-time indices pick cannot be sliced")
        return view

    def _position(self, dim: int, item: Any) -> int:
        try:
            position = as_int(item)
        except TypeError:
            raise violation("M4", f"{item!r} is not an integer, a slice or nl.ds") from None
        if not -self.shape[dim] <= position < self.shape[dim]:
            raise violation("M9", f"index {position} is outside dimension {dim} of {self}")
        return position % self.shape[dim]

    def _bounds(self, dim: int, item: builtins.slice) -> tuple[int, int, int]:
        size = self.shape[dim]
        try:
            start = 0 if item.start is None else as_int(item.start)
            stop = size if item.stop is None else as_int(item.stop)
            step = 1 if item.step is None else as_int(item.step)
        except TypeError:
            raise violation("M4", f"the bounds of {item!r} must be integers") from None
        start, stop = start + size * (start < 0), stop + size * (stop < 0)
        if step < 1:
            raise violation("M4", f"a slice's step must be at least 1, not {step}")
        count = len(range(start, stop, step))
        if start < 0 or count < 1 or start + (count - 1) * step >= size:
            raise violation(
                "M9", f"slice {start}:{stop} is empty or outside dimension {dim} of {self}"
            )
        if dim == 0 and step > 1 and self._on_chip:
            raise violation("M4", "partitions cannot be strided")
        return start, count, step

    def _indirect(
        self, kind: str, index: Any, dim: int, earlier: Indirection | None
    ) -> Indirection:
        if earlier is not None:
            raise violation("D4", "a view takes only one run-time index")
        return Indirection(kind, index, self.strides[dim], self.shape[dim])

    def __iter__(self) -> NoReturn:
        raise violation("S1", f"{self} cannot be iterated or unpacked; index it in a range() loop")

    def __bool__(self) -> bool:
        current_core().report("I21", f"Python cannot branch on {self}; test `!= None`, or select")
        return True

    def __setitem__(self, key: Any, value: Any) -> None:
        current_core().launch.assign(self[key], value)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> NkiTensor:
        return self[(_EVERYTHING,) * self._dim(dim) + (builtins.slice(start, end, step),)]

    def select(self, dim: int, index: Any) -> NkiTensor:
        return self[(_EVERYTHING,) * self._dim(dim) + (index,)]

    def vector_select(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        if self.dtype != self._storage.dtype:
            current_core().report("T17", "this is not supported after a change of dtype; use .ap()")
        return self._pick_rows(dim, vector_offset)

    def _pick_rows(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        if dim != 0 or self._on_chip:
            raise violation("D4", "a vector of indices picks from dimension 0 of an HBM tensor")
        view = self._replace(0, 1, vector_offset.shape[:1], self.strides[:1])
        view._indirection = self._indirect("vector", vector_offset, 0, self._indirection)
        return view

    def indirect(self, index: NkiTensor, num_elem: int | None = None) -> NkiTensor:
        current_core().require_generation(4, ".indirect()")
        if not self._on_chip or not self.is_contiguous():
            raise violation("G4", f".indirect() needs a contiguous on-chip tile, not {self}")
        count = index.size if num_elem is None else num_elem
        view = self._derive((self.shape[0], count), (self.strides[0], 0), self.offset)
        flat = self.reshape((self.shape[0], self.size // self.shape[0]))
        view._indirection = flat._indirect("columns", index, 1, self._indirection)
        return view

    def permute(self, dims: Sequence[int]) -> NkiTensor:
        if sorted(dims) != list(range(len(self.shape))):
            raise violation("M4", f"{tuple(dims)} is not a permutation of the dimensions of {self}")
        if dims[0] != 0:
            self._dim(0, movable=True)
        shape = tuple([self.shape[dim] for dim in dims])
        return self._derive(shape, tuple([self.strides[dim] for dim in dims]), self.offset)

    def _unit_dim(self, dim: int) -> int:
        dim = self._dim(dim, movable=True)
        if self.shape[dim] != 1:
            raise violation("M4", f"dimension {dim} of {self} must have size 1")
        return dim

    def broadcast(self, dim: int, size: int) -> NkiTensor:
        dim = self._unit_dim(dim)
        return self._replace(dim, dim + 1, as_shape((size,)), (0,))

    def squeeze_dim(self, dim: int) -> NkiTensor:
        dim = self._unit_dim(dim)
        return self._replace(dim, dim + 1, (), ())

    def expand_dim(self, dim: int) -> NkiTensor:
        dim = self._dim(dim, movable=True, extra=1)
        stride = self.strides[dim] * self.shape[dim] if dim < len(self.shape) else 1
        return self._replace(dim, dim, (1,), (stride,))

    def _regroup(self, start: int, stop: int, shape: Sequence[int]) -> NkiTensor:
        """Give dimensions start to stop - 1 a new shape."""
        old = self.shape[start:stop]
        if -1 in shape:
            shape = [prod(old) // -prod(shape) if count == -1 else count for count in shape]
        new = as_shape(shape)
        if prod(new) != prod(old):
            raise violation("M4", f"{old} and {new} differ in their number of elements")
        if start == 0 and self._first_is_fixed:
            if new[0] != old[0]:
                self._dim(0, movable=True)
            start, old, new = 1, old[1:], new[1:]
        strides = reshaped_strides(old, self.strides[start:stop], new)
        if strides is None:
            raise violation("M4", f"{self} with strides {self.strides} is not contiguous enough")
        return self._replace(start, stop, new, strides)

    def reshape(self, shape: Sequence[int]) -> NkiTensor:
        return self._regroup(0, len(self.shape), shape)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> NkiTensor:
        dim = self._dim(dim, movable=len(shape) > 1)
        return self._regroup(dim, dim + 1, shape)

    def flatten_dims(self, start_dim: int, end_dim: int) -> NkiTensor:
        start, stop = self._dim(start_dim, movable=True), self._dim(end_dim) + 1
        return self._regroup(start, stop, (-1,))

    def rearrange(
        self, src_pattern: tuple, dst_pattern: tuple, fixed_sizes: dict[str, int] | None = None
    ) -> NkiTensor:
        sources, targets = (
            [(group,) if isinstance(group, str) else tuple(group) for group in pattern]
            for pattern in (src_pattern, dst_pattern)
        )
        before, after = ([n for group in groups for n in group] for groups in (sources, targets))
        if len(sources) != len(self.shape) or sorted(before) != sorted(set(after)):
            raise violation("M4", f"{src_pattern} -> {dst_pattern} does not describe {self}")
        view = self
        for dim in reversed(range(len(sources))):
            view = view.reshape_dim(dim, [(fixed_sizes or {}).get(n, -1) for n in sources[dim]])
        view = view.permute([before.index(name) for name in after])
        sizes = dict(zip(after, view.shape, strict=True))
        return view.reshape([prod(sizes[name] for name in group) for group in targets])

    def view(self, dtype: str) -> NkiTensor:
        if self._indirection is not None:
            raise violation("D4", "a view with a run-time index cannot change dtype; view it first")
        dtype = dtypes.resolve(dtype)
        old, new = dtypes.ITEMSIZE[self.dtype], dtypes.ITEMSIZE[dtype]
        shape, strides, offset = self.shape, self.strides, self.offset
        if old != new:
            scaled = [value * old for value in (shape[-1], offset, *strides[:-1])]
            if (strides[-1] != 1 and shape[-1] > 1) or any(value % new for value in scaled):
                raise violation(
                    "M4", f"viewing {self} as {dtype} needs contiguous, aligned, whole elements"
                )
            last, offset, *outer = (value // new for value in scaled)
            shape, strides = (*shape[:-1], last), (*outer, 1)
        view = self._derive(shape, strides, offset)
        view.dtype = dtype
        return view

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Any = None,
        vector_offset: NkiTensor | None = None,
        indirect_dim: int = 0,
        dtype: str | None = None,
    ) -> NkiTensor:
        if current_core().strict and not self._is_whole():
            raise strict_violation("M6", "call .ap() on a whole tensor or its reshape, not a slice")
        dtype = self.dtype if dtype is None else dtypes.resolve(dtype)
        old, new = dtypes.ITEMSIZE[self.dtype], dtypes.ITEMSIZE[dtype]
        try:
            strides = tuple([as_int(stride) for stride, _ in pattern])
        except (TypeError, ValueError):
            raise violation("M4", f"a pattern lists [stride, count] pairs: {pattern!r}") from None
        shape = as_shape([count for _, count in pattern])
        if self._on_chip:
            row, remainder = divmod(self._storage.buffer.partition_bytes, new)
            if strides[0] != row or remainder:
                raise violation(
                    "M4",
                    f"the first stride must be {row}, the elements in one partition of the "
                    f"tile, not {strides[0]}",
                )
        view = self._derive(shape, strides, self.offset * old // new + as_int(offset or 0))
        view.dtype = dtype
        if scalar_offset is None and vector_offset is None:
            return view
        if vector_offset is None:
            dim = self._dim(indirect_dim, movable=True)
            added = self._indirect("scalar", scalar_offset, dim, self._indirection)
        elif scalar_offset is not None:
            raise violation("D4", "scalar_offset and vector_offset exclude each other")
        else:
            picked = self._pick_rows(indirect_dim, vector_offset)._indirection
            assert picked is not None
            added = picked
        view._indirection = added._replace(stride=added.stride * old // new)
        return view
