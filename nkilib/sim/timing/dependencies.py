"""Orders steps by their data, by the space that they reuse and by the cores' meetings."""

from collections import defaultdict

from nkilib.sim.liveness import LiveRanges
from nkilib.sim.timing.allocation import previous_owners
from nkilib.sim.timing.chips import Chip
from nkilib.sim.timing.regions import Region, RegionIndex
from nkilib.sim.timing.steps import TimedStep
from nkilib.sim.trace import Access, Buffer

Waits = dict[TimedStep, bool]  # earlier step -> whether its result is read

_MEETINGS = ("core_barrier", "sendrecv")


class _Hazards:
    """Read-after-write, write-after-read and write-after-write order within one core."""

    def __init__(self, steps: list[TimedStep], ranges: LiveRanges, chip: Chip) -> None:
        self._previous_owners = previous_owners(ranges, chip.target.sbuf_usable_bytes)
        self._window = chip.reorder_window
        self._placed = {space: RegionIndex() for space in ("sbuf", "psum")}
        self._storages: dict[Buffer, RegionIndex] = {}
        self._last_users: dict[Buffer, list[TimedStep]] = {}
        self._written = {access.buffer for step in steps for access in step.instruction.writes}

    def _region(self, access: Access) -> Region:
        buffer = access.buffer
        if buffer.address is not None:
            return self._placed[buffer.space].region(access)
        storage = self._storages.get(buffer)
        if storage is None:
            storage = self._storages[buffer] = RegionIndex()
        return storage.region(access)

    def _users(self, dead: Buffer) -> list[TimedStep]:
        """The steps whose end frees a tile's space."""
        if dead not in self._last_users:
            users: dict[TimedStep, None] = {}
            for region in self._storages.pop(dead).regions.values():
                if region.write:
                    users[region.write[1]] = None
                users.update((step, None) for _, step in region.reads)
            # A step a whole window behind another on the same sequencer has started before it.
            latest: dict[str, int] = defaultdict(int)
            for step in users:
                latest[step.cost.sequencer] = max(latest[step.cost.sequencer], step.position)
            self._last_users[dead] = [
                step
                for step in users
                if step.cost.transfer or step.position > latest[step.cost.sequencer] - self._window
            ]
        return self._last_users[dead]

    def waits(self, index: int, step: TimedStep) -> Waits:
        """Record the next step of the program and return what it must wait for."""
        waits: Waits = {}
        for access in step.instruction.reads:
            if access.buffer.space == "hbm" and access.buffer not in self._written:
                continue
            region = self._region(access)
            # Whatever came before this region's own last write is already ordered behind it.
            since = region.write[0] if region.write else 0
            for other in region.overlapping:
                if other.write and other.write[0] >= since:
                    waits[other.write[1]] = True
            region.reads.append((index, step))
        for access in step.instruction.writes:
            region = self._region(access)
            since = region.write[0] if region.write else 0
            for other in region.overlapping:
                if other.write and other.write[0] >= since:
                    waits.setdefault(other.write[1], False)
                for read_index, reader in reversed(other.reads):
                    if read_index < since:
                        break
                    waits.setdefault(reader, False)
            if region.write is None:
                for dead in self._previous_owners.get(access.buffer, ()):
                    for user in self._users(dead):
                        waits.setdefault(user, False)
            region.write, region.reads = (index, step), []
        waits.pop(step, None)
        return waits


class _EngineState:
    """Keeps reordering from disturbing an engine's accumulator or adding table switches."""

    def __init__(self) -> None:
        self._accumulating: dict[str, TimedStep] = {}
        self._table_users: list[TimedStep] = []  # since the last switch

    def waits(self, step: TimedStep) -> list[TimedStep]:
        instruction, cost, earlier = step.instruction, step.cost, []
        if instruction.detail.get("reduce_cmd", "idle") != "idle" or len(instruction.writes) > 1:
            if previous := self._accumulating.get(cost.sequencer):
                earlier.append(previous)
            self._accumulating[cost.sequencer] = step
        if cost.table:
            if self._table_users and self._table_users[0].cost.table == cost.table:
                earlier.append(self._table_users[0])
                self._table_users.append(step)
            else:
                earlier += self._table_users
                self._table_users = [step]
        return earlier


def link_core(
    steps: list[TimedStep], ranges: LiveRanges, chip: Chip
) -> list[tuple[TimedStep, Waits]]:
    """Link one core's steps. Return those that meet the other core, with what they wait for."""
    hazards, state = _Hazards(steps, ranges, chip), _EngineState()
    meetings = []
    loop_head: TimedStep | None = None
    iteration_start = 0
    for index, step in enumerate(steps):
        waits = hazards.waits(index, step)
        for earlier in state.waits(step):
            waits.setdefault(earlier, False)
        if step.instruction.name == "loop_iteration":
            waits = dict.fromkeys(steps[iteration_start:index], False)
            loop_head, iteration_start = step, index
        elif loop_head:
            waits.setdefault(loop_head, False)
        for earlier, reads_result in waits.items():
            step.wait_for(earlier, reads_result=reads_result)
        if step.instruction.name in _MEETINGS:
            meetings.append((step, waits))
    return meetings


def link_cores(ours: list[tuple[TimedStep, Waits]], theirs: list[tuple[TimedStep, Waits]]) -> None:
    """Hold each barrier or exchange until the other core has reached its own."""
    for (our_step, our_waits), (their_step, their_waits) in zip(ours, theirs, strict=False):
        for earlier in their_waits:
            our_step.wait_for(earlier)
        for earlier in our_waits:
            their_step.wait_for(earlier)
