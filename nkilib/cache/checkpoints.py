"""Where a sequence's snapshots are taken, and how a window is caught in the middle of a step.

A snapshot is worth taking where a later prompt is likely to part from this one: where this one
parted from an earlier one, at its own last whole block, and where the sequence ends.

A long step drops such a window before the step ends. Its blocks are then sent to the ring of a free
slot, through the block tables. If no slot is free, the step is cut there: the attention layer
ends a kernel call at the checkpoint, and the window is copied before the next call. Either way the
planes keep their shape, so that no kernel is compiled again.
"""

from collections.abc import Iterator, Mapping

from nkilib.cache.addressing import Ring, blocks_for
from nkilib.cache.prefix import PrefixCache
from nkilib.cache.sequence import Sequence
from nkilib.cache.snapshots import Reason, Snapshot
from nkilib.cache.storage import CacheStorage


class Checkpoints:
    """Fills the snapshots in `Sequence.pending`, and stores each once every layer is in it."""

    def __init__(self, storage: CacheStorage, prefixes: PrefixCache) -> None:
        self._storage = storage
        self._prefixes = prefixes
        self._store = prefixes.snapshots
        self._block_size = prefixes.block_size

    def choose(self, sequence: Sequence) -> None:
        """Pick the checkpoints of a prompt that has just been given its hit."""
        size, prompt, branch = self._block_size, len(sequence.token_ids), sequence.shared_length
        repeated = (prompt - 1) // size * size
        continued = prompt if self._storage.states else prompt // size * size
        reasons = dict.fromkeys([repeated, continued], Reason.PROMPT_END) | {branch: Reason.SHARED}
        sequence.pending = {
            length: Snapshot(length, (prompt, sequence.key(prompt, size)), reasons[length])
            for length in sorted(reasons)
            if length > sequence.length
        }

    def plan(self, stops: Mapping[Sequence, int], free: Iterator[int]) -> dict[int, list[int]]:
        """Borrow slots from `free` for a step. Returns where each slot must be cut instead."""
        cuts: dict[int, list[int]] = {}
        planned: set[bytes] = set()
        if self._storage.states:  # a state can be saved only where the step ends
            return cuts
        for sequence, stop in stops.items():
            for length in sequence.pending:
                if length > stop or not self._is_dropped(sequence, length, stop):
                    continue
                key = sequence.key(length, self._block_size)
                if key in planned or self._store.find(length, key):
                    continue
                planned.add(key)
                if (spare := next(free, None)) is None:
                    cuts.setdefault(sequence.slot, []).append(length)
                else:
                    self._redirect(sequence, length, stop, spare)
        return cuts

    def _dropped(self, sequence: Sequence, ring: Ring, length: int, stop: int) -> list[int]:
        """The columns of the window at `length` that are lost once the ring has reached `stop`."""
        size, moved = ring.block_size, ring.moved.get(sequence.slot, {})
        last = min(blocks_for(length, size), ring.first_kept(stop) // size)
        return [c for c in range(sequence.oldest(ring, length) // size, last) if c not in moved]

    def _is_dropped(self, sequence: Sequence, length: int, stop: int) -> bool:
        return any(self._dropped(sequence, ring, length, stop) for ring in self._storage.rings)

    def _redirect(self, sequence: Sequence, length: int, stop: int, spare: int) -> None:
        for ring in self._storage.rings:
            for column in self._dropped(sequence, ring, length, stop):
                block = ring.block(spare, column)
                if column * ring.block_size < sequence.length:
                    self._storage.copy_block(ring, ring.block(sequence.slot, column), block)
                ring.moved.setdefault(sequence.slot, {})[column] = block

    def reached(self, sequence: Sequence, layer: int, length: int) -> None:
        """One layer holds exactly `length` tokens. Save its window, if that is a checkpoint."""
        snapshot, ring = sequence.pending.get(length), self._storage.tokens[layer].addressing
        if snapshot and isinstance(ring, Ring):
            snapshot.save_tokens(self._storage, sequence.slot, layer, sequence.oldest(ring, length))

    def passed(self, sequence: Sequence, is_step_end: bool) -> None:
        """Store the snapshots of the checkpoints that every layer has now passed, if possible."""
        storage, reached = self._storage, sequence.longest
        for length in [length for length in sequence.pending if length <= sequence.length]:
            snapshot = sequence.pending.pop(length)
            if length > sequence.shareable:
                continue
            if storage.states and not (is_step_end and length == reached):
                continue
            is_whole = not any(
                layer not in snapshot.parts and self._dropped(sequence, ring, length, reached)
                for layer, ring in storage.windows.items()
            )
            if not self._merge(sequence, snapshot) and is_whole:
                self._save(sequence, snapshot)

    def retiring(self, sequence: Sequence) -> None:
        """Take a snapshot of the end of a sequence, for a next turn that repeats all of it."""
        for ring in self._storage.rings:
            sequence.raise_floor(ring, ring.first_kept(sequence.longest))
        if length := self._last_resumable(sequence):
            end = sequence.shareable
            source = (end, sequence.key(end, self._block_size))
            snapshot = Snapshot(length, source, Reason.SEQUENCE_END)
            if not self._merge(sequence, snapshot):
                self._save(sequence, snapshot)

    def _last_resumable(self, sequence: Sequence) -> int:
        """A block's end if the window there is the same blocks, which saves an unfilled one."""
        end, rings = sequence.shareable, self._storage.rings
        if self._storage.states:
            return end if end == sequence.longest else 0
        aligned = end - end % self._block_size
        if aligned and all(
            ring.first_seen(aligned) == ring.first_seen(end)
            and ring.oldest(aligned) >= sequence.floors[ring]
            for ring in rings
        ):
            return aligned
        return end if all(ring.first_seen(end) >= sequence.floors[ring] for ring in rings) else 0

    def _merge(self, sequence: Sequence, snapshot: Snapshot) -> bool:
        """Whether a stored snapshot already does this one's job."""
        stored = self._store.find(snapshot.length, sequence.key(snapshot.length, self._block_size))
        if stored:
            self._store.keep(stored, snapshot.reason)
        return stored is not None

    def _save(self, sequence: Sequence, snapshot: Snapshot) -> None:
        storage, slot, length = self._storage, sequence.slot, snapshot.length
        size, rest = self._block_size, length % self._block_size
        for layer in storage.states:
            snapshot.save_state(storage, slot, layer)
        for layer in storage.tokens:
            ring = storage.windows.get(layer)
            if ring and layer not in snapshot.parts:
                snapshot.save_tokens(storage, slot, layer, sequence.oldest(ring, length))
            elif rest and not ring:
                snapshot.save_tokens(storage, slot, layer, length - rest)
        lengths = [length]
        while not (rest or storage.states) and self._covers(snapshot, lengths[-1] - size):
            lengths.append(lengths[-1] - size)
        snapshot.keys = {each: sequence.key(each, size) for each in lengths}
        snapshot.unread = sequence.unread_before(length)
        self._store.add(snapshot)

    def _covers(self, snapshot: Snapshot, length: int) -> bool:
        """A window that has not begun to slide serves every shorter length too."""
        windows = self._storage.windows.items()
        return length > 0 and all(r.oldest(length) >= snapshot.firsts[i] for i, r in windows)
