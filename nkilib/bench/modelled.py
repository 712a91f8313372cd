"""Models a kernel call, or a chain of them, without the arithmetic."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nkilib.bench.results import Timing
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import Chip, get_chip, replay
from nkilib.sim.timing.accuracy import error_range
from nkilib.sim.trace import Trace
from nkilib.targets import Target
from nkilib.workload.roofline import Roofline

KernelCall = tuple[Any, Mapping[str, Any]]  # a kernel, and its arguments by keyword


@dataclass(frozen=True)
class CallFigures:
    """What the tables keep of one launch's profile, which is far larger."""

    time_us: float
    in_order_us: float
    engine_busy_us: dict[str, float]
    hbm_bytes: int
    sbuf_peak_bytes: int
    instruction_count: int

    @classmethod
    def of(cls, trace: Trace, chip: Chip) -> "CallFigures":
        in_order_us = replay(trace, chip.in_order()).time_us
        profile = replay(trace, chip)
        return cls(
            profile.time_us,
            in_order_us,
            profile.engine_busy_us,
            profile.hbm_bytes,
            profile.sbuf_peak_bytes,
            profile.instruction_count,
        )


def model(
    target: Target,
    cores: int,
    calls: Iterable[KernelCall],
    bound: Roofline | None = None,
    adjust: Callable[[Chip], Chip] | None = None,
) -> Timing:
    """Time `calls`, one after another, under the default model and in strict program order.

    A framework compiles a chain into one graph, so the launch is counted once. `adjust` changes
    the chip's constants.
    """
    chip = adjust(get_chip(target)) if adjust else get_chip(target)
    figures = []
    for kernel, arguments in calls:
        _, trace = trace_kernel(kernel[cores], (), arguments, target=target, compute=False)
        figures.append(CallFigures.of(trace, chip))
    return total(figures, chip, [bound] if bound else [], launches=1)


def total(
    calls: Sequence[CallFigures], chip: Chip, bounds: Sequence[Roofline], launches: int
) -> Timing:
    """The time of calls that follow one another, and pay for so many launches between them."""
    launch_us = chip.launch_ns / 1000
    unpaid_us = launch_us * (len(calls) - launches)
    busy_us = {
        engine: sum(call.engine_busy_us[engine] for call in calls)
        for engine in calls[0].engine_busy_us
    }
    errors = error_range(chip.target, busy_us)
    return Timing(
        sum(call.time_us for call in calls) - unpaid_us,
        roofline_us=sum(bound.time_us for bound in bounds) or None,
        peak_roofline_us=sum(bound.peak_time_us for bound in bounds) or None,
        in_order_us=sum(call.in_order_us for call in calls) - unpaid_us,
        launch_us=launch_us * launches,
        model_error=max(map(abs, errors)) if errors else None,
        details={
            "calls_us": [call.time_us for call in calls],
            "engine_busy_us": busy_us,
            "hbm_bytes": sum(call.hbm_bytes for call in calls),
            "sbuf_peak_bytes": max(call.sbuf_peak_bytes for call in calls),
            "instruction_count": sum(call.instruction_count for call in calls),
        },
    )
