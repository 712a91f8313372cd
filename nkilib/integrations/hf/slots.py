"""A cache that grows on demand, since a transformers model is not told its batch in advance."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from nkilib.cache import KVCache, PoolExhaustedError, SlotError

_Result = TypeVar("_Result")


@dataclass
class BatchRow:
    """One sequence of a batch.

    Attributes:
        salt: Stands for the model as it was when the row began. None shares nothing.
        ids: Its leading tokens, as far as their K and V follow from the ids and the salt. A
            resumed row lists its whole prompt, which may be more than it has been fed.
    """

    slot: int
    salt: bytes | None
    ids: list[int] = field(default_factory=list)
    is_retired: bool = False


class BatchSlots:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        # The garbage collector may run in the middle of a cache call, so it only leaves a note.
        self._abandoned: deque[BatchRow] = deque()

    @property
    def cache(self) -> KVCache:
        """The cache, without the rows that nobody holds any more."""
        while self._abandoned:
            row = self._abandoned[0]
            if not row.is_retired:
                with suppress(SlotError):  # an interrupted attempt had already retired it
                    self._cache.retire(row.slot, row.ids)
                row.is_retired = True
            self._abandoned.popleft()
        return self._cache

    def holds(self, row: BatchRow, length: int) -> bool:
        cache = self.cache
        return not row.is_retired and cache.length(row.slot) == length

    def abandon(self, rows: list[BatchRow]) -> None:
        """Empty `rows`, and retire them before the cache is next used."""
        self._abandoned.extend(rows)
        rows.clear()

    def with_room(self, action: Callable[[KVCache], _Result]) -> _Result:
        """Call `action`, doubling whichever limit refuses it. A refused call changes nothing."""
        while True:
            cache = self.cache
            try:
                return action(cache)
            except PoolExhaustedError as error:
                limits = cache.config if error.field == "max_seqs" else cache.config.paged
                cache.grow(**{error.field: 2 * getattr(limits, error.field)})

    def admit(self, ids: list[int], salt: bytes | None) -> BatchRow:
        return BatchRow(
            self.with_room(lambda cache: cache.admit(ids, salt=salt))[0], salt, list(ids)
        )

    def fork(self, row: BatchRow) -> BatchRow:
        slot = self.with_room(lambda cache: cache.fork(row.slot))
        return BatchRow(slot, row.salt, row.ids[: self._cache.length(slot)])

    def rewind(self, row: BatchRow, count: int) -> None:
        if count:
            self.with_room(lambda cache: cache.rewind(row.slot, count))
            del row.ids[self._cache.length(row.slot) :]
