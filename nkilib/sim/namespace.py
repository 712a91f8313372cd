"""The `nki` package's modules, apart from the functions that launch a kernel."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nkilib.sim import collectives, isa, language
from nkilib.sim.tensor import NkiTensor

_ENUMS = ("engine", "reduce_cmd", "dge_mode", "oob_mode", "matmul_perf_mode", "dma_engine")
displaced: dict[str, ModuleType] = {}  # the SDK's modules, if `install` took their place


class _Annotation:
    """`nki.typing.tensor`, with or without a [shape]. Annotations change nothing at run time."""

    def __class_getitem__(cls, shape: Any) -> type:
        return cls


def _module(name: str, members: dict[str, Any], **undocumented: Any) -> ModuleType:
    """`undocumented` are names outside 0.6's reference that AWS's own code uses."""
    module = ModuleType(name, f"`{name}` on nkilib's simulator.")
    module.__spec__ = ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __all__=sorted(members), **undocumented)
    vars(module).update(__path__=[], __nkilib_simulator__=True)
    return module


@cache
def _submodules() -> tuple[ModuleType, ...]:
    enums = {name: getattr(isa, name) for name in (*_ENUMS, "nc_version")}
    constants = _module("nki.isa.constants", enums)
    instructions = {name: getattr(isa, name) for name in isa.__all__}
    return (
        _module("nki.isa", instructions, constants=constants),
        constants,
        _module("nki.language", language.exports(), tensor=NkiTensor, dtype=str),
        _module("nki.collectives", collectives.exports()),
        _module("nki.typing", {"tensor": _Annotation, "mutable_tensor": _Annotation}),
    )


def package(members: dict[str, Any], **undocumented: Any) -> dict[str, ModuleType]:
    """A new `nki` module with these members, and the submodules that all share, by name."""
    below = {module.__name__: module for module in _submodules()}
    children = {name[len("nki.") :]: below[name] for name in below if name.count(".") == 1}
    root = _module("nki", members, dtype=str, **children, **undocumented)
    return {"nki": root, **below}


def sdk_was_imported() -> bool:
    """Whether some kernel may be bound to an `nki` that is not ours."""
    imported = sys.modules.get("nki")
    return bool(displaced) or not (imported is None or "__nkilib_simulator__" in vars(imported))
