"""The simulator's error, which finds the kernel line that caused it."""

import os
import sys

from nkilib.errors import NkilibError

_SIMULATOR_DIRECTORY = os.path.dirname(__file__) + os.sep
Source = tuple[str, int]


class SimulationError(NkilibError):
    """A kernel did something that the chip or the compiler refuses.

    `rule` is an id from docs/rules.md, and `source` the kernel's (file, line).
    """

    def __init__(self, message: str, rule: str = "", source: Source | None = None) -> None:
        super().__init__(message)
        self.rule = rule
        self.source = source


def kernel_line() -> Source:
    """The innermost line on the stack that is not the simulator's own."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_SIMULATOR_DIRECTORY) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _called_name() -> str:
    """The simulator function that the kernel's line called."""
    frame, name = sys._getframe(1), ""
    while frame.f_code.co_filename.startswith(_SIMULATOR_DIRECTORY) and frame.f_back:
        name, frame = frame.f_code.co_name, frame.f_back
    return "" if name.startswith("_") else f"{name}: "


def violation(rule: str, message: str, source: Source | None = None) -> SimulationError:
    """The error for a broken rule, at `source` or else at the line being executed."""
    if source is None:
        source, message = kernel_line(), _called_name() + message
    return SimulationError(f"{source[0]}:{source[1]}: {message} [rule {rule}]", rule, source)


def strict_violation(rule: str, message: str, source: Source | None = None) -> SimulationError:
    """As `violation`, for what only strict mode refuses."""
    return violation(rule, f"{message} (refused under NKILIB_SIM_STRICT=1)", source)


def unsupported(what: str) -> SimulationError:
    return violation("S2", f"{what} is not implemented by this simulator")
