"""The rows of the benchmark, and their goals."""

from dataclasses import replace
from functools import cache
from typing import Any

from nkilib.bench.results import Goal, Row, Timing, efficiency_of, within
from nkilib.experimental.attention import swa_fused_cte
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay
from nkilib.targets import TRN1, TRN2, TRN3, Target
from nkilib.workload import HEADLINE, Workload, placeholder_arguments, roofline


def attention_row(
    name: str, kernel: Any, workload: Workload, target: Target, goal: Goal | None = None
) -> Row:
    """A fused attention kernel, modelled on all the cores of a launch without its arithmetic."""
    cores = target.max_cores

    @cache  # another row's goal may ask for it again
    def measure() -> Timing:
        arguments = placeholder_arguments(workload)
        _, trace = trace_kernel(kernel[cores], (), arguments, target=target, compute=False)
        profile = replay(trace)
        counts = ("engine_busy_us", "hbm_bytes", "sbuf_peak_bytes", "instruction_count")
        return Timing(
            profile.time_us,
            roofline_us=roofline(workload, target, cores).time_us,
            details={count: getattr(profile, count) for count in counts},
        )

    return Row(name, target.name, cores, measure, goal)


def _sliding_prefill(target: Target, short_percent: int) -> list[Row]:
    def row(name: str, goal: Goal, **change: Any) -> Row:
        return attention_row(name, swa_fused_cte, replace(HEADLINE, **change), target, goal)

    headline = row("headline", efficiency_of(65))
    return [
        headline,
        row("blocks of 32, odd prior", within(3, headline), block_size=32, prior=131),
        row("512 tokens", efficiency_of(short_percent), tokens=512),
        row("8/1 heads", efficiency_of(68), q_heads=8, kv_heads=1),
    ]


ROWS: list[Row] = [
    *_sliding_prefill(TRN1, short_percent=55),
    *_sliding_prefill(TRN2, short_percent=45),
    attention_row("headline (projection)", swa_fused_cte, HEADLINE, TRN3),
]
