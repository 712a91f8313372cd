"""Which accesses to one storage overlap, and who touched each part last."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

from nkilib.sim.timing.steps import TimedStep
from nkilib.sim.trace import Access

_FEW = 8  # regions that are quicker to try one by one than to look up
_NO_PERIOD = 1 << 62  # longer than any buffer

Dims = tuple[tuple[int, int], ...]  # (stride, count)


@lru_cache(maxsize=4096)
def _byte_dims(pattern: Dims, itemsize: int) -> Dims:
    dims = [(abs(stride) * itemsize, count) for stride, count in pattern if stride and count > 1]
    return (*dims, (1, itemsize))


@lru_cache(maxsize=4096)
def _periods(ours: Dims, theirs: Dims) -> tuple[tuple[int, int, int], ...]:
    """For each stride at which two patterns could interleave: it, and how wide each is in it."""

    def width(dims: Dims, period: int) -> int:
        return 1 + sum(stride * (count - 1) for stride, count in dims if stride % period)

    strides = {stride for stride, _ in ours + theirs}
    widths = [(period, width(ours, period), width(theirs, period)) for period in strides]
    return tuple(entry for entry in widths if entry[1] + entry[2] <= entry[0])


class Region:
    """One distinct footprint in a storage, with the steps that still matter to later ones."""

    __slots__ = ("dims", "first", "last", "overlapping", "reads", "start", "stop", "write")

    def __init__(self, first: int, last: int, start: int, stop: int, dims: Dims) -> None:
        self.first, self.last = first, last  # partitions, inclusive
        self.start, self.stop = start, stop  # bytes
        self.dims = dims
        self.overlapping = [self]
        self.write: tuple[int, TimedStep] | None = None  # the latest, with its program index
        self.reads: list[tuple[int, TimedStep]] = []  # since that write

    def overlaps(self, other: "Region") -> bool:
        """False only if no byte is shared. Slices that interleave at some stride are disjoint."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        if self.last < other.first or other.last < self.first:
            return False
        for period, our_width, their_width in _periods(self.dims, other.dims):
            if our_width <= (other.start - self.start) % period <= period - their_width:
                return False
        return True


class _Family:
    """Regions of one shape, sorted by where they start within each period that was asked for."""

    __slots__ = ("_by_phase", "_extent", "_members")

    def __init__(self) -> None:
        self._members: list[Region] = []
        self._by_phase: dict[int, list[Region]] = {}
        self._extent = 0  # the most bytes from a member's start to its stop

    def add(self, region: Region) -> None:
        self._members.append(region)
        self._extent = max(self._extent, region.stop - region.start)
        for period, members in self._by_phase.items():
            insort(members, region, key=_phase(period))

    def near(self, region: Region) -> list[Region]:
        """The members that may overlap `region`, by the test in `overlaps` that leaves fewest."""
        if len(self._members) <= _FEW:
            return self._members
        tests = (
            (_NO_PERIOD, region.stop - region.start, self._extent),
            *_periods(region.dims, self._members[0].dims),
        )
        runs = [
            self._run(period, region.start - their_width + 1, region.start + our_width)
            for period, our_width, their_width in tests
        ]
        members, run = min(runs, key=lambda found: len(found[1]))
        return [members[index % len(members)] for index in run]

    def _run(self, period: int, start: int, stop: int) -> tuple[list[Region], range]:
        """The members by phase, and which of them start in [start, stop). The run may wrap."""
        key = _phase(period)
        if period not in self._by_phase:
            self._by_phase[period] = sorted(self._members, key=key)
        members = self._by_phase[period]
        first, last = (
            byte // period * len(members) + bisect_left(members, byte % period, key=key)
            for byte in (start, stop)
        )
        return members, range(first, last)


def _phase(period: int) -> Callable[[Region], int]:
    return lambda region: region.start % period


class RegionIndex:
    """The regions seen so far in one buffer, or in all the placed tiles of one memory."""

    __slots__ = ("_families", "regions")

    def __init__(self) -> None:
        self.regions: dict[tuple[int, int, int, int, Dims], Region] = {}
        self._families: dict[Dims, _Family] = defaultdict(_Family)

    def region(self, access: Access) -> Region:
        """Return the region of an access, linking a new one to those that it overlaps."""
        partition, byte = access.buffer.address or (0, 0)
        first, start, stop = (
            partition + access.first_partition,
            byte + access.start,
            byte + access.stop,
        )
        dims = (
            ((1, stop - start),) if access.indirect else _byte_dims(access.pattern, access.itemsize)
        )
        key = (first, first + access.partitions - 1, start, stop, dims)
        region = self.regions.get(key)
        if region is None:
            region = self.regions[key] = Region(*key)
            for family in self._families.values():
                for other in family.near(region):
                    if region.overlaps(other):
                        region.overlapping.append(other)
                        other.overlapping.append(region)
            self._families[dims].add(region)
        return region
