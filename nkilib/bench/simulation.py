"""What it costs this machine to simulate a call, arithmetic included."""

import sys
import time
from dataclasses import dataclass

from nkilib.experimental.attention import swa_fused_cte
from nkilib.launch import Launcher
from nkilib.workload import Workload, build_arguments

WALL_LIMIT_S = 30
MEMORY_LIMIT_BYTES = 2 * 10**9


@dataclass(frozen=True)
class SimulationCost:
    target: str
    cores: int
    wall_s: float
    peak_bytes: int | None  # of the whole process so far; Windows does not tell

    @property
    def met(self) -> bool:
        return self.wall_s < WALL_LIMIT_S and (self.peak_bytes or 0) < MEMORY_LIMIT_BYTES


def measure_simulation(launcher: Launcher, workload: Workload) -> SimulationCost:
    """Time one call. Do this before other large work, which would count towards the peak."""
    arguments = build_arguments(workload)
    start = time.perf_counter()
    launcher(swa_fused_cte, **arguments)
    wall_s = time.perf_counter() - start
    return SimulationCost(launcher.target.name, launcher.cores, wall_s, _peak_bytes())


def _peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
