"""Says in words where a profile's time went: busy engines, costly lines and waits."""

import os
from dataclasses import dataclass
from itertools import pairwise

from nkilib.errors import ConfigError
from nkilib.sim.timing.accuracy import error_range
from nkilib.sim.timing.model import ENGINES, Profile, exclusive_ns
from nkilib.sim.timing.steps import SEQUENCERS, TimedStep

_CHAIN_LENGTH = 3


@dataclass(frozen=True)
class LineCost:
    """The time for which one source line kept one engine busy."""

    source: tuple[str, int]
    instruction: str
    engine: str
    count: int
    busy_us: float


@dataclass(frozen=True)
class Wait:
    """The idle gaps of one engine that end at the same source line for the same reason."""

    source: tuple[str, int]
    instruction: str
    cause: str
    count: int
    idle_us: float
    longest_us: float
    longest_at_us: float  # when the longest gap began
    upstream: tuple[str, ...]  # for the longest gap: what held up the cause, and so on


def location(source: tuple[str, int]) -> str:
    """A source line as `file.py:12`."""
    return f"{os.path.basename(source[0])}:{source[1]}"


def _describe(step: TimedStep) -> str:
    instruction = step.instruction
    return f"{instruction.engine} {instruction.name} at {location(instruction.source)}"


def _relation(step: TimedStep, blocker: TimedStep) -> str:
    ours, theirs = step.instruction, blocker.instruction
    if blocker.core != step.core:
        return "the other core's"
    if "loop_iteration" in (ours.name, theirs.name):
        return "the loop's"
    produced = {access.buffer for access in theirs.writes}
    if any(access.buffer in produced for access in ours.reads):
        return "data from"
    touched = produced | {access.buffer for access in theirs.reads}
    space = ours.writes[0].buffer.space.upper() if ours.writes else "register"
    if any(access.buffer in touched for access in ours.writes):
        return f"its {space} destination, in use by"
    return f"{space} space, last used by"


class _Causes:
    """Finds what kept each step from starting sooner."""

    def __init__(self, profile: Profile) -> None:
        self._before: dict[TimedStep, TimedStep] = {}
        for (_, engine), spans in profile.timeline.items():
            if engine != "dma":
                for earlier, later in pairwise(spans):
                    if later.step is not earlier.step:
                        self._before[later.step] = earlier.step

    def of(self, step: TimedStep) -> tuple[str, TimedStep | None]:
        if step.stall:
            return f"the {step.stall}", None
        if step.blocker and step.ready_ns >= step.start_ns:
            return f"{_relation(step, step.blocker)} {_describe(step.blocker)}", step.blocker
        if before := self._before.get(step):
            return f"its turn after {_describe(before)}", before
        return "the launch", None

    def upstream(self, step: TimedStep) -> tuple[str, ...]:
        chain: list[str] = []
        culprit = self.of(step)[1]
        for _ in range(256):
            if culprit is None or len(chain) == _CHAIN_LENGTH:
                break
            cause, culprit = self.of(culprit)
            if cause not in chain:
                chain.append(cause)
        return tuple(chain)


def _busier_core(profile: Profile, engine: str) -> int:
    cores = range(profile.cores)
    return max(cores, key=lambda c: sum(ns for _, ns in exclusive_ns(profile.timeline[c, engine])))


def costliest_lines(profile: Profile) -> list[LineCost]:
    """Busy time by source line and engine, on the core where that engine is busier."""
    lines = []
    for engine in ENGINES:
        busy_ns: dict[tuple[tuple[str, int], str], float] = {}
        steps: dict[tuple[tuple[str, int], str], set[TimedStep]] = {}
        for span, ns in exclusive_ns(profile.timeline[_busier_core(profile, engine), engine]):
            key = (span.step.instruction.source, span.step.instruction.name)
            busy_ns[key] = busy_ns.get(key, 0.0) + ns
            steps.setdefault(key, set()).add(span.step)
        lines += [LineCost(*key, engine, len(steps[key]), ns / 1000) for key, ns in busy_ns.items()]
    return sorted(lines, key=lambda line: -line.busy_us)


