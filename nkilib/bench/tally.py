"""The modelled time of a run's launches, at the cost of modelling each distinct shape once."""

from collections import Counter
from typing import Any

from nkilib.launch import Launch
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay
from nkilib.timing import compilation_key


class Tally:
    """A callback for `nkilib.launch.observe`."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._examples: dict[tuple[Any, ...], Launch] = {}

    def __call__(self, launch: Launch) -> None:
        key = (launch.launcher, compilation_key(launch.kernel, launch.args, launch.kwargs))
        self._counts[key] += 1
        self._examples.setdefault(key, launch)

    def time_us(self) -> float:
        return sum(count * _model(self._examples[key]) for key, count in self._counts.items())


def _model(launch: Launch) -> float:
    chip = launch.launcher
    kernel = launch.kernel[chip.cores]
    _, trace = trace_kernel(kernel, launch.args, launch.kwargs, target=chip.target, compute=False)
    return replay(trace).time_us
