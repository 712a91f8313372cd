"""Byte-exact history of an HBM tensor: finds races between cores, and reads of unwritten bytes."""

from dataclasses import dataclass

import numpy as np

from nkilib.sim.errors import Source, violation
from nkilib.sim.layout import Pattern


@dataclass(slots=True)
class Touch:
    """The elements of one HBM operand."""

    core: int
    is_write: bool
    offset: int
    pattern: Pattern
    itemsize: int
    rows: np.ndarray | None  # a gather or scatter repeats the pattern at each of these offsets
    source: Source
    indexed: bool  # the address is a run-time value
    checksum: int | None = None  # of the bytes written, when a lenient check may need it

    @property
    def stored(self) -> object:
        rows = None if self.rows is None else self.rows.tobytes()
        return self.offset, self.pattern, self.itemsize, rows, self.checksum


class _ByteMap:
    """One flag per `unit` bytes. Pages that nothing marks are never allocated."""

    def __init__(self, size: int, unit: int) -> None:
        self._unit = unit
        self._flags = np.zeros(size // unit, np.uint8)

    def _select(self, touch: Touch) -> tuple[np.ndarray, np.ndarray | slice]:
        width = touch.itemsize // self._unit
        shape = [count for _, count in touch.pattern]
        strides = [stride * width for stride, _ in touch.pattern]
        rows: np.ndarray | slice = slice(None)
        first, count = 0, 1
        if touch.rows is not None:
            first = int(touch.rows.min())
            count, rows = int(touch.rows.max()) - first + 1, touch.rows - first
        start = (touch.offset + first) * width
        # Elements wider than the unit are read as one integer of several flags.
        view = np.ndarray((count, *shape), f"u{width}", self._flags, start, (width, *strides))
        return view, rows

    def mark(self, touch: Touch) -> None:
        view, rows = self._select(touch)
        view[rows] = (1 << 8 * view.itemsize) - 1

    def any(self, touch: Touch) -> bool:
        view, rows = self._select(touch)
        return bool(view[rows].any())

    def all(self, touch: Touch) -> bool:
        view, rows = self._select(touch)
        return bool(view[rows].min() == (1 << 8 * view.itemsize) - 1)


class History:
    def __init__(self, size: int) -> None:
        self._size = size
        self.unordered: list[Touch] = []  # both cores' accesses since the last barrier
        self.unmarked: list[Touch] = []  # writes that `_written` does not show yet
        self._written: _ByteMap | None = None

    def is_written(self, read: Touch) -> bool:
        if self._written is None:
            self._written = _ByteMap(self._size, 1)
        while self.unmarked:
            self._written.mark(self.unmarked.pop())
        return self._written.all(read)

    def order(self, label: str, lenient: bool) -> None:
        """Close the stretch since the last barrier, refusing any conflict within it.

        AWS's decode kernels race in two harmless ways, which `lenient` permits: both cores store
        the same bytes, and one reads (then masks) a cache slot that the other fills by index.
        """
        touches, self.unordered = self.unordered, []
        if lenient:
            stores = [{t.stored for t in touches if t.core == n and t.is_write} for n in (0, 1)]
            repeated = stores[0] & stores[1]
            touches = [t for t in touches if not (t.is_write and t.stored in repeated)]
        writes, reads = (
            [[t for t in touches if t.core == core and t.is_write is kind] for core in (0, 1)]
            for kind in (True, False)
        )
        self._refuse_overlap(label, writes[0], writes[1])
        for core in (0, 1):
            watched = [t for t in writes[core] if not (lenient and t.indexed)]
            self._refuse_overlap(label, watched, reads[1 - core])

    def _refuse_overlap(self, label: str, writes: list[Touch], others: list[Touch]) -> None:
        if writes and others and (other := self._first_overlap(writes, others)):
            write = self._first_overlap([other], writes)
            assert write is not None
            raise violation(
                "O5",
                f"core {other.core} {'writes' if other.is_write else 'reads'} bytes of {label} "
                f"that core {write.core} writes at {write.source[0]}:{write.source[1]}, "
                "with no core_barrier on that tensor between them; add one, or split the work "
                "by nl.program_id()",
                other.source,
                write.source,
            )

    def _first_overlap(self, marked: list[Touch], probes: list[Touch]) -> Touch | None:
        flags = _ByteMap(self._size, min(touch.itemsize for touch in marked + probes))
        for touch in marked:
            flags.mark(touch)
        return next((touch for touch in probes if flags.any(touch)), None)
