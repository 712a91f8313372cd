"""A strict NKI simulator: runs kernels on the CPU, refuses what a chip would, and models time."""

from nkilib.sim.errors import SimulationError
from nkilib.sim.modules import install
from nkilib.sim.reports import SimulationWarning
from nkilib.sim.run import simulate_kernel
from nkilib.sim.timing import Profile, profile

__all__ = [
    "Profile",
    "SimulationError",
    "SimulationWarning",
    "install",
    "profile",
    "simulate_kernel",
]
