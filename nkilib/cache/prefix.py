"""Prefix hits: full-attention blocks are shared, and windows and states come from a snapshot."""

from collections import OrderedDict
from itertools import compress, takewhile
from typing import NamedTuple

from nkilib.cache.pool import BlockPool
from nkilib.cache.sequence import Sequence
from nkilib.cache.snapshots import Snapshot, SnapshotStore
from nkilib.cache.spec import PagedParams
from nkilib.cache.storage import CacheStorage

_RECENT_KEYS = 2**15  # about 5 MB of host memory, and a million tokens in blocks of 32


class _Duplicate(NamedTuple):
    offered: int
    published: int
    key: bytes


class PrefixCache:
    def __init__(self, storage: CacheStorage, params: PagedParams) -> None:
        self._storage = storage
        self._pages = storage.pages
        self.block_size = int(params.block_size)
        self.snapshots = SnapshotStore(storage, int(params.max_snapshots), self.block_size)
        self.needs_snapshot = bool(storage.rings or storage.slabs)
        # The block keys of recent sequences, stored or not, which show where prompts part.
        self._recent: OrderedDict[bytes, None] = OrderedDict()

    @staticmethod
    def of(storage: CacheStorage) -> "PrefixCache | None":
        """None if no prefix could be restored.

        A continuous full-attention layer is neither shared nor bounded. Beside cross-attention,
        K and V depend on the encoder's input as well as on the ids.
        """
        params = storage.config.paged
        if params is None or not params.prefix_caching or storage.strips or storage.has_cross:
            return None
        prefixes = PrefixCache(storage, params)
        return None if prefixes.needs_snapshot and not params.max_snapshots else prefixes

    def publish(self, sequence: Sequence, first_block: int) -> None:
        """Offer a sequence's full blocks, from `first_block` on. This may wait for the device."""
        sequence.read_flags()
        shared = sequence.shared_length if sequence.shared_length <= sequence.shareable else 0
        sequence.shared_length -= shared
        full = sequence.shareable // self.block_size
        if pages := self._pages:
            duplicates = []
            for column in range(0 if shared else first_block, full):
                block, key = pages.block(sequence.slot, column), self._key(sequence, column)
                if (other := pages.pool.find(key)) is None:
                    pages.pool.publish(block, key)
                elif other != block:
                    duplicates.append(_Duplicate(block, other, key))
            if duplicates:
                self._choose_among(duplicates, pages.pool)
            if shared:  # a second prompt has wanted these, though it came too early or too late
                pages.pool.protect(self._matching_blocks(sequence, shared))
        sequence.published = full

    def _choose_among(self, duplicates: list[_Duplicate], pool: BlockPool) -> None:
        """Of two blocks with the same tokens, keep a finite one, and one that a slot holds."""
        held = [each.published for each in duplicates if pool.references[each.published]]
        kept = set(self._finite_blocks(held))
        offers = [each for each in duplicates if each.published not in kept]
        flags = self._storage.finite_blocks([each.offered for each in offers])
        for offer in compress(offers, flags):
            pool.publish(offer.offered, offer.key)

    def restore(self, sequence: Sequence) -> None:
        """Give a new sequence its longest prefix. Its last token is left to compute the logits."""
        size, limit = self.block_size, len(sequence.token_ids) - 1
        blocks = self._matching_blocks(sequence, limit)
        length, snapshot = len(blocks) * size, None
        if self.needs_snapshot:
            length, snapshot = self._best_snapshot(sequence, blocks, limit)
        if self._pages and (blocks or length):
            for block in blocks[: length // size]:
                self._pages.pool.share(block)
                self._pages.append(sequence.slot, block)
            self._pages.pool.protect(blocks)
            self._pages.grow({sequence.slot: length})
        if snapshot:
            self.snapshots.note_hit(snapshot, sequence)
            snapshot.load(self._storage, sequence)
        sequence.length, sequence.published = length, length // size
        if (branch := self._branch_point(sequence)) > length:
            sequence.shared_length = branch
        self.remember(sequence)

    def _branch_point(self, sequence: Sequence) -> int:
        """The end of the last whole block that a new prompt shares with a recent sequence."""
        columns = range((len(sequence.token_ids) - 1) // self.block_size)
        keys = (self._key(sequence, column) for column in columns)
        return sum(1 for _ in takewhile(self._recent.__contains__, keys)) * self.block_size

    def remember(self, sequence: Sequence) -> None:
        """Note a sequence's keys. The last go first, so that what remains is a prefix."""
        for column in reversed(range(len(sequence.token_ids) // self.block_size)):
            key = self._key(sequence, column)
            self._recent[key] = None
            self._recent.move_to_end(key)
        while len(self._recent) > _RECENT_KEYS:
            self._recent.popitem(last=False)

    def _key(self, sequence: Sequence, column: int) -> bytes:
        return sequence.key((column + 1) * self.block_size, self.block_size)

    def _matching_blocks(self, sequence: Sequence, limit: int) -> list[int]:
        blocks: list[int] = []
        if self._pages:
            for column in range(limit // self.block_size):
                block = self._pages.pool.find(self._key(sequence, column))
                if block is None:
                    break
                blocks.append(block)
        return self._finite_blocks(blocks)

    def _finite_blocks(self, blocks: list[int]) -> list[int]:
        """A prefix's blocks up to the first non-finite one. That and the rest are withdrawn.

        A block is read once, when a second sequence first wants it, so most are never read.
        """
        if not (blocks and self._pages):
            return blocks
        pool = self._pages.pool
        unchecked = [block for block in blocks if block not in pool.checked]
        flags = zip(unchecked, self._storage.finite_blocks(unchecked), strict=True)
        bad = next((block for block, is_finite in flags if not is_finite), None)
        count = len(blocks) if bad is None else blocks.index(bad)
        for block in blocks[count:]:
            pool.withdraw(block)
        pool.checked.update(blocks[:count])
        return blocks[:count]

    def _best_snapshot(
        self, sequence: Sequence, blocks: list[int], limit: int
    ) -> tuple[int, Snapshot | None]:
        for length, snapshot in self.snapshots.matches(sequence, limit):
            if self._has_blocks(blocks, length) and self.snapshots.check(snapshot):
                return length, snapshot
        return 0, None

    def _has_blocks(self, blocks: list[int], length: int) -> bool:
        """Whether the full blocks are still cached, with one to spare for an unfilled one."""
        if self._pages is None:
            return True
        pool, (full, rest) = self._pages.pool, divmod(length, self.block_size)
        if full > len(blocks):
            return False
        return not rest or pool.available > sum(not pool.references[b] for b in blocks[:full])
