"""Which sequence is in each slot, which slots are in the open step, and what a call may use."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import neg
from typing import Any

from nkilib._host.checks import is_integer
from nkilib.cache.errors import PoolExhaustedError, SlotError
from nkilib.cache.sequence import Sequence
from nkilib.cache.storage import CacheStorage


class Slots:
    def __init__(self, storage: CacheStorage) -> None:
        self._storage = storage
        self.sequences: dict[int, Sequence] = {}
        self.stepping: dict[int, int] = {}  # slot: its length once the open step ends
        self.filled: dict[int, dict[int, int]] = {}  # slot: {cross layer: encoder length}
        self.borrowed: set[int] = set()  # free slots whose rings the open step writes to
        self.recount()

    def recount(self) -> None:
        every = reversed(range(self._storage.config.max_seqs))
        self._free = [slot for slot in every if slot not in self.sequences]  # descending

    def lengths(self) -> dict[int, int]:
        """The tokens that each sequence has room for."""
        return {slot: self.stepping.get(slot, s.longest) for slot, s in self.sequences.items()}

    def next_free(self) -> int:
        """The lowest free slot; a borrowed one only if there is no other."""
        if not self._free:
            slots = self._storage.config.max_seqs
            problem = f"is {slots} and every slot is taken; retire a sequence or raise it"
            raise PoolExhaustedError("max_seqs", problem)
        return next((s for s in reversed(self._free) if s not in self.borrowed), self._free[-1])

    def borrow(self) -> Iterator[int]:
        for slot in self._free:
            self.borrowed.add(slot)
            yield slot

    def add(self, sequence: Sequence) -> None:
        del self._free[bisect_left(self._free, -sequence.slot, key=neg)]
        self.sequences[sequence.slot] = sequence

    def remove(self, slot: int) -> None:
        del self.sequences[slot]
        insort(self._free, slot, key=neg)

    def admitted(self, slot: Any) -> Sequence:
        if not is_integer(slot) or slot not in self.sequences:
            raise SlotError("slot", f"{slot!r} is unknown or retired; use one that admit() gave")
        return self.sequences[slot]

    def usable(self, slot: Any) -> Sequence:
        sequence = self.admitted(slot)
        if sequence.is_spoilt:
            problem = (
                f"{slot} was in a failed step or update that may have overwritten its window or "
                "state; retire it and admit it again"
            )
            raise SlotError("slot", problem, min([*self._storage.states, *self._storage.windows]))
        return sequence

    def level(self, slot: Any) -> Sequence:
        """A usable sequence with as many tokens in every layer."""
        sequence = self.usable(slot)
        if sequence.ahead:
            problem = f"{slot} has more tokens here than in other layers; update() those too"
            raise SlotError("slot", problem, min(sequence.ahead))
        return sequence

    def require_idle(self, sequence: Sequence) -> Sequence:
        if sequence.slot in self.stepping:
            raise SlotError("slot", f"{sequence.slot} is in a step; leave its `with` block first")
        return sequence

    def require_no_step(self) -> None:
        if self.stepping:
            raise SlotError("step", "is already open; leave its `with` block first")
