"""Block ids with reference counts. Full blocks can be found again by a key, until evicted."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class BlockUsage(NamedTuple):
    """The blocks of one pool, each counted once."""

    used: int  # held by at least one slot
    cached: int  # held by none, but kept for a prefix hit until the space is needed
    free: int


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def usage(self) -> BlockUsage:
        return BlockUsage(self.size - self.available, len(self._cached), len(self._free))

    def enlarge(self, size: int) -> None:
        self._free[:0] = reversed(range(self.size, size))
        self.references += [0] * (size - self.size)
        self.size = size

    def take(self) -> int:
        """A block that nobody else holds or can find. Check `available` first."""
        block = self._free.pop() if self._free else self._cached.popitem(last=False)[0]
        self.withdraw(block)
        self.references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self.references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Drop one reference to each. The first will be the first to be evicted."""
        for block in blocks:
            self.references[block] -= 1
            if self.references[block]:
                continue
            if block in self._keys:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let `find` return a full block, unless another already holds the same tokens."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def withdraw(self, block: int) -> None:
        """Make a held block private again, before it is written."""
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)
