"""The `nki` package as the simulator provides it."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nkilib.sim import collectives, isa, language
from nkilib.sim.kernel import jit
from nkilib.sim.run import simulate, simulate_kernel
from nkilib.sim.tensor import NkiTensor

NKI_VERSION = "0.6.0"
_ENUMS = ("engine", "reduce_cmd", "dge_mode", "oob_mode", "matmul_perf_mode", "dma_engine")
_displaced: dict[str, ModuleType] = {}  # the SDK's modules, if `install` took their place


class _Annotation:
    """`nki.typing.tensor`, with or without a [shape]. Annotations change nothing at run time."""

    def __class_getitem__(cls, shape: Any) -> type:
        return cls


def _exports(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


@cache
def simulated_modules() -> dict[str, ModuleType]:
    contents = {
        "nki": {
            "jit": jit,
            "simulate": simulate,
        },
        "nki.isa": _exports(isa),
        "nki.isa.constants": {name: getattr(isa, name) for name in (*_ENUMS, "nc_version")},
        "nki.language": language.exports(),
        "nki.collectives": collectives.exports(),
        "nki.typing": {"tensor": _Annotation, "mutable_tensor": _Annotation},
    }
    # Names outside 0.6's reference that AWS's own code uses, mostly in annotations.
    undocumented: dict[str, dict[str, Any]] = {
        "nki": {"simulate_kernel": simulate_kernel, "dtype": str, "__version__": NKI_VERSION},
        "nki.language": {"tensor": NkiTensor, "dtype": str},
    }
    modules: dict[str, ModuleType] = {}
    for name, members in contents.items():
        module = modules[name] = ModuleType(name, f"`{name}` on nkilib's simulator.")
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        vars(module).update(members, __all__=sorted(members), **undocumented.get(name, {}))
        vars(module).update(__path__=[], __nkilib_simulator__=True)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


def sdk_was_imported() -> bool:
    """Whether some kernel may be bound to an `nki` that is not ours."""
    return bool(_displaced) or sys.modules.get("nki") not in (None, simulated_modules()["nki"])


def install() -> None:
    """Make `import nki` resolve to the simulator for the rest of this process.

    This hides an installed SDK from later imports, so nothing in nkilib calls it when there is one.
    """
    ours = simulated_modules()
    for name in [name for name in sys.modules if name.partition(".")[0] == "nki"]:
        if sys.modules[name] is not ours.get(name):
            _displaced[name] = sys.modules.pop(name)
    sys.modules.update(ours)
