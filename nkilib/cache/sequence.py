"""What the cache knows about one admitted sequence."""

import hashlib
import sys
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from nkilib._host.arrays import is_torch
from nkilib._host.checks import is_integer
from nkilib._host.devices import on_host
from nkilib.cache.addressing import Addressing, Ring
from nkilib.cache.errors import SpecError
from nkilib.cache.finite import UnreadFlags

if TYPE_CHECKING:
    from nkilib.cache.snapshots import Snapshot


def as_token_ids(token_ids: Any) -> np.ndarray:
    """A private int64 copy, so that equal ids hash alike whatever held them."""
    try:
        ids = on_host(token_ids) if is_torch(token_ids) else np.asarray(token_ids)
    except ValueError:  # a ragged list
        ids = np.empty((), object)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        problem = f"is {ids.dtype} {ids.shape}; pass one sequence's ids as a flat list of integers"
        raise SpecError("token_ids", problem)
    return ids.astype(np.int64)


def root_key(salt: Any) -> bytes:
    """What the first block's key follows. Another hash, so that no salt can equal a prefix."""
    if salt is None:
        return bytes(32)
    if is_integer(salt):
        tagged = b"i" + hex(int(salt)).encode()
    elif isinstance(salt, str):
        tagged = b"s" + salt.encode(errors="surrogatepass")
    elif isinstance(salt, bytes):
        tagged = b"b" + salt
    else:
        raise SpecError("salt", f"is a {type(salt).__name__}; pass a str, bytes, an int or None")
    return hashlib.sha3_256(tagged).digest()


@dataclass(eq=False)
class Sequence:
    slot: int
    token_ids: np.ndarray  # as far as they are known: more or fewer than `length`
    root: bytes  # from its salt
    length: int = 0  # tokens that every layer holds
    ahead: dict[int, int] = field(default_factory=dict)  # layer: its length, if `update` added more
    trusted: int = sys.maxsize  # tokens before the first that was non-finite or skipped a layer
    unread: list[UnreadFlags] = field(default_factory=list)  # may lower `trusted`, once read
    shared_length: int = 0  # leading tokens that a recent sequence had too, but that did not hit
    published: int = 0  # leading blocks that have been offered to the prefix cache
    pending: dict[int, "Snapshot"] = field(default_factory=dict)  # by length, ascending
    # Per ring, the position before which blocks are lost, though `length` alone would not say so.
    floors: dict[Addressing, int] = field(default_factory=dict)
    is_spoilt: bool = False
    _chain: list[bytes] = field(default_factory=list)  # the key of each full block so far

    def forked(self, slot: int, block_size: int) -> "Sequence":
        floors, chain = dict(self.floors), list(self._chain)
        copy = replace(
            self, slot=slot, ahead={}, unread=list(self.unread), floors=floors, _chain=chain
        )
        copy.forget_from(self.length, block_size)
        return copy

    def length_of(self, layer: int) -> int:
        return self.ahead.get(layer, self.length)

    @property
    def longest(self) -> int:
        return max(self.ahead.values(), default=self.length)

    @property
    def shareable(self) -> int:
        """Tokens that are stored, known by id and trusted."""
        return min(self.length, len(self.token_ids), self.trusted)

    def distrust(self, start: int, is_finite: np.ndarray) -> None:
        """Share nothing from the first non-finite token on. The flags begin at position `start`."""
        if not is_finite.all():
            self.trusted = min(self.trusted, start + int(is_finite.argmin()))

    def trust_from(self, length: int) -> None:
        """The tokens from `length` on have been dropped, and their faults with them."""
        if self.trusted >= length:
            self.trusted = sys.maxsize
        self.unread = self.unread_before(length)

    def unread_before(self, length: int) -> list[UnreadFlags]:
        kept = self.unread[: bisect_left(self.unread, length, key=attrgetter("start"))]
        return [*kept[:-1], *(last._replace(stop=min(last.stop, length)) for last in kept[-1:])]

    def read_flags(self) -> None:
        """Settle `trusted` as far as the ids are known. This waits for the device."""
        count = len(self.unread_before(len(self.token_ids)))
        for flags in self.unread[:count]:
            self.distrust(flags.start, flags.read())
        del self.unread[:count]

    def oldest(self, addressing: Addressing, length: int) -> int:
        """The first position that a layer of this length can serve."""
        return max(self.floors.get(addressing, 0), addressing.oldest(length))

    def raise_floor(self, ring: Ring, position: int) -> None:
        self.floors[ring] = max(self.floors.get(ring, 0), position)

    def take_back(self, ring: Ring, reached: int) -> None:
        """Give up a write that may have taken a ring as far as `reached`."""
        if self.length or self.ahead:
            self.is_spoilt |= ring.first_kept(reached) > ring.first_seen(self.length)
            self.raise_floor(ring, ring.first_kept(reached))
        for snapshot in self.pending.values():
            snapshot.parts = {}

    def key(self, length: int, block_size: int) -> bytes:
        """A SHA-256 chain over the first `length` ids, a block at a time."""
        blocks, rest = divmod(length, block_size)
        while len(self._chain) < blocks:
            self._chain.append(self._link(len(self._chain), block_size, block_size))
        return self._link(blocks, rest, block_size) if rest else self._chain[blocks - 1]

    def _link(self, block: int, tokens: int, block_size: int) -> bytes:
        before = self._chain[block - 1] if block else self.root
        return hashlib.sha256(before + self.token_ids[block * block_size :][:tokens].data).digest()

    def forget_from(self, length: int, block_size: int) -> None:
        """Other tokens may follow a rewind, so the ids past it no longer count."""
        self.pending = {}
        self.shared_length = min(self.shared_length, length)
        self.published = min(self.published, length // block_size)
        del self._chain[length // block_size :]
        self.token_ids = self.token_ids[:length]
