"""What it costs this machine to simulate a call, arithmetic included."""

import importlib.util
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from nkilib._backend.own_kernels import swa_fused_cte
from nkilib.launch import Launcher
from nkilib.workload import Workload, build_arguments

TORCH_FACTOR_LIMIT = 10
_REPEATS = 2  # the best counts: the first run of each also loads code and touches fresh memory


@dataclass(frozen=True)
class SimulationCost:
    target: str
    cores: int
    machine: str
    wall_s: float
    peak_bytes: int | None  # of the whole process so far; Windows does not tell
    torch_s: float | None  # the same layer in fp32 PyTorch, if that is installed

    @property
    def met(self) -> bool | None:
        return None if self.torch_s is None else self.wall_s <= TORCH_FACTOR_LIMIT * self.torch_s


def measure_simulation(launcher: Launcher, workload: Workload) -> SimulationCost:
    """Time one call. Do this before other large work, which would count towards the peak."""
    arguments = build_arguments(workload)
    wall_s = _best_time_s(lambda: launcher(swa_fused_cte, **arguments))
    peak_bytes, torch_s = _peak_bytes(), None
    if importlib.util.find_spec("torch"):
        from nkilib.bench.torch_layer import torch_layer

        torch_s = _best_time_s(torch_layer(arguments))
    threads = os.environ.get("OMP_NUM_THREADS")
    machine = f"{os.cpu_count()} {platform.machine()} CPUs"
    machine += f" with OMP_NUM_THREADS={threads}" if threads else ""
    return SimulationCost(
        launcher.target.name, launcher.cores, machine, wall_s, peak_bytes, torch_s
    )


def _best_time_s(run: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
