"""``nkilib doctor``: what is installed, what a launch would use, and what is missing."""

import argparse
import importlib
import inspect
import os
import platform
import sys
from collections.abc import Callable

import nkilib
from nkilib import _overlay
from nkilib._backend import host_launch, sdk
from nkilib._backend.inplace import kernel_function
from nkilib._backend.nki_versions import get_nki_version
from nkilib._backend.stacks import get_stack
from nkilib.errors import BackendError
from nkilib.launch import BACKENDS, Launcher, resolve

_KERNEL_MODULE = "nkilib.experimental.attention.swa_fused_cte"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require",
        choices=BACKENDS,
        metavar="BACKEND",
        help=f"first fail unless this back end can run here: {', '.join(BACKENDS)}",
    )


def run(args: argparse.Namespace) -> int:
    if args.require:
        resolve(args.require)
    rows = {
        "swa-fused-nki": f"{nkilib.__version__} in {_overlay.OUR_FOLDER}",
        "Python": f"{platform.python_version()} at {sys.executable}",
        "Neuron SDK": _or_problem(_sdk_status),
        **{f"  {name}": found or "not installed" for name, found in sdk.versions().items()},
        "  nkilib": ", ".join(nkilib.__path__[1:]) or "not installed",
        "Compiler": _or_problem(sdk.compiler_path),
        "Extra for this machine": _or_problem(_stack),
        "Checks follow": _or_problem(lambda: f"NKI {get_nki_version()}"),
        "Instance type": sdk.instance_type() or "unknown",
        "Devices": ", ".join(sdk.devices()) or "none",
        "Default back end": _or_problem(lambda: resolve().backend),
        "Target": _or_problem(lambda: _launcher().target.name),
        "Cores per launch": _or_problem(lambda: str(_launcher().cores)),
        "Launches from the host": _or_problem(_host_launches),
        "Compiler flags": _or_problem(_compiler_flags),
        "swa_fused_cte": _or_problem(_kernel_owner),
    }
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:<{width}}  {value}".replace("\n", "\n" + " " * (width + 2)))
    if not args.require and _has_nki():  # no SDK is no fault, but an unusable one is
        sdk.require_sdk()
        sdk.compiler_path()
    return 0


def _has_nki() -> bool:
    version = sdk.versions()["nki"]
    return version is not None and not sdk.is_placeholder(version)


def _or_problem(describe: Callable[[], str]) -> str:
    """A row's text. This command is run when things are broken, so any failure is a finding."""
    try:
        return describe()
    except Exception as error:
        return f"unavailable: {' '.join(str(error).split())}"


def _sdk_status() -> str:
    sdk.require_sdk()
    return "installed"


def _stack() -> str:
    stack = get_stack()
    return f"{stack.extra} (Neuron {stack.nki.neuron}): {' '.join(stack.requirements)}"


def _host_launches() -> str:
    if host_launch.compiles_once():
        return "on a device, compiled once for each shape, through torch-neuronx"
    return "on a device, compiled every time, without torch-neuronx"


def _launcher() -> Launcher:
    """What a launch would use; where there is no default back end, what a simulation would."""
    try:
        return resolve()
    except BackendError:
        if sdk.devices():
            raise
        return resolve("simulator")


def _compiler_flags() -> str:
    if _launcher().target.generation >= 4:
        return f"none; this chip has float8_e4m3fn, so never pass\n{sdk.E4M3FN_FLAG}"
    state = "is" if sdk.E4M3FN_FLAG in os.environ.get("NEURON_CC_FLAGS", "") else "is not"
    return (
        "none for host arrays; a torch.float8_e4m3fn tensor on the device needs (rule F4)\n"
        f"{sdk.E4M3FN_FLAG}\n"
        f"which {state} in NEURON_CC_FLAGS; NxD Inference also needs UNSAFE_FP8FNCAST=1"
    )


def _kernel_owner() -> str:
    kernel = importlib.import_module(_KERNEL_MODULE).swa_fused_cte
    path = os.path.abspath(inspect.getfile(kernel_function(kernel)))
    switch = _overlay.FORCE_BUNDLED_VARIABLE
    if not path.startswith(_overlay.OUR_FOLDER + os.sep):
        return f"the SDK's ({switch} is set), from {path}"
    note = f" ({switch} is set, but the SDK has none)" if _overlay.force_bundled() else ""
    return f"ours{note}, from {path}"
