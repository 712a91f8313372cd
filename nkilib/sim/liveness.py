"""When each tile is live, and whether everything that is live at once fits on the chip."""

from collections.abc import Sequence
from dataclasses import dataclass

from nkilib.sim.constants import PSUM_BANK_BYTES, PSUM_BANKS
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.trace import Buffer, Instruction
from nkilib.targets import Target

TRANSPOSE_IDENTITY_BYTES = 520
LiveRanges = dict[Buffer, tuple[int, int]]


@dataclass(frozen=True)
class Peak:
    amount: int  # SBUF bytes per partition, or PSUM banks
    position: int  # the first instruction at which that much is live


def live_ranges(instructions: Sequence[Instruction]) -> LiveRanges:
    """The positions of the first and last use of each SBUF and PSUM buffer, by first use."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, instruction in enumerate(instructions):
        for access in instruction.reads + instruction.writes:
            if access.buffer not in first:
                first[access.buffer] = position
            last[access.buffer] = position
    return {b: (start, last[b]) for b, start in first.items() if b.space in ("sbuf", "psum")}


def footprint(buffer: Buffer) -> int:
    """SBUF bytes per partition, or PSUM banks. A tile counts in full however few its partitions."""
    if buffer.space == "psum":
        within_bank = buffer.address[1] % PSUM_BANK_BYTES if buffer.address else 0
        return -(-(within_bank + buffer.partition_bytes) // PSUM_BANK_BYTES)
    return buffer.partition_bytes


def peak_usage(ranges: LiveRanges, space: str) -> Peak:
    """The most that is live at once in "sbuf" or "psum". Placed tiles that overlap count once."""
    buffers = [buffer for buffer in ranges if buffer.space == space]
    events = [(ranges[buffer][0], 0, n) for n, buffer in enumerate(buffers)]
    events += [(ranges[buffer][1], 1, n) for n, buffer in enumerate(buffers)]
    unit = PSUM_BANK_BYTES if space == "psum" else 1
    placed: dict[int, tuple[int, int]] = {}
    unplaced = 0
    peak = Peak(0, 0)
    for position, dies, n in sorted(events):
        buffer = buffers[n]
        if buffer.address is None:
            unplaced += -footprint(buffer) if dies else footprint(buffer)
        elif dies:
            del placed[n]
        else:
            start = buffer.address[1] // unit
            placed[n] = (start, start + footprint(buffer))
        if not dies:
            amount = unplaced + (_union_length(list(placed.values())) if placed else 0)
            if amount > peak.amount:
                peak = Peak(amount, position)
    return peak


def _union_length(intervals: list[tuple[int, int]]) -> int:
    total = reached = 0
    for start, stop in sorted(intervals):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total


def check_capacity(instructions: Sequence[Instruction], target: Target, strict: bool) -> None:
    ranges = live_ranges(instructions)
    sbuf, psum = peak_usage(ranges, "sbuf"), peak_usage(ranges, "psum")
    usable = target.sbuf_usable_bytes
    if any(i.name == "nc_transpose" and i.engine == "tensor" for i in instructions):
        usable -= TRANSPOSE_IDENTITY_BYTES
    if sbuf.amount > usable:
        raise violation(
            "M1",
            f"{sbuf.amount:,} bytes per partition of SBUF are live here, but {target.name} has "
            f"{usable:,}; use smaller tiles, or finish with some before starting others",
            instructions[sbuf.position].source,
        )
    if psum.amount > PSUM_BANKS:
        raise violation(
            "M2",
            f"{psum.amount} PSUM banks are live here, but there are {PSUM_BANKS}; "
            "copy results to SBUF sooner",
            instructions[psum.position].source,
        )
    if strict and psum.amount == PSUM_BANKS and any(map(_may_use_tensor_engine, instructions)):
        raise strict_violation(
            "M2",
            f"all {PSUM_BANKS} PSUM banks are live here, but the compiler may need one to run "
            "dma_transpose on the Tensor engine",
            instructions[psum.position].source,
        )


def _may_use_tensor_engine(instruction: Instruction) -> bool:
    return instruction.name == "dma_transpose" and instruction.detail["dge_mode"] == "unknown"
