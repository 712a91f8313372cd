"""The unit of scheduling: one instruction, what it costs and when it ran."""

from collections.abc import Hashable
from dataclasses import dataclass

from nkilib.sim.trace import Instruction

# Each of these takes instructions from its own queue. A DMA sits in the queue of its trigger.
SEQUENCERS = ("tensor", "vector", "scalar", "gpsimd", "sync")


@dataclass(slots=True)
class Transfer:
    """The data phase of a DMA."""

    queue: str
    engines: slice  # of the core's 16
    engine_ns: float  # on each of them
    hbm_bytes: int
    tail_ns: float  # last byte to semaphore


@dataclass(slots=True)
class Cost:
    """What an instruction takes, wherever in time it lands."""

    sequencer: str
    busy_ns: float
    issue_ns: float  # until the sequencer takes another instruction; under busy_ns if they overlap
    result_ns: float = 0.0  # from the end until another engine sees the result
    forward_ns: float = 0.0  # from the end until the same engine can read the result
    needs: tuple[Hashable, ...] = ()  # ports and units that must be free at the start
    holds: tuple[Hashable, ...] = ()  # those kept until the end
    table: str | None = None  # activation table
    transfer: Transfer | None = None


class TimedStep:
    """One instruction on the timeline. Times are nanoseconds from the start of the launch."""

    __slots__ = (
        "blocker",
        "core",
        "cost",
        "done_ns",
        "end_ns",
        "followers",
        "instruction",
        "position",
        "readers",
        "ready_ns",
        "stall",
        "start_ns",
        "unmet",
    )

    def __init__(self, instruction: Instruction, core: int, cost: Cost, position: int) -> None:
        self.instruction = instruction
        self.core = core
        self.cost = cost
        self.position = position  # in its sequencer's program
        self.readers: list[TimedStep] = []  # later steps that read what this one writes
        self.followers: list[TimedStep] = []  # later steps that must wait for any other reason
        self.unmet = 0  # dependencies whose time is still unknown
        self.ready_ns = 0.0  # when the last dependency was met
        self.blocker: TimedStep | None = None  # that dependency
        self.stall: str | None = None  # the port or unit it then waited for
        self.start_ns = -1.0
        self.end_ns = -1.0  # on the engine; for a DMA, the end of descriptor generation
        self.done_ns = -1.0  # when other engines can use the result

    def wait_for(self, earlier: "TimedStep", *, reads_result: bool = False) -> None:
        """Record that this step cannot start before `earlier` is done."""
        (earlier.readers if reads_result else earlier.followers).append(self)
        self.unmet += 1


@dataclass(slots=True)
class Span:
    """A stretch of time for which a step kept an engine busy."""

    step: TimedStep
    engine: str  # a sequencer, or "dma" for data in flight
    start_ns: float
    end_ns: float
