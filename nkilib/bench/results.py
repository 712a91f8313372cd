"""What a benchmark row is, and how its result is judged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Timing:
    """One figure, from the timing model or from this machine's clock."""

    time_us: float
    modelled: bool = True
    roofline_us: float | None = None
    in_order_us: float | None = None  # with every engine held to strict program order
    launch_us: float = 0.0  # the part of the time that is the launch
    details: dict[str, Any] = field(default_factory=dict)  # written to the JSON as they are


@dataclass(frozen=True)
class Goal:
    """The longest time that a row may take, and how the table words that."""

    text: str
    limit_us: Callable[[Timing], float]


@dataclass(frozen=True)
class Row:
    """One line of the table. Work on the host has no target and no cores."""

    name: str
    target: str | None
    cores: int | None
    measure: Callable[[], Timing]
    goal: Goal | None = None

    def run(self) -> "Result":
        timing = self.measure()
        return Result(self, timing, self.goal.limit_us(timing) if self.goal else None)


@dataclass(frozen=True)
class Result:
    row: Row
    timing: Timing
    limit_us: float | None

    @property
    def efficiency(self) -> float | None:
        roofline_us = self.timing.roofline_us
        return None if roofline_us is None else roofline_us / self.timing.time_us

    @property
    def met(self) -> bool | None:
        return None if self.limit_us is None else self.timing.time_us <= self.limit_us


def efficiency_of(percent: int) -> Goal:
    """At least this share of the row's roofline."""
    return Goal(f"{percent}%", lambda timing: (timing.roofline_us or 0.0) * 100 / percent)


def within(percent: int, other: Row) -> Goal:
    """At most this much slower than another row."""
    return Goal(
        f"{other.name} +{percent}%", lambda _: other.measure().time_us * (1 + percent / 100)
    )
