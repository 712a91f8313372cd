"""Which simulated core the calling thread is."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from nkilib.errors import BackendError

if TYPE_CHECKING:
    from nkilib.sim.core import Core

running: ContextVar[Core | None] = ContextVar("nkilib_running_core", default=None)


def current_core() -> Core:
    core = running.get()
    if core is None:
        raise BackendError(
            "NKI instructions run only inside a kernel; "
            "launch it with nkilib.sim.simulate_kernel(kernel, ...)"
        )
    return core
