"""Which of a kernel's results are arguments that it updated in place.

A kernel says so by returning the very tensor it was given (rule O2). On a device that identity
is lost: the caller gets a new array. So it is read from the kernel's ``return`` statements,
following calls to other top-level functions, which the compiler's Python subset keeps simple.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from nkilib.errors import BackendError

# One way for a function to return: for each result, the parameter that it is, or None.
_Results = tuple[str | None, ...]


def kernel_function(kernel: Any) -> Callable[..., Any]:
    """The plain function inside a kernel, however many times ``nki.jit`` has wrapped it."""
    while inner := getattr(kernel, "__wrapped__", None) or getattr(kernel, "func", None):
        kernel = inner
    return kernel


def returned_parameters(function: Callable[..., Any], count: int) -> _Results:
    """For each of the ``count`` results of a call, the parameter that it is, or None."""
    ways = {way for way in _ways_to_return(function) if len(way) == count}
    if len(ways) > 1:
        raise BackendError(
            f"cannot tell which arguments {function.__name__} updates in place: its return "
            "statements disagree; return the same arguments in the same positions on every path"
        )
    return ways.pop() if ways else (None,) * count


@functools.cache
def _ways_to_return(function: Callable[..., Any]) -> frozenset[_Results]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError) as error:
        raise BackendError(f"the SDK needs the source of {function!r}: put it in a file") from error
    parameters = inspect.signature(function).parameters
    ways: set[_Results] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Return) and node.value is not None:
            for way in _results_of(node.value, function):
                ways.add(tuple(name if name in parameters else None for name in way))
    return frozenset(ways)


def _results_of(value: ast.expr, function: Callable[..., Any]) -> list[_Results]:
    if isinstance(value, ast.IfExp):
        return _results_of(value.body, function) + _results_of(value.orelse, function)
    if isinstance(value, ast.Tuple | ast.List):
        return [tuple(_name(item) for item in value.elts)]
    if isinstance(value, ast.Call):
        callee = kernel_function(_global(value.func, function))
        if inspect.isfunction(callee) and callee is not function and not _is_nki(callee):
            passed = dict(zip(inspect.signature(callee).parameters, value.args, strict=False))
            passed |= {keyword.arg: keyword.value for keyword in value.keywords if keyword.arg}
            return [
                tuple(_name(passed.get(name or "")) for name in way)
                for way in _ways_to_return(callee)
            ]
    return [(_name(value),)]


def _name(node: ast.expr | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _global(node: ast.expr, function: Callable[..., Any]) -> Any:
    """The object that ``name`` or ``module.name`` stands for in a function, or None."""
    if isinstance(node, ast.Attribute):
        return getattr(_global(node.value, function), node.attr, None)
    return function.__globals__.get(_name(node) or "")


def _is_nki(function: Callable[..., Any]) -> bool:
    return function.__module__.partition(".")[0] == "nki"
