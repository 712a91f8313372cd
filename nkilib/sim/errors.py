"""The simulator's error, which finds the kernel line that caused it."""

import os
import sys
from collections.abc import Callable
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from nkilib.errors import NkilibError

_SIMULATOR_DIRECTORY = os.path.dirname(__file__) + os.sep
_MAX_REMEMBERED_STACKS = 2**13
Source = tuple[str, int]
# By the code id and bytecode position of each frame. Holding the code keeps its id unique.
_stacks: dict[tuple[int, ...], tuple[Source, list[CodeType]]] = {}


class SimulationError(NkilibError):
    """A kernel did something that the chip or the compiler refuses.

    `rule` is an id from docs/rules.md, and `source` the kernel's (file, line). The message also
    lists the calls that led to that line.
    """

    def __init__(self, message: str, rule: str = "", source: Source | None = None) -> None:
        super().__init__(message)
        self.rule = rule
        self.source = source


class _Line(tuple[str, int]):
    """A `Source` that knows the lines through which the kernel reached it, innermost first."""

    callers: tuple[str, ...] = ()


def enter_kernel(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a kernel. This frame marks where its call stacks begin."""
    return function(*args, **kwargs)


def kernel_line() -> Source:
    """The innermost line on the stack that is not the simulator's own."""
    # Line numbers are slow to find and every instruction asks, so each stack is described once.
    innermost = sys._getframe(2)
    frame: FrameType | None = innermost
    entry = enter_kernel.__code__
    positions: list[int] = []
    while frame is not None and (code := frame.f_code) is not entry:
        positions += (id(code), frame.f_lasti)
        frame = frame.f_back
    stack = tuple(positions)
    known = _stacks.get(stack)
    if known is None:
        if len(_stacks) >= _MAX_REMEMBERED_STACKS:
            _stacks.clear()
        known = _stacks[stack] = _describe(innermost, frame)
    return known[0]


def _describe(innermost: FrameType, entry: FrameType | None) -> tuple[Source, list[CodeType]]:
    frames = list(takewhile(lambda pair: pair[0] is not entry, walk_stack(innermost)))
    calls = [(frame.f_code, number) for frame, number in frames]
    own = [call for call in calls if not call[0].co_filename.startswith(_SIMULATOR_DIRECTORY)]
    (code, number), *callers = own or calls
    line = _Line((code.co_filename, number))
    if entry is not None:
        line.callers = tuple(f"{c.co_filename}:{n} in {c.co_name}" for c, n in callers)
    return line, [code for code, _ in calls]


def _called_name() -> str:
    """The simulator function that the kernel's line called."""
    frame, name = sys._getframe(1), ""
    while frame.f_code.co_filename.startswith(_SIMULATOR_DIRECTORY) and frame.f_back:
        name, frame = frame.f_code.co_name, frame.f_back
    return "" if name.startswith("_") else name


def _callers(source: Source) -> str:
    return "".join(f"\n  called from {caller}" for caller in getattr(source, "callers", ()))


def at_kernel_line(message: str) -> tuple[Source, str]:
    """The line being executed, and the message headed by the function that the line called."""
    source, name = kernel_line(), _called_name()
    return source, f"{name}: {message}" if name and not message.startswith(f"{name} ") else message


def describe(rule: str, message: str, source: Source) -> str:
    return f"{message} [rule {rule}]{_callers(source)}"


def violation(
    rule: str, message: str, source: Source | None = None, other: Source | None = None
) -> SimulationError:
    """The error for a broken rule, at `source` or else at the line being executed.

    `other` is a second line that the message names.
    """
    if source is None:
        source, message = at_kernel_line(message)
    text = f"{source[0]}:{source[1]}: {describe(rule, message, source)}"
    if other is not None and _callers(other):
        text += f"\n{other[0]}:{other[1]} was{_callers(other)}"
    return SimulationError(text, rule, (source[0], source[1]))


def strict_violation(rule: str, message: str, source: Source | None = None) -> SimulationError:
    """As `violation`, for what only strict mode refuses."""
    return violation(rule, f"{message} (refused under NKILIB_SIM_STRICT=1)", source)


def unsupported(what: str) -> SimulationError:
    return violation("S2", f"{what} is not implemented by this simulator")
