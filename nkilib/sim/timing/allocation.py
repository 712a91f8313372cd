"""Gives tiles their space in SBUF and PSUM, as a compiler that rotates buffers would.

A tile lives from its first use to its last, in program order, and takes the space that has been
free the longest. That space need not be in one piece, so a kernel whose live tiles fit always
gets a placement. Tiles with an `address=` stay where the kernel put them.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nkilib.sim.trace import Access, Buffer, Instruction
from nkilib.targets import Target

PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048

Event = tuple[int, bool, Buffer]  # instruction index, whether the tile dies there, the tile


@dataclass
class Placement:
    """Where one core's tiles went."""

    previous_owners: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    psum_banks: dict[Buffer, list[int]] = field(default_factory=dict)
    sbuf_peak_bytes: int = 0  # per partition

    def banks(self, access: Access) -> Sequence[int]:
        """The PSUM banks that an access touches; none if it is elsewhere."""
        buffer = access.buffer
        if buffer.space != "psum":
            return ()
        if buffer.address is not None:
            return _banks(buffer.address[1] + access.start, buffer.address[1] + access.stop)
        own = _banks(access.start, access.stop)
        return self.psum_banks[buffer][own.start : own.stop]


def _banks(start: int, stop: int) -> range:
    return range(start // PSUM_BANK_BYTES, -(-stop // PSUM_BANK_BYTES))


def _extent(tile: Buffer) -> range:
    """The bytes of SBUF or banks of PSUM that a tile covers, from 0 unless it has an address."""
    start = tile.address[1] if tile.address else 0
    stop = start + tile.partition_bytes
    return _banks(start, stop) if tile.space == "psum" else range(start, stop)


def _lifetime_events(program: list[Instruction]) -> dict[str, list[Event]]:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, instruction in enumerate(program):
        for access in instruction.reads + instruction.writes:
            first.setdefault(access.buffer, index)
            last[access.buffer] = index
    events: dict[str, list[Event]] = {"sbuf": [], "psum": []}
    for tile, born in first.items():
        if tile.space in events:
            events[tile.space] += [(born, False, tile), (last[tile], True, tile)]
    return {space: sorted(found, key=lambda event: event[:2]) for space, found in events.items()}


def _live_peak(events: list[Event]) -> int:
    """The most space in use at once, counting placed tiles that overlap only once."""
    ends = [_extent(tile).stop for _, _, tile in events if tile.address]
    users = np.zeros(max(ends, default=0), np.int16)
    peak = floating = placed = 0
    for _, dies, tile in events:
        extent, change = _extent(tile), -1 if dies else 1
        if tile.address is None:
            floating += change * len(extent)
        else:
            covered = users[extent.start : extent.stop]
            placed -= int(np.count_nonzero(covered))
            covered += change
            placed += int(np.count_nonzero(covered))
        peak = max(peak, floating + placed)
    return peak


def _unclaimed(events: list[Event], capacity: int) -> list[range]:
    """The stretches that no placed tile ever covers."""
    free, start = [], 0
    placed = {_extent(tile) for _, _, tile in events if tile.address}
    for extent in sorted(placed, key=lambda extent: extent.start):
        free.append(range(start, extent.start))
        start = max(start, extent.stop)
    return [stretch for stretch in (*free, range(start, capacity)) if stretch]


def _rotate(events: list[Event], capacity: int, placement: Placement) -> None:
    free: deque[tuple[range, Buffer | None]] = deque(
        (stretch, None) for stretch in _unclaimed(events, capacity)
    )
    held: dict[Buffer, list[range]] = {}
    for _, dies, tile in events:
        if tile.address is not None:
            continue
        if dies:
            free.extend((piece, tile) for piece in held.pop(tile))
            continue
        pieces, owners, missing = [], [], len(_extent(tile))
        while missing:
            if not free:
                # The simulator has checked that the kernel fits, so tiles are sharing bytes on
                # different partitions, or using a placed tile's space outside its lifetime.
                free.append((range(capacity, capacity + missing), None))
                capacity += missing
            stretch, owner = free.popleft()
            if len(stretch) > missing:
                free.appendleft((stretch[missing:], owner))
            pieces.append(stretch[:missing])
            missing -= len(pieces[-1])
            if owner is not None and owner not in owners:
                owners.append(owner)
        held[tile] = pieces
        placement.previous_owners[tile] = owners
        if tile.space == "psum":
            placement.psum_banks[tile] = [bank for piece in pieces for bank in piece]
        else:
            # Only the amount matters in SBUF, and one piece per tile keeps the free list short.
            held[tile] = [_extent(tile)]


def allocate(program: list[Instruction], target: Target) -> Placement:
    """Place the tiles of one core's program."""
    events = _lifetime_events(program)
    placement = Placement(sbuf_peak_bytes=_live_peak(events["sbuf"]))
    _rotate(events["sbuf"], target.sbuf_usable_bytes, placement)
    _rotate(events["psum"], PSUM_BANKS, placement)
    return placement
