"""Block ids with reference counts. Full blocks can be found again by a key, until evicted."""

from collections.abc import Iterable
from typing import NamedTuple

from nkilib.cache.retention import SegmentedLru, protected_share


class BlockUsage(NamedTuple):
    """The blocks of one pool, each counted once."""

    used: int  # held by at least one slot
    cached: int  # held by none, but kept for a prefix hit until the space is needed
    free: int


class BlockPool:
    def __init__(self, size: int) -> None:
        self._keys: dict[int, bytes] = {}
        self._cached: SegmentedLru[int] = SegmentedLru()
        self._protected: set[int] = set()  # keyed blocks that a second prompt has wanted
        self.checked: set[int] = set()  # keyed blocks that are known to be finite
        self.recount([0] * size)

    def recount(self, references: list[int]) -> None:
        """Rebuild everything else from the keys and these counts, one for each block."""
        self.size = len(references)
        self.references = references
        self._by_key = {key: block for block, key in self._keys.items()}
        self._free = [
            block
            for block in reversed(range(self.size))
            if not references[block] and block not in self._keys
        ]
        cached: SegmentedLru[int] = SegmentedLru()
        for block in dict.fromkeys([*self._cached, *self._keys]):
            if block in self._keys and not references[block]:
                cached.touch(block, block in self._protected)
        self._cached = cached

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def usage(self) -> BlockUsage:
        return BlockUsage(self.size - self.available, len(self._cached), len(self._free))

    def take(self) -> int:
        """A block that nobody else holds or can find. Check `available` first."""
        block = self._free.pop() if self._free else self._cached.evict()
        self.references[block] = 1
        self.withdraw(block)
        return block

    def share(self, block: int) -> None:
        self._cached.discard(block)
        self.references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Drop one reference to each. The first will be the first to be evicted."""
        for block in blocks:
            self.references[block] -= 1
            if self.references[block]:
                continue
            if block in self._keys:
                self._cached.touch(block, block in self._protected)
            else:
                self._free.append(block)

    def protect(self, prefix: list[int]) -> None:
        """Keep a prefix's blocks for longer than any block that only one prompt has used."""
        for block in prefix:
            self._cached.discard(block)
        room = protected_share(self.size) - len(prefix)
        self._protected.difference_update(self._cached.limit_protected(room))
        self._protected.update(prefix)
        for block in reversed(prefix):
            if not self.references[block]:
                self._cached.touch(block, True)

    def publish(self, block: int, key: bytes) -> None:
        """Let `find` return a full block, in place of any other with the same tokens."""
        other = self._by_key.get(key)
        is_protected = other in self._protected
        self.withdraw(block)
        if other is not None:
            self.withdraw(other)
        self._keys[block] = key
        self._by_key[key] = block
        if is_protected:
            self._protected.add(block)

    def withdraw(self, block: int) -> None:
        """Make a block private again, or free if nobody holds it."""
        if block not in self._keys:
            return
        self.checked.discard(block)
        self._protected.discard(block)
        del self._by_key[self._keys.pop(block)]
        if not self.references[block]:
            self._cached.discard(block)
            self._free.append(block)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)