def waits(profile: Profile, engine: str = "tensor") -> list[Wait]:
    """Why `engine` stood idle on its busier core, the costliest reason first."""
    if engine not in SEQUENCERS:
        raise ConfigError(f"engine is {engine!r}; use one of {', '.join(SEQUENCERS)}")
    causes = _Causes(profile)
    gaps: dict[tuple[tuple[str, int], str, str], list[tuple[float, float, TimedStep]]] = {}
    idle_from = profile.chip.launch_ns
    for span in profile.timeline[_busier_core(profile, engine), engine]:
        if span.start_ns > idle_from:
            step = span.step
            key = (step.instruction.source, step.instruction.name, causes.of(step)[0])
            gaps.setdefault(key, []).append((span.start_ns - idle_from, idle_from, step))
        idle_from = max(idle_from, span.end_ns)
    found = []
    for key, group in gaps.items():
        longest_ns, at_ns, step = max(group, key=lambda gap: gap[0])
        idle_us = sum(gap[0] for gap in group) / 1000
        upstream = causes.upstream(step)
        found.append(Wait(*key, len(group), idle_us, longest_ns / 1000, at_ns / 1000, upstream))
    return sorted(found, key=lambda wait: -wait.idle_us)


def _throttled_us(profile: Profile) -> float:
    spans = profile.timeline[_busier_core(profile, "tensor"), "tensor"]
    lost = (
        ns * (1 - s.step.cost.busy_ns / (s.end_ns - s.start_ns)) for s, ns in exclusive_ns(spans)
    )
    return sum(lost) / 1000


def _accuracy(profile: Profile) -> str:
    errors = error_range(profile.chip.target, profile.engine_busy_us)
    if errors is None:
        return f"A projection: no measurement of {profile.chip.target.name} has checked the model"
    return (
        f"Error of the model on measured kernels of this kind: {errors[0]:+.0%} to {errors[1]:+.0%}"
    )


def report(profile: Profile, *, engine: str = "tensor", top: int = 8) -> str:
    """Summarise a profile, with its `top` costliest lines and reasons why `engine` waited."""
    time_us, busy_us = profile.time_us, profile.engine_busy_us
    text = [
        f"Modelled time: {time_us:.1f} us on {profile.chip.target.name}, {profile.cores} core(s), "
        f"of which launch {profile.chip.launch_ns / 1000:.0f} us",
        f"{profile.instruction_count:,} instructions, {profile.hbm_bytes / 1e6:.2f} MB of HBM "
        f"traffic, SBUF peak {profile.sbuf_peak_bytes:,} bytes per partition",
        f"Bottleneck: {profile.bottleneck}, busy {busy_us[profile.bottleneck] / time_us:.0%}",
        _accuracy(profile),
        "",
        "Engine    busy us  share",
        *(f"{name:<7}{busy_us[name]:>10.1f}{busy_us[name] / time_us:>7.0%}" for name in ENGINES),
    ]
    if (throttled_us := _throttled_us(profile)) >= 0.05:
        text.append(f"Throttling accounts for {throttled_us:.1f} us of the Tensor engine's time.")
    text += ["", "Costliest source lines", "   busy us   count  engine  instruction"]
    for line in costliest_lines(profile)[:top]:
        text.append(
            f"{line.busy_us:>10.1f}{line.count:>8}  {line.engine:<8}"
            f"{line.instruction} at {location(line.source)}"
        )
    text += ["", f"Why the {engine} engine waited", "   idle us   count  instruction"]
    for wait in waits(profile, engine)[:top]:
        text.append(
            f"{wait.idle_us:>10.1f}{wait.count:>8}  {wait.instruction} at {location(wait.source)}"
            f" (longest {wait.longest_us:.2f} us, at {wait.longest_at_us:.1f} us)"
        )
        text.append(f"{'':22}waited for {wait.cause}")
        text += [f"{'':22}which waited for {cause}" for cause in wait.upstream]
    return "\n".join(text)
