"""Runs a kernel: one launch from arguments to results, with the checks that need all of it."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nkilib._backend.nki_versions import get_nki_version
from nkilib.errors import ConfigError
from nkilib.sim.arguments import Arguments
from nkilib.sim.core import Core, ValuesNeeded
from nkilib.sim.errors import Source, enter_kernel, strict_violation, violation
from nkilib.sim.function import KernelFunction
from nkilib.sim.language.maths import _assign
from nkilib.sim.launch import LaunchState
from nkilib.sim.liveness import check_capacity
from nkilib.sim.rebind import for_simulator
from nkilib.sim.trace import Trace
from nkilib.targets import CORES_VARIABLE, Target, get_target

STRICT_VARIABLE = "NKILIB_SIM_STRICT"


def simulate_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `kernel` or `kernel[2]` on the CPU and return what it returns.

    Tensors are NumPy arrays or CPU torch tensors, and those the kernel writes are updated in
    place. NEURON_PLATFORM_TARGET_OVERRIDE names the chip (trn1 when unset). Raises
    `SimulationError` for what that chip or its compiler would refuse.
    """
    return trace_kernel(kernel, args, kwargs)[0]


def simulate(kernel: Any) -> Callable[..., Any]:
    """`nki.simulate`: a function that runs the kernel on the simulator."""
    return lambda *args, **kwargs: simulate_kernel(kernel, *args, **kwargs)


def trace_kernel(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    target: Target | None = None,
    compute: bool = True,
) -> tuple[Any, Trace]:
    """Run a kernel, and return its result and the instructions that it executed.

    With `compute=False` the rules and the trace are the same, but only values that may decide an
    address or a loop bound are computed. Arguments stay unchanged, and new outputs are
    placeholders of the right shape and dtype.
    """
    kernel, args, kwargs = for_simulator(kernel, args, kwargs)
    target = target or get_target()
    try:
        return _run(kernel, args, kwargs, target, compute=compute, copies=False)
    except ValuesNeeded:
        return _run(kernel, args, kwargs, target, compute=True, copies=True)


def _strict() -> bool:
    value = os.environ.get(STRICT_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ConfigError(f"{STRICT_VARIABLE} is {value!r}; use 1 or 0")
    return value == "1"


def _run(
    kernel: KernelFunction,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: Target,
    *,
    compute: bool,
    copies: bool,
) -> tuple[Any, Trace]:
    code = getattr(inspect.unwrap(kernel.func), "__code__", None)
    source = (code.co_filename, code.co_firstlineno) if code else (repr(kernel.func), 0)
    launch = LaunchState(
        target, kernel.lnc, get_nki_version(), _assign, strict=_strict(), compute=compute
    )
    _check_launch(kernel, launch, source)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    # Positional arguments go by name too, for the sake of error messages.
    names = [
        parameters[n] if n < len(parameters) and parameters[n] not in kwargs else f"argument {n}"
        for n in range(len(args))
    ]
    arguments = Arguments(launch, {**dict(zip(names, args, strict=True)), **kwargs}, source, copies)

    def program() -> Any:
        values = arguments.for_core()
        positional = [values.pop(name) for name in names]
        return enter_kernel(kernel.func, positional, values)

    cores, results = launch.run(program)
    for core in cores:
        check_capacity(core.instructions, target, launch.strict)
    if len(cores) > 1:
        _check_cores_agree(launch, cores, source)
    return arguments.results(results), Trace(target, [core.instructions for core in cores])


def _check_launch(kernel: KernelFunction, launch: LaunchState, source: Source) -> None:
    if kernel.lnc > launch.target.max_cores:
        raise violation(
            "O4",
            f"kernel[{kernel.lnc}] needs trn2 or later; {launch.target.name} launches one core",
            source,
        )
    if not launch.strict:
        return
    configured = os.environ.get(CORES_VARIABLE)
    if configured and configured != str(kernel.lnc):
        raise strict_violation(
            "O4", f"kernel[{kernel.lnc}] does not match {CORES_VARIABLE}={configured}", source
        )
    if kernel.options:
        raise strict_violation("P7", f"nki.jit is given {', '.join(kernel.options)}", source)


def _check_cores_agree(launch: LaunchState, cores: list[Core], source: Source) -> None:
    first, second = ([count for count, _ in core.trip_counts] for core in cores)
    if first != second:
        loops = cores[0].trip_counts or cores[1].trip_counts
        raise violation(
            "O5",
            f"dynamic loops must run alike on both cores, but run {first} and {second} times",
            loops[0][1],
        )
    if any(launch.mailboxes.values()):
        raise violation("I20", "one core sends a tile that the other never receives", source)
    for storage in launch.shared_storages:
        launch.order(storage)
