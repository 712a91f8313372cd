"""`nki.jit` and the object it returns."""

import os
from typing import Any

from nkilib.errors import BackendError
from nkilib.sim.context import running
from nkilib.sim.function import KernelFunction
from nkilib.sim.run import simulate_kernel
from nkilib.targets import SIMULATOR_VARIABLE


class Kernel(KernelFunction):
    """A kernel that the host can also call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.get() is not None:
            return self.func(*args, **kwargs)
        if os.environ.get(SIMULATOR_VARIABLE) != "1":
            raise BackendError(
                f"{self.func.__name__} cannot run on a device, because `nki` here is nkilib's "
                f"simulator and not the Neuron SDK; set {SIMULATOR_VARIABLE}=1 or call "
                "nkilib.sim.simulate_kernel(kernel, ...) to run it on the CPU"
            )
        return simulate_kernel(self, *args, **kwargs)


def jit(fn: Any = None, **kwargs: Any) -> Any:
    """Mark a function as a kernel. Works bare, called, and on what is already a kernel."""
    return Kernel.jit(fn, **kwargs)
