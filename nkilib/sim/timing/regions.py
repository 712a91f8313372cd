"""Which accesses to one storage overlap, and who touched each part last."""

from functools import lru_cache

from nkilib.sim.timing.steps import Step
from nkilib.sim.trace import Access

_PAGES = 256
_MIN_PAGE_BYTES = 2048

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
        self.write: tuple[int, Step] | None = None  # the latest, with its program index
        self.reads: list[tuple[int, Step]] = []  # since that write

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


class Storage:
    """The regions seen so far in one buffer, or in all the placed tiles of one memory."""

    __slots__ = ("_page_bytes", "_pages", "regions")

    def __init__(self, size: int) -> None:
        self.regions: dict[tuple[int, int, int, int, Dims], Region] = {}
        self._page_bytes = max(_MIN_PAGE_BYTES, size // _PAGES)
        self._pages: dict[int, list[Region]] = {}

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
            nearby: dict[Region, None] = {}
            for number in range(start // self._page_bytes, (stop - 1) // self._page_bytes + 1):
                page = self._pages.setdefault(number, [])
                if page:
                    nearby.update(dict.fromkeys(page))
                page.append(region)
            for other in nearby:
                if region.overlaps(other):
                    region.overlapping.append(other)
                    other.overlapping.append(region)
        return region
