"""Prefix hits: full-attention blocks are shared, and windows and states come from a snapshot."""

from dataclasses import dataclass
from typing import Any

from nkilib.cache.addressing import blocks_for
from nkilib.cache.sequence import Sequence
from nkilib.cache.spec import PagedParams
from nkilib.cache.storage import Storage
from nkilib.cache.tensors import copied


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The rows of a retired sequence that cannot be shared."""

    keys: dict[int, bytes]  # each length at which it can resume, with that prefix's key
    private: list[Any]  # as `_private` lists them
    partial: list[Any]  # per paged plane, the unfilled block, if it can resume inside one
    floors: dict[int, int]


class PrefixCache:
    def __init__(self, storage: Storage, params: PagedParams) -> None:
        self._storage = storage
        self._pages = storage.pages
        self.block_size = int(params.block_size)
        self._needs_snapshot = bool(storage.rings or storage.slabs)
        self._max_snapshots = params.max_snapshots
        self._snapshots: list[Snapshot] = []  # least recently used first

    @staticmethod
    def of(storage: Storage) -> "PrefixCache | None":
        """None if no prefix could be restored.

        A continuous full-attention row is neither shared nor bounded. Beside cross-attention,
        K and V depend on the encoder's input as well as on the ids.
        """
        params = storage.config.paged
        if params is None or not params.prefix_caching or storage.strips or storage.has_cross:
            return None
        return PrefixCache(storage, params)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for each in self._snapshots for part in each.private + each.partial)

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that have been filled since the last call."""
        size, full = self.block_size, sequence.identified // self.block_size
        if self._pages:
            for column in range(sequence.published, full):
                block = self._pages.block(sequence.slot, column)
                self._pages.pool.publish(block, sequence.key((column + 1) * size, size))
        sequence.published = full

    def restore(self, sequence: Sequence) -> None:
        """Give a new sequence its longest prefix. Its last token is left to compute the logits."""
        size, limit = self.block_size, len(sequence.token_ids) - 1
        blocks = self._matching_blocks(sequence, limit)
        length, snapshot = len(blocks) * size, None
        if self._needs_snapshot:
            length, snapshot = self._best_snapshot(sequence, blocks, limit)
        if self._pages:
            for block in blocks[: length // size]:
                self._pages.pool.share(block)
                self._pages.append(sequence.slot, block)
            self._pages.grow({sequence.slot: length})
        if snapshot:
            sequence.floors = dict(snapshot.floors)
            self._snapshots.remove(snapshot)
            self._snapshots.append(snapshot)
            for live, saved in zip(self._private(sequence.slot), snapshot.private, strict=True):
                live[: len(saved)] = saved
            for live, saved in zip(self._partial(sequence, length), snapshot.partial, strict=False):
                live[...] = saved
        sequence.length, sequence.published = length, length // size

    def _matching_blocks(self, sequence: Sequence, limit: int) -> list[int]:
        blocks: list[int] = []
        if self._pages:
            for length in range(self.block_size, limit + 1, self.block_size):
                block = self._pages.pool.find(sequence.key(length, self.block_size))
                if block is None:
                    break
                blocks.append(block)
        return blocks

    def _best_snapshot(
        self, sequence: Sequence, blocks: list[int], limit: int
    ) -> tuple[int, Snapshot | None]:
        best: tuple[int, Snapshot | None] = (0, None)
        for snapshot in self._snapshots:
            for length, key in snapshot.keys.items():
                if (
                    best[0] < length <= limit
                    and key == sequence.key(length, self.block_size)
                    and self._has_blocks(blocks, length)
                ):
                    best = (length, snapshot)
        return best

    def _has_blocks(self, blocks: list[int], length: int) -> bool:
        """Whether the full blocks are still cached, with one to spare for an unfilled one."""
        if self._pages is None:
            return True
        pool, (full, rest) = self._pages.pool, divmod(length, self.block_size)
        if full > len(blocks):
            return False
        return not rest or pool.available > sum(not pool.references[b] for b in blocks[:full])

    def keep_tail(self, sequence: Sequence) -> None:
        """Take a snapshot of a sequence that is about to retire."""
        if not (self._needs_snapshot and self._max_snapshots):
            return
        lengths = self._resumable_lengths(sequence)
        if not lengths:
            return
        keys = {length: sequence.key(length, self.block_size) for length in lengths}
        private = [copied(part) for part in self._private(sequence.slot, lengths[0])]
        partial = [copied(part) for part in self._partial(sequence, lengths[0])]
        self._storage.raise_floors(sequence, sequence.longest)
        snapshot = Snapshot(keys, private, partial, sequence.floors)
        others = [each for each in self._snapshots if not each.keys.items() <= keys.items()]
        self._snapshots = [*others, snapshot][-self._max_snapshots :]

    def _resumable_lengths(self, sequence: Sequence) -> list[int]:
        """Longest first. A window goes back as far as a rewind could, and a state not at all."""
        end, size = sequence.identified, self.block_size
        if self._storage.slabs:
            return [end] if 0 < end == sequence.longest else []
        floor = max(
            ring.shortest_length(self._storage.oldest(sequence, ring, sequence.longest))
            for ring in self._storage.rings
        )
        aligned = list(range(end - end % size, max(floor, 1) - 1, -size))
        return aligned or ([end] if end >= max(floor, 1) else [])

    def _private(self, slot: int, length: int | None = None) -> list[Any]:
        """Views of a slot's states and windows, without blocks that `length` has not reached."""
        views = [slab[slot : slot + 1] for slab in self._storage.slabs]
        for ring in self._storage.rings:
            reached = None if length is None else blocks_for(length, ring.block_size)
            share = slice(ring.block(slot, 0), ring.block(slot + 1, 0))
            views += [plane.tensor[share][:reached] for plane in self._storage.planes(ring)]
        return views

    def _partial(self, sequence: Sequence, length: int) -> list[Any]:
        """Views of the full-attention block that `length` ends inside, if any."""
        if self._pages is None or length % self.block_size == 0:
            return []
        block = self._pages.block(sequence.slot, length // self.block_size)
        return [plane.tensor[block] for plane in self._storage.planes(self._pages)]
