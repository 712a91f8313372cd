"""Models a kernel call, or a chain of them, without the arithmetic."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nkilib.bench.results import Timing
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import Chip, get_chip, replay
from nkilib.sim.timing.accuracy import error_range
from nkilib.targets import Target
from nkilib.workload.roofline import Roofline

KernelCall = tuple[Any, Mapping[str, Any]]  # a kernel, and its arguments by keyword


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
    launch_us = chip.launch_ns / 1000
    profiles, in_order_us = [], []
    for kernel, arguments in calls:
        _, trace = trace_kernel(kernel[cores], (), arguments, target=target, compute=False)
        in_order_us.append(replay(trace, chip.in_order()).time_us)
        profiles.append(replay(trace, chip))
    repeated_launches_us = launch_us * (len(profiles) - 1)
    busy_us = {
        engine: sum(profile.engine_busy_us[engine] for profile in profiles)
        for engine in profiles[0].engine_busy_us
    }
    errors = error_range(target, busy_us)
    return Timing(
        sum(profile.time_us for profile in profiles) - repeated_launches_us,
        roofline_us=bound.time_us if bound else None,
        peak_roofline_us=bound.peak_time_us if bound else None,
        in_order_us=sum(in_order_us) - repeated_launches_us,
        launch_us=launch_us,
        model_error=max(map(abs, errors)) if errors else None,
        details={
            "calls_us": [profile.time_us for profile in profiles],
            "engine_busy_us": busy_us,
            "hbm_bytes": sum(profile.hbm_bytes for profile in profiles),
            "sbuf_peak_bytes": max(profile.sbuf_peak_bytes for profile in profiles),
            "instruction_count": sum(profile.instruction_count for profile in profiles),
        },
    )
