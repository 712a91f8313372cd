"""Snapshots: copies of what a prefix hit needs and cannot share, which is windows and states."""

from dataclasses import dataclass, field
from typing import Any

from nkilib._host.arrays import copied
from nkilib.cache.addressing import Ring
from nkilib.cache.finite import UnreadFlags, finite_in_all, finite_rows
from nkilib.cache.retention import SegmentedLru, protected_share
from nkilib.cache.sequence import Sequence
from nkilib.cache.storage import CacheStorage


@dataclass(eq=False)
class Snapshot:
    """A sequence's first `length` tokens, less the full blocks of its paged full-attention rows."""

    length: int
    source: tuple[int, bytes]  # the length and key of all that its sequence was known to hold
    is_shared: bool = False  # prompts have parted or been repeated here
    keys: dict[int, bytes] = field(default_factory=dict)  # each length at which it can resume
    parts: dict[int, list[Any]] = field(default_factory=dict)  # layer: K and V blocks, or slabs
    firsts: dict[int, int] = field(default_factory=dict)  # layer: its blocks' first position
    unread: list[UnreadFlags] = field(default_factory=list)  # of the steps that led to it
    was_hit: bool = False
    is_checked: bool = False

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in self.parts.values() for part in parts)

    def save_tokens(self, storage: CacheStorage, slot: int, layer: int, first: int) -> None:
        stored = storage.tokens[layer]
        self.firsts[layer] = first
        self.parts[layer] = [plane.save(slot, first, self.length) for plane in (stored.k, stored.v)]

    def save_state(self, storage: CacheStorage, slot: int, layer: int) -> None:
        self.parts[layer] = [copied(slab[slot : slot + 1]) for slab in storage.slabs_of(layer)]

    def load(self, storage: CacheStorage, sequence: Sequence) -> None:
        slot = sequence.slot
        for layer, parts in self.parts.items():
            if layer in storage.states:
                for slab, part in zip(storage.slabs_of(layer), parts, strict=True):
                    slab[slot : slot + 1] = part
                continue
            stored, first = storage.tokens[layer], self.firsts[layer]
            stored.k.load(slot, first, parts[0])
            stored.v.load(slot, first, parts[1])
            if isinstance(stored.addressing, Ring):
                sequence.raise_floor(stored.addressing, first)

    def is_finite(self, storage: CacheStorage) -> bool:
        flags = []
        for layer, parts in self.parts.items():
            stored = storage.tokens.get(layer)
            dtypes = [stored.k.coding.dtype, stored.v.coding.dtype] if stored else []
            for index, part in enumerate(parts):
                flags.append(finite_rows(part[None], dtypes[index] if dtypes else None))
        return all(each.read().all() for each in self.unread) and bool(finite_in_all(flags).all())


class SnapshotStore:
    """At most `capacity` snapshots. Those at which prompts part or repeat are protected."""

    def __init__(self, storage: CacheStorage, capacity: int, block_size: int) -> None:
        self._storage = storage
        self.capacity = capacity
        self._block_size = block_size
        self._snapshots: SegmentedLru[Snapshot] = SegmentedLru()

    @property
    def nbytes(self) -> int:
        return sum(snapshot.nbytes for snapshot in self._snapshots)

    def matches(self, sequence: Sequence, limit: int) -> list[tuple[int, Snapshot]]:
        """Each length up to `limit` at which a snapshot fits the sequence, longest first."""
        found = [
            (length, snapshot)
            for snapshot in self._snapshots
            for length, key in snapshot.keys.items()
            if length <= limit and key == sequence.key(length, self._block_size)
        ]
        return sorted(found, key=lambda match: (match[0], match[1].is_shared), reverse=True)

    def check(self, snapshot: Snapshot) -> bool:
        """Whether it is finite. It is read the first time that it is wanted, and dropped if not."""
        snapshot.is_checked = snapshot.is_checked or snapshot.is_finite(self._storage)
        if not snapshot.is_checked:
            self._snapshots.discard(snapshot)
        return snapshot.is_checked

    def find(self, length: int, key: bytes) -> Snapshot | None:
        """A snapshot that fits. Steps call this, so on a device it is left unchecked."""
        fitting = (each for each in self._snapshots if each.keys.get(length) == key)
        return next(filter(self.check, fitting) if self._storage.place.is_host else fitting, None)

    def add(self, snapshot: Snapshot) -> None:
        for other in self._snapshots:
            if not other.is_shared and other.keys.items() <= snapshot.keys.items():
                self._snapshots.discard(other)
        self.touch(snapshot)
        while len(self._snapshots) > self.capacity:
            self._snapshots.evict()

    def touch(self, snapshot: Snapshot) -> None:
        self._snapshots.touch(snapshot, snapshot.is_shared)
        for stale in self._snapshots.limit_protected(protected_share(self.capacity)):
            stale.is_shared = False

    def note_hit(self, snapshot: Snapshot, sequence: Sequence) -> None:
        """A chat's next turn only continues its source, and will leave a later snapshot."""
        length, key = snapshot.source
        continues = (
            length < len(sequence.token_ids) and sequence.key(length, self._block_size) == key
        )
        snapshot.is_shared |= snapshot.was_hit or not continues
        snapshot.was_hit = True
        self.touch(snapshot)
