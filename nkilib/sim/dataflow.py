"""Which of one core's instructions must finish before an instruction of the other core starts.

Engines run independently, so program order promises nothing. An instruction waits only for the
data that it reads, for what its `depends_on` names, and for the other core's half of a `sendrecv`
or `core_barrier`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nkilib.sim.layout import byte_mask
from nkilib.sim.trace import Access, Buffer, Instruction


@dataclass
class Program:
    """One core's instructions, and the waits that their operands do not show, by position."""

    instructions: list[Instruction] = field(default_factory=list)
    producers: dict[int, list[int]] = field(default_factory=dict)  # from `depends_on`
    partners: dict[int, int] = field(default_factory=dict)  # positions on the other core


def awaited(
    first: Program, origins: Sequence[int], second: Program, targets: Sequence[int]
) -> list[int]:
    """For each of `targets` in `second`, a mask of the `origins` in `first` that it waits for."""
    seeds: dict[int, int] = defaultdict(int)
    for bit, position in enumerate(origins):
        seeds[position] |= 1 << bit
    meetings = {own: other for own, other in second.partners.items() if own <= max(targets)}
    sent = _spread(first, seeds, max(meetings.values(), default=0))
    received = {own: sent[other] for own, other in meetings.items() if other in sent}
    masks = _spread(second, received, max(targets))
    return [masks.get(position, 0) for position in targets]


def _spread(program: Program, seeds: dict[int, int], last: int) -> dict[int, int]:
    """The mask of each instruction up to `last`: its seed, and the masks of all it waits for."""
    masks: dict[int, int] = {}
    written: dict[Buffer, list[tuple[Access, int]]] = defaultdict(list)
    for position in range(min(seeds, default=last + 1), last + 1):
        instruction = program.instructions[position]
        mask = seeds.get(position, 0)
        for producer in program.producers.get(position, ()):
            mask |= masks.get(producer, 0)
        for read in instruction.reads:
            for write, carried in written.get(read.buffer, ()):
                if carried & ~mask and _overlap(read, write):
                    mask |= carried
        if mask:
            masks[position] = mask
            for write in instruction.writes:
                written[write.buffer].append((write, mask))
    return masks


def _overlap(a: Access, b: Access) -> bool:
    if a.start >= b.stop or b.start >= a.stop:
        return False
    if not -a.partitions < a.first_partition - b.first_partition < b.partitions:
        return False
    if a.indirect or b.indirect or a.buffer.space not in ("sbuf", "psum"):
        return True
    first, second = (byte_mask(each.pattern, each.itemsize) << each.start for each in (a, b))
    return bool(first & second)
