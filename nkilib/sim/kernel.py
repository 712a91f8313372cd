"""`nki.jit` and the object it returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from nkilib.errors import BackendError, ConfigError
from nkilib.sim.context import running
from nkilib.targets import SIMULATOR_VARIABLE


class Kernel:
    """A kernel function and its core count: `kernel[2]` runs on two cores."""

    def __init__(self, func: Callable[..., Any], lnc: int = 1, options: Any = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc
        self.options: dict[str, Any] = options or {}

    def __repr__(self) -> str:
        return f"<NKI kernel {self.func.__name__}[{self.lnc}]>"

    def __getitem__(self, lnc: Any) -> Kernel:
        if isinstance(lnc, tuple) and len(lnc) == 1:
            (lnc,) = lnc
        if isinstance(lnc, bool) or lnc not in (1, 2):
            raise ConfigError(f"a kernel runs on 1 or 2 cores, not {lnc!r}")
        return Kernel(self.func, int(lnc), self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.get() is not None:  # a call from another kernel is inlined
            return self.func(*args, **kwargs)
        if os.environ.get(SIMULATOR_VARIABLE) != "1":
            raise BackendError(
                f"{self.func.__name__} cannot run on a device, because `nki` here is nkilib's "
                f"simulator and not the Neuron SDK; set {SIMULATOR_VARIABLE}=1 or call "
                "nkilib.sim.simulate_kernel(kernel, ...) to run it on the CPU"
            )
        from nkilib.sim.run import simulate_kernel  # which itself unwraps kernels

        return simulate_kernel(self, *args, **kwargs)


def jit(fn: Any = None, **kwargs: Any) -> Any:
    """Mark a function as a kernel. Works bare, called, and on what is already a kernel."""
    if fn is None:
        return functools.partial(jit, **kwargs)
    if isinstance(fn, Kernel):
        return Kernel(fn.func, fn.lnc, {**fn.options, **kwargs})
    if not callable(fn):
        raise ConfigError(f"nki.jit takes a function, not {fn!r}")
    return Kernel(fn, 1, kwargs)
