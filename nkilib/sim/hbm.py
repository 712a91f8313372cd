"""Byte-exact history of an HBM tensor: finds races between cores, and reads of unwritten bytes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nkilib.sim.dataflow import Program, awaited
from nkilib.sim.errors import SimulationError, Source, violation
from nkilib.sim.layout import Pattern
from nkilib.sim.reports import Reporter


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
    position: int  # of the instruction, in its core's program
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
        self._earlier_reads: tuple[list[Touch], list[Touch]] = ([], [])  # by core

    def is_written(self, read: Touch) -> bool:
        if self._written is None:
            self._written = _ByteMap(self._size, 1)
        while self.unmarked:
            self._written.mark(self.unmarked.pop())
        return self._written.all(read)

    def order(
        self, label: str, programs: Sequence[Program], report: Reporter, lenient: bool
    ) -> None:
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
        if race := self._first_overlap(writes[0], writes[1]):
            raise _race_error(label, *race)
        for core in (0, 1):
            watched = [t for t in writes[core] if not (lenient and t.indexed)]
            if race := self._first_overtaken(watched, reads[1 - core], programs):
                raise _race_error(label, *race)
            if race := self._first_overtaken(writes[core], self._earlier_reads[1 - core], programs):
                write, read = race
                report(
                    "R6",
                    f"core {core} overwrites bytes of {label} that core {1 - core} reads at "
                    f"{read.source[0]}:{read.source[1]}, and a core_barrier does not wait for "
                    "reads; make the write depend, through sendrecv, on the data that was read",
                    write.source,
                )
        for core in (0, 1):
            self._earlier_reads[core].extend(reads[core])

    def _first_overtaken(
        self, writes: list[Touch], reads: list[Touch], programs: Sequence[Program]
    ) -> tuple[Touch, Touch] | None:
        """A write, and a read of its bytes by the other core that the write does not wait for."""
        reads = self._overlapping(writes, reads)
        writes = self._overlapping(reads, writes)
        if not writes:
            return None
        reader, writer = programs[reads[0].core], programs[writes[0].core]
        masks = awaited(reader, [t.position for t in reads], writer, [t.position for t in writes])
        by_mask = defaultdict(list)
        for write, mask in zip(writes, masks, strict=True):
            by_mask[mask].append(write)
        for mask, alike in by_mask.items():
            pending = [read for bit, read in enumerate(reads) if not mask >> bit & 1]
            if race := self._first_overlap(alike, pending):
                return race
        return None

    def _first_overlap(
        self, writes: list[Touch], others: list[Touch]
    ) -> tuple[Touch, Touch] | None:
        hit = self._overlapping(writes, others)[:1]
        return (self._overlapping(hit, writes)[0], hit[0]) if hit else None

    def _overlapping(self, marked: list[Touch], probes: list[Touch]) -> list[Touch]:
        """The `probes` that share a byte with any of `marked`."""
        if not marked or not probes:
            return []
        flags = _ByteMap(self._size, min(touch.itemsize for touch in marked + probes))
        for touch in marked:
            flags.mark(touch)
        return [touch for touch in probes if flags.any(touch)]


def _race_error(label: str, write: Touch, other: Touch) -> SimulationError:
    return violation(
        "O5",
        f"core {other.core} {'writes' if other.is_write else 'reads'} bytes of {label} "
        f"that core {write.core} writes at {write.source[0]}:{write.source[1]}, "
        "with no core_barrier on that tensor between them; add one, or split the work "
        "by nl.program_id()",
        other.source,
        write.source,
    )
