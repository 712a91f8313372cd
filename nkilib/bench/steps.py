"""The rows for a server's steps: every launch that a sliding and a full `AttentionLayer` make."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nkilib.bench.layer_step import Append, run_step
from nkilib.bench.modelled import CallFigures, total
from nkilib.bench.results import Row, Timing, at_most
from nkilib.sim.timing import get_chip
from nkilib.sim.trace import Trace
from nkilib.targets import TRN2, Target
from nkilib.timing import TimedLaunch, TimingLauncher
from nkilib.workload import HEADLINE, Workload

# One rank of GPT-OSS split eight ways.
SLIDING = replace(HEADLINE, q_heads=8, kv_heads=1, block_size=32)
FULL = replace(SLIDING, window=0)

# Thirty contexts from 100 to 12,000 with a mean of 2,500, spread as a server's are: most are short.
_CONTEXTS = [round(100 * 120 ** ((n / 29) ** 1.07)) for n in range(30)]

STEPS = {
    "31 decodes after 1000, one after 30,000": [Append(1000, 1)] * 31 + [Append(30_000, 1)],
    "16 prompts of 24 after 512": [Append(512, 24)] * 16,
    "one prompt of 1025": [Append(0, 1025)],
    "32 x 5 tokens after 1000": [Append(1000, 5)] * 32,
    "30 decodes, 512 after 2048, 40 after 512": [
        *(Append(context, 1) for context in _CONTEXTS),
        Append(2048, 512),
        Append(512, 40),
    ],
}
_GOALS_US = (260, 420, 330, 220, 450)


class _Profiler(TimingLauncher):
    """Keeps the figures that the tables and the gate need beside each launch's time."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, target.max_cores)
        self.figures: dict[TimedLaunch, CallFigures] = {}

    def _model(self, kernel: str, shapes: dict[str, tuple[int, ...]], trace: Trace) -> TimedLaunch:
        figures = CallFigures.of(trace, get_chip(self.target))
        launch = TimedLaunch(kernel, shapes, figures.time_us)
        self.figures[launch] = figures
        return launch


def measure_step(
    step: Sequence[Append], layers: Sequence[Workload] = (SLIDING, FULL), target: Target = TRN2
) -> Timing:
    launcher = _Profiler(target)
    bounds = [run_step(launcher, layer, step) for layer in layers]
    calls = [launcher.figures[launch] for launch in launcher.launches]
    return total(calls, get_chip(target), bounds, launches=len(calls))


ROWS = [
    Row(name, TRN2.name, TRN2.max_cores, partial(measure_step, step), at_most(goal_us))
    for (name, step), goal_us in zip(STEPS.items(), _GOALS_US, strict=True)
]


def random_steps(count: int, seed: int = 0) -> list[list[Append]]:
    """Steps of a server: 1 to 64 decodes after 100 to 32,000 tokens, and up to 3 prompts.

    Half the steps have prompts, of 16 to 2048 tokens, and half of those follow a cached prefix.
    """
    rng = np.random.default_rng(seed)

    def spread(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    steps = []
    for _ in range(count):
        step = [Append(spread(100, 32_000), 1) for _ in range(rng.integers(1, 65))]
        for _ in range(rng.integers(1, 4) * rng.integers(2)):
            step.append(Append(spread(100, 8000) * int(rng.integers(2)), spread(16, 2048)))
        steps.append(step)
    return steps
