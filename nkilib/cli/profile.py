"""``nkilib profile``: model one launch, say where its time goes and write its timeline."""

import argparse
import inspect
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from nkilib._host.files import write_file
from nkilib.cli import options
from nkilib.errors import ConfigError
from nkilib.launch import Launcher
from nkilib.sim import install
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import Chip, get_chip, perfetto_trace, replay, report, timeline_svg
from nkilib.sim.timing.steps import SEQUENCERS
from nkilib.workload import HEADLINE, build_arguments, placeholder_arguments

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # kernel, args, kwargs

_USER_MODULE = "nkilib_profiled"
_VARIANTS = {
    "in_order": (Chip.in_order, "hold every engine to strict program order"),
    "double_latencies": (Chip.with_doubled_latencies, "double every undocumented delay"),
    "half_dma": (Chip.with_half_dma_rate, "halve the rate of DMA and HBM"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "launch",
        nargs="?",
        metavar="FILE.py:FUNCTION",
        help="a function that returns (kernel, args, kwargs); give kernel[2] for two cores "
        "(default: the kernel that a layer would use for the shape below)",
    )
    parser.add_argument("--timing-only", action="store_true", help="skip the arithmetic")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("nkilib-profile"),
        metavar="DIR",
        help="where trace.json and timeline.svg go (default: %(default)s)",
    )
    parser.add_argument(
        "--waits", choices=SEQUENCERS, default="tensor", help="whose idle time to explain"
    )
    parser.add_argument(
        "--top", type=int, default=8, metavar="N", help="lines in each list (default: 8)"
    )
    group = parser.add_argument_group("model variants")
    for name, (_, meaning) in _VARIANTS.items():
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=meaning)
    options.add_chip_options(parser)
    options.add_shape_options(parser, HEADLINE)


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise ConfigError(f"--top is {args.top}; use 1 or more")
    if args.output.exists() and not args.output.is_dir():
        raise ConfigError(f"--output {args.output} is a file; name a directory")
    launcher = options.simulator_from(args)
    title, trace = (_trace_users if args.launch else _trace_layer)(args, launcher)
    chip = get_chip(launcher.target)
    for name, (derive, meaning) in _VARIANTS.items():
        if getattr(args, name):
            chip = derive(chip)
            print(f"Variant: {meaning}")
    profile = replay(trace, chip)
    print(report(profile, engine=args.waits, top=args.top))

    args.output.mkdir(parents=True, exist_ok=True)
    trace_path, picture_path = args.output / "trace.json", args.output / "timeline.svg"
    write_file(trace_path, json.dumps(perfetto_trace(profile)))
    write_file(picture_path, timeline_svg(profile, title))
    print(f"\nWrote {picture_path} and {trace_path}, which https://ui.perfetto.dev opens.")
    return 0


def _trace_layer(args: argparse.Namespace, launcher: Launcher) -> tuple[str, Any]:
    # Imported late, so that a user's own kernel is profiled without loading ours.
    from nkilib.cli.calls import layer_calls, some_sequences

    workload = options.workload_from(args)

    def attempt(kernel: Any, rows: slice, compute: bool = False) -> Any:
        build = build_arguments if compute else placeholder_arguments
        call = (kernel[launcher.cores], (), build(some_sequences(workload, rows)))
        return trace_kernel(*call, target=launcher.target, compute=compute)[1]

    # Without arithmetic first, so that a refusal does not wait for the inputs.
    kernel, rows, trace = next(layer_calls(workload, attempt))
    title = f"{kernel.__name__}\n{options.describe_workload(workload)}"
    if rows.stop < workload.batch:
        title += f"\nA layer splits this batch. This is its first call, of {rows.stop} sequences."
    print(title, flush=True)
    return kernel.__name__, trace if args.timing_only else attempt(kernel, rows, compute=True)


def _trace_users(args: argparse.Namespace, launcher: Launcher) -> tuple[str, Any]:
    call = _users_call(args)
    print(args.launch, flush=True)
    try:
        _, trace = trace_kernel(*call, target=launcher.target, compute=not args.timing_only)
    except AssertionError as assertion:
        if not assertion.args:
            raise
        raise ConfigError(str(assertion)) from assertion  # here the user chose every argument
    return args.launch, trace


def _import_file(path: Path) -> ModuleType:
    install()
    sys.path.insert(0, str(path.parent))  # so that it finds its neighbours, as a script does
    module = sys.modules[_USER_MODULE] = ModuleType(_USER_MODULE)
    module.__file__ = str(path)
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{path} is not Python source: {error}") from None
    exec(code, vars(module))
    return module


def _users_call(args: argparse.Namespace) -> Call:
    if args.cores is not None or options.workload_from(args) != HEADLINE:
        raise ConfigError(
            f"--cores and the shape flags describe our kernels; set them inside {args.launch}"
        )
    file, _, name = args.launch.rpartition(":")
    if not file or not name:
        raise ConfigError(f"{args.launch!r} names no function; write FILE.py:FUNCTION")
    if not Path(file).is_file():
        raise ConfigError(f"{file} is not a file")
    function = getattr(_import_file(Path(file).resolve()), name, None)
    if not callable(function):
        raise ConfigError(f"{file} has no function {name}")
    expected = f"{args.launch} must take no arguments and return (kernel, args, kwargs)"
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise ConfigError(expected) from None
    match function():
        case (kernel, [*positional], dict(keywords)) if callable(kernel):
            return kernel, tuple(positional), keywords
    raise ConfigError(expected)
