"""The bytes behind tensors, and what has happened to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nkilib.sim.coverage import Coverage
from nkilib.sim.dtypes import BITS, INTEGERS
from nkilib.sim.psum import Groups
from nkilib.sim.trace import Buffer

if TYPE_CHECKING:
    from nkilib.sim.hbm import History

NAN_BYTE = 0xFF  # all ones is NaN in every float format
POISON_BYTE = 0xA5  # as an index, far outside any tensor


class Storage:
    """One allocation. Its bytes appear at first use and go when its last view does."""

    __slots__ = (
        "_bytes",
        "argument",
        "base",
        "buffer",
        "complete",
        "dtype",
        "from_fraction",
        "groups",
        "history",
        "may_move",
        "pitch",
        "scope",
        "skipped",
        "touched",
        "written",
    )

    def __init__(self, buffer: Buffer, dtype: str, scope: object = None) -> None:
        self.buffer = buffer
        self.scope = scope  # the dynamic loop iteration that made it, if any
        self.dtype = dtype  # as allocated
        self._bytes: np.ndarray | None = None
        self.base = 0
        self.pitch = buffer.partition_bytes
        self.argument: np.ndarray | None = None  # the caller's array
        self.touched = False  # something has been written
        self.complete = False  # everything has, so reads need no check
        self.skipped = False  # timing-only mode left its values uncomputed
        self.written: Coverage | None = None  # on chip
        self.history: History | None = None  # in HBM
        self.groups = Groups() if buffer.space == "psum" else None
        self.from_fraction = False  # its values derive from a product with a fraction
        # The compiler may start a tile this short at any quadrant that it fits.
        self.may_move = buffer.space == "sbuf" and buffer.partitions <= 64 and not buffer.address

    def place(self, memory: np.ndarray, partition: int, byte: int) -> None:
        """Live inside `memory`, a core's whole SBUF or PSUM, so that overlapping tiles alias."""
        self._bytes = memory.reshape(-1)
        self.pitch = memory.shape[1]
        self.base = partition * self.pitch + byte
        self.complete = True  # an alias may have written it

    @property
    def bytes(self) -> np.ndarray:
        if self._bytes is None:
            if self.argument is not None:
                self._bytes = _bit_patterns(self.argument).ravel().view(np.uint8)
            else:
                self._bytes = np.empty(self.buffer.partitions * self.pitch, BITS[1])
                self._bytes.fill(POISON_BYTE if self.dtype in INTEGERS else NAN_BYTE)
        return self._bytes

    def write_back(self) -> None:
        """A non-contiguous argument was worked on as a copy; update the caller's array."""
        if self.touched and self.argument is not None and not self.argument.flags.c_contiguous:
            target = _bit_patterns(self.argument)
            target[...] = self.bytes.view(target.dtype).reshape(target.shape)

    @property
    def label(self) -> str:
        return (
            f"'{self.buffer.name}'"
            if self.buffer.name
            else f"an unnamed {self.buffer.space.upper()} tensor"
        )


def _bit_patterns(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")
