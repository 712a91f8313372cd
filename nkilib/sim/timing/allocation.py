"""Decides whose SBUF space each tile reuses, as a compiler that rotates buffers would.

A tile lives from its first use to its last, in program order, and takes the space that has been
free the longest. That space need not be in one piece, so a kernel whose live tiles fit always
gets a placement. Tiles with an `address=` stay where the kernel put them.
"""

from collections import deque

from nkilib.sim.liveness import LiveRanges, peak_usage
from nkilib.sim.trace import Buffer


def previous_owners(ranges: LiveRanges, capacity: int) -> dict[Buffer, list[Buffer]]:
    """For each SBUF tile without an address, the dead tiles whose space it takes."""
    tiles = {tile: span for tile, span in ranges.items() if tile.space == "sbuf"}
    floating = {tile: span for tile, span in tiles.items() if tile.address is None}
    distinct = {(tile.address[1], tile.partition_bytes): tile for tile in tiles if tile.address}
    ever_placed = peak_usage(dict.fromkeys(distinct.values(), (0, 0)), "sbuf").amount
    # The simulator has checked that the kernel fits, so any more that it needs is the space of
    # placed tiles outside their lifetimes.
    room = max(capacity - ever_placed, peak_usage(floating, "sbuf").amount)

    events = [(first, False, tile) for tile, (first, _) in floating.items()]
    events += [(last, True, tile) for tile, (_, last) in floating.items()]
    free: deque[tuple[int, Buffer | None]] = deque([(room, None)])  # (bytes, last owner)
    owners: dict[Buffer, list[Buffer]] = {}
    for _, dies, tile in sorted(events, key=lambda event: event[:2]):
        if dies:
            free.append((tile.partition_bytes, tile))
            continue
        owners[tile], missing = [], tile.partition_bytes
        while missing > 0:
            size, owner = free.popleft()
            if size > missing:
                free.appendleft((size - missing, owner))
            missing -= size
            if owner:
                owners[tile].append(owner)
    return owners
