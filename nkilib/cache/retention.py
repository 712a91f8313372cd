"""Which cached block to evict first."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


def protected_share(capacity: int) -> int:
    """How much may be protected. The rest lets new prefixes stay long enough to be hit."""
    return max(1, capacity * 3 // 4)


class SegmentedLru(Generic[_Item]):
    """Least recently used first, but no protected item before an unprotected one.

    So a run of one-off requests, however long, evicts only its own kind.
    """

    def __init__(self) -> None:
        self._unprotected: OrderedDict[_Item, None] = OrderedDict()
        self._protected: OrderedDict[_Item, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._unprotected) + len(self._protected)

    def __iter__(self) -> Iterator[_Item]:
        """In the order of eviction."""
        return iter([*self._unprotected, *self._protected])

    def touch(self, item: _Item, is_protected: bool) -> None:
        """Add an item, or move it, as the most recently used of its segment."""
        self.discard(item)
        (self._protected if is_protected else self._unprotected)[item] = None

    def discard(self, item: _Item) -> None:
        self._unprotected.pop(item, None)
        self._protected.pop(item, None)

    def evict(self) -> _Item:
        return (self._unprotected or self._protected).popitem(last=False)[0]

    def limit_protected(self, most: int) -> list[_Item]:
        """Make the stalest protected items the next to be evicted, and return them."""
        excess = len(self._protected) - max(0, most)
        stale = [self._protected.popitem(last=False)[0] for _ in range(excess)]
        for item in reversed(stale):
            self._unprotected[item] = None
            self._unprotected.move_to_end(item, last=False)
        return stale
