"""Hands out PSUM banks while the schedule is played, as a compiler allocates after reordering."""

from dataclasses import dataclass, field
from heapq import heappop, heappush, nsmallest
from itertools import count
from math import inf

from nkilib.sim.constants import PSUM_BANK_BYTES, PSUM_BANKS
from nkilib.sim.liveness import LiveRanges, footprint, peak_usage
from nkilib.sim.timing.steps import TimedStep
from nkilib.sim.trace import Access, Buffer


def banks_of(access: Access) -> list[tuple[Buffer | None, int]]:
    """Names for the banks that a PSUM access touches: a tile's own, unless it has an address."""
    buffer = access.buffer
    owner, base = (None, buffer.address[1]) if buffer.address else (buffer, 0)
    first, last = base + access.start, base + access.stop - 1
    return [(owner, n) for n in range(first // PSUM_BANK_BYTES, last // PSUM_BANK_BYTES + 1)]


@dataclass(slots=True)
class _Tile:
    order: int  # by first use in the program
    banks: int
    users_left: int = 0
    last_user: TimedStep | None = None
    granted: bool = False
    ahead: bool = False  # it holds banks while an earlier tile has yet to get its own
    waiting: list[TimedStep] = field(default_factory=list)


class BankPool:
    """One core's banks, for the tiles without an address.

    A tile gets the longest-free banks once its first instruction could otherwise start. It may
    do so ahead of earlier tiles only with banks that program order never needs, so reordering
    cannot deadlock a kernel that fits.
    """

    def __init__(self, steps: list[TimedStep], ranges: LiveRanges) -> None:
        floating = {b: r for b, r in ranges.items() if b.space == "psum" and b.address is None}
        placed: set[int] = set()
        for buffer in ranges:
            if buffer.space == "psum" and buffer.address:
                first = buffer.address[1] // PSUM_BANK_BYTES
                placed.update(range(first, first + footprint(buffer)))
        needed = peak_usage(floating, "psum").amount
        capacity = max(PSUM_BANKS - len(placed), needed)
        self._spare = capacity - needed

        tiles = {buffer: _Tile(n, footprint(buffer)) for n, buffer in enumerate(floating)}
        self._tiles = list(tiles.values())
        self.tiles_of: dict[TimedStep, list[_Tile]] = {}
        for step in steps:
            for access in step.instruction.reads + step.instruction.writes:
                if tile := tiles.get(access.buffer):
                    self.tiles_of.setdefault(step, []).append(tile)
                    tile.users_left += 1

        self._tickets = count()
        # A heap of (since, ticket, last user).
        self._free: list[tuple[float, int, TimedStep | None]] = [
            (0.0, next(self._tickets), None) for _ in range(capacity)
        ]
        self._due: list[tuple[float, int]] = []  # heap of (time of request, order)
        self._asking: list[int] = []  # heap of orders
        self._next = 0  # order of the first tile without banks
        self.wake_ns = inf

    def withholds(self, step: TimedStep) -> bool:
        """Keep a step back, and queue its request, if one of its tiles has no banks yet."""
        for tile in self.tiles_of[step]:
            if not tile.granted:
                tile.waiting.append(step)
                heappush(self._due, (step.ready_ns, tile.order))
                return True
        return False

    def grant(self, now: float) -> tuple[list[TimedStep], float]:
        """Serve requests, oldest tile first. Return the steps let go, and when to try again."""
        while self._due and self._due[0][0] <= now:
            heappush(self._asking, heappop(self._due)[1])
        released: list[TimedStep] = []
        retry_ns = self._due[0][0] if self._due else inf
        while self._asking:
            tile = self._tiles[self._asking[0]]
            if not tile.granted:
                is_ahead = tile.order > self._next
                if len(self._free) < tile.banks or (is_ahead and tile.banks > self._spare):
                    break
                free_ns, _, last_user = nsmallest(tile.banks, self._free)[-1]
                if free_ns > now:
                    return released, min(retry_ns, free_ns)
                self._take(tile, is_ahead)
                for step in tile.waiting:
                    if now > step.ready_ns:
                        step.ready_ns, step.blocker = now, last_user
                released += tile.waiting
            heappop(self._asking)
        return released, retry_ns

    def _take(self, tile: _Tile, is_ahead: bool) -> None:
        for _ in range(tile.banks):
            heappop(self._free)
        tile.granted, tile.ahead = True, is_ahead
        self._spare -= tile.banks if is_ahead else 0
        while self._next < len(self._tiles) and self._tiles[self._next].granted:
            self._return_spare(self._tiles[self._next])
            self._next += 1

    def _return_spare(self, tile: _Tile) -> None:
        if tile.ahead:
            tile.ahead = False
            self._spare += tile.banks

    def finish(self, step: TimedStep) -> float:
        """Note a step's end. Return when that frees banks, or infinity if it does not."""
        freed_ns = inf
        for tile in self.tiles_of[step]:
            tile.users_left -= 1
            if tile.last_user is None or step.done_ns > tile.last_user.done_ns:
                tile.last_user = step
            if not tile.users_left:
                self._return_spare(tile)
                freed_ns = min(freed_ns, tile.last_user.done_ns)
                for _ in range(tile.banks):
                    bank = (tile.last_user.done_ns, next(self._tickets), tile.last_user)
                    heappush(self._free, bank)
        return freed_ns
