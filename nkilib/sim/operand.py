"""A view as one instruction uses it: bounds checked, run-time indices resolved, bytes reachable."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from nkilib.sim import dtypes
from nkilib.sim.context import current_core
from nkilib.sim.coverage import Region
from nkilib.sim.errors import violation
from nkilib.sim.layout import byte_mask, in_memory
from nkilib.sim.tensor import NkiTensor
from nkilib.sim.trace import Access

# Formats that NumPy's own cast from float32 rounds as the chip does.
_CAST_BY_NUMPY = {name: dtypes.NUMPY_TYPES[name] for name in dtypes.FLOATS - {"tfloat32"}}


class Operand:
    """A view whose address is known. `free` counts elements per partition, or all in HBM."""

    __slots__ = (
        "_bits",
        "_byte_strides",
        "_floats",
        "_format",
        "_region",
        "access",
        "dtype",
        "fit_to_compute",
        "free",
        "index",
        "layout",
        "offset",
        "partitions",
        "shape",
        "space",
        "start",
        "storage",
        "strides",
    )
    rows: np.ndarray | None = None  # see `Rows`

    def __init__(self, view: NkiTensor, offset: int) -> None:
        self.storage = storage = view._storage
        buffer = storage.buffer
        self.space = buffer.space
        self.shape = shape = view.shape
        self.strides = strides = view.strides
        self.dtype = self._format = dtype = view.dtype
        if dtype == "float8_e4m3fn" or dtype == "float8_e4m3":
            self._format = current_core().e4m3_format(dtype)
        itemsize = dtypes.ITEMSIZE[dtype]
        if view._on_chip:
            pitch, partitions = storage.pitch, shape[0]
            start, offset = divmod(offset, strides[0])
        else:
            pitch, partitions, start = None, 1, 0
        layout, self._byte_strides = in_memory(shape, strides, itemsize, pitch)
        self.layout = layout
        self.partitions, self.start = partitions, start
        self.offset = offset  # elements, within a partition
        self.free = layout.size
        self.index: Any = None  # the operand or register that gave a run-time address
        self.fit_to_compute = False
        self._bits: np.ndarray | None = None
        self._floats: np.ndarray | None = None
        self._region: Region | None = None
        low, high = (offset + layout.low) * itemsize, (offset + layout.high + 1) * itemsize
        self.access = Access(buffer, start, partitions, low, high, layout.pattern, dtype, itemsize)
        if (
            low < 0
            or high > buffer.partition_bytes
            or not 0 <= start <= buffer.partitions - partitions
        ):
            raise violation(
                "M9",
                f"pattern {view.get_pattern()} at offset {view.offset} reaches outside "
                f"{view._storage.label} of {buffer.partitions} x "
                f"{buffer.partition_bytes // itemsize} elements",
            )

    def __repr__(self) -> str:
        return f"{self.dtype} {list(self.shape)} in {self.space.upper()}"

    @property
    def region(self) -> Region:
        """The on-chip bytes touched."""
        if self._region is None:
            access = self.access
            self._region = (
                ((1 << self.partitions) - 1) << self.start,
                byte_mask(self.layout.merged, access.itemsize) << access.start,
            )
        return self._region

    def only_partitions(self, used: np.ndarray) -> Operand:
        """This on-chip operand, for an instruction that touches only the flagged partitions."""
        if used.all():
            return self
        flags = int.from_bytes(np.packbits(used, bitorder="little").tobytes(), "little")
        part = copy.copy(self)
        part._region = (flags << self.start, self.region[1])
        return part

    @property
    def is_whole(self) -> bool:
        buffer = self.access.buffer
        return (
            self.layout.dense
            and self.index is None
            and (self._region is None or self._region[0].bit_count() == self.partitions)
            and self.partitions == buffer.partitions
            and self.free * self.access.itemsize == buffer.partition_bytes
        )

    def _elements(self, dtype: np.dtype) -> np.ndarray:
        storage = self.storage
        first = storage.base + self.start * storage.pitch + self.offset * self.access.itemsize
        return np.ndarray(self.shape, dtype, storage.bytes, first, self._byte_strides)

    def bits(self) -> np.ndarray:
        """The elements as unsigned integers, sharing memory with the storage."""
        if self._bits is None:
            self._bits = self._elements(dtypes.BITS[self.access.itemsize])
        return self._bits

    def floats(self) -> np.ndarray:
        """As `bits`, in the tile's own float format. Not for an operand with a run-time index."""
        if self._floats is None:
            self._floats = self._elements(_CAST_BY_NUMPY[self._format])
        return self._floats

    def store_bits(self, bits: np.ndarray) -> None:
        self.bits()[...] = bits.reshape(self.shape)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        return dtypes.decode(bits, self._format)

    def encode(self, values: Any) -> np.ndarray:
        return dtypes.encode(np.asarray(values, np.float32), self._format)

    def load(self) -> np.ndarray:
        """Float32 [partitions, free]. It may share memory with the storage: do not modify it."""
        if self._format == "float32" and self.index is None:
            values = self.floats()
        else:
            values = dtypes.decode(self.bits(), self._format)
        if len(self.shape) == 2 and self.space != "hbm":
            return values
        return values.reshape(self.partitions, self.free)

    def store(self, values: np.ndarray) -> None:
        if self._format in _CAST_BY_NUMPY and values.dtype is dtypes.FLOAT32 and self.index is None:
            shape = self.shape
            self.floats()[...] = values if values.shape == shape else values.reshape(shape)
        else:
            self.store_bits(self.encode(values))

    def load_bits(self) -> np.ndarray:
        return self.bits().reshape(self.partitions, self.free)

    def load_integers(self) -> np.ndarray:
        return self.load_bits().view(dtypes.NUMPY_TYPES[self.dtype]).astype(np.int64)

    def store_integers(self, values: np.ndarray) -> None:
        """Integer tiles keep the low bits; float tiles round."""
        if self.dtype in dtypes.INTEGERS:
            self.store_bits(values.astype(dtypes.BITS[self.access.itemsize]))
        else:
            self.store(values)

    def same_format(self, other: Operand) -> bool:
        """Whether the chip reads both alike, as it does e4m3 and e4m3fn before gen4."""
        return self._format == other._format

    def converted(self, source: Operand, bits: np.ndarray) -> np.ndarray:
        """`source`'s bit patterns as this dtype: exact if it is the same, else through float32."""
        return bits if source._format == self._format else self.encode(source.decode(bits))


def static_operand(view: NkiTensor) -> Operand:
    operand = view._operand
    if operand is None:
        operand = view._operand = Operand(view, view.offset)
    return operand
