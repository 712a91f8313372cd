"""Share the name ``nkilib`` with the package that the Neuron SDK installs under it.

Ours is the package that ``import nkilib`` loads, and the SDK's lies beneath it:

- a module that only one side has comes from that side;
- a package that both have runs both ``__init__`` files and searches both folders;
- any other clash goes to ours, or to the SDK's under ``NKILIB_FORCE_BUNDLED_LIBRARY``.

Without an SDK nothing is hooked. This file must keep its name and place: installed wheels
recognise a copy of ours by it.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

FORCE_BUNDLED_VARIABLE = "NKILIB_FORCE_BUNDLED_LIBRARY"
OUR_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "nkilib"


def force_bundled() -> bool:
    """Whether AWS's switch is on. These are the values that the SDK accepts."""
    return os.environ.get(FORCE_BUNDLED_VARIABLE, "").lower() in ("1", "true", "yes", "on")


def import_ours(name: str) -> ModuleType:
    """Our module of this name. If the switch has given the name to the SDK, ours takes another."""
    module = importlib.import_module(name)
    ours = _find_ours(name)
    if ours is None or os.path.samefile(str(ours.origin), str(module.__file__)):
        return module
    parent, _, leaf = name.rpartition(".")
    alias = f"{parent}._our_{leaf}"
    if alias not in sys.modules:
        loader = SourceFileLoader(alias, str(ours.origin))
        spec = importlib.util.spec_from_loader(alias, loader)
        assert spec is not None
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[alias])
    return sys.modules[alias]


def attach_sdk(namespace: dict) -> None:
    """Make the SDK's ``nkilib``, if there is one, part of the package with these globals."""
    if namespace["__name__"] != _PACKAGE:
        return
    others = [entry for entry in sys.path if not _holds_our_package(entry)]
    theirs = PathFinder.find_spec(_PACKAGE, others)
    if theirs is None or not theirs.submodule_search_locations:
        return
    if _OverlayFinder not in sys.meta_path:
        sys.meta_path.insert(0, _OverlayFinder)

    # The SDK's __init__ imports everything on __path__, so it must see its own folder alone.
    package = sys.modules[_PACKAGE]
    package.__path__ = _folders(theirs, others)
    _run_their_init(theirs, package)
    if sys.modules[_PACKAGE] is not package:
        _adopt_standalone(package)
    package.__path__ = [OUR_FOLDER, *package.__path__]


def _holds_our_package(entry: str) -> bool:
    return os.path.isfile(os.path.join(entry, _PACKAGE, os.path.basename(__file__)))


def _folders(spec: ModuleSpec, searched: Sequence[str]) -> list[str]:
    """A package's folders. A namespace package's own list would recompute itself to hold ours."""
    if spec.origin is not None:
        return list(spec.submodule_search_locations or ())
    candidates = [os.path.join(entry, spec.name.rpartition(".")[2]) for entry in searched]
    return [folder for folder in candidates if os.path.isdir(folder)]


def _run_their_init(theirs: ModuleSpec, package: ModuleType) -> None:
    if theirs.loader is None or theirs.origin is None:
        return
    ours = package.__file__, package.__doc__
    package.__file__ = theirs.origin
    try:
        theirs.loader.exec_module(package)
    finally:
        package.__file__, package.__doc__ = ours


def _adopt_standalone(package: ModuleType) -> None:
    """The SDK has swapped ``nkilib`` for AWS's ``nkilib_src.nkilib``: put that beneath ours."""
    standalone = sys.modules[_PACKAGE]
    sys.modules[_PACKAGE] = package
    package.__path__ = list(standalone.__path__)
    for name, module in list(sys.modules.items()):
        top, _, rest = name.partition(".")
        is_alias = top == _PACKAGE and getattr(module, "__name__", name) != name
        if is_alias and _find_ours(f"{_PACKAGE}.{rest.partition('.')[0]}"):
            del sys.modules[name]  # it would hide the package that both sides share
    for name, value in vars(standalone).items():
        if not name.startswith("_") and not _find_ours(f"{_PACKAGE}.{name}"):
            setattr(package, name, value)


def _our_parent_folder(name: str) -> str:
    return os.path.join(OUR_FOLDER, *name.split(".")[1:-1])


def _find_ours(name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, [_our_parent_folder(name)])
    return spec if spec is not None and spec.origin is not None else None


class _OverlayFinder:
    """Finds the ``nkilib.*`` modules that we have; the SDK's others are on ``__path__``."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        ours = _find_ours(name) if name.startswith(f"{_PACKAGE}.") else None
        if ours is None:
            return None
        others = [entry for entry in path or () if entry != _our_parent_folder(name)]
        theirs = PathFinder.find_spec(name, others)
        if theirs is None:
            return ours
        if ours.submodule_search_locations and theirs.submodule_search_locations is not None:
            ours.submodule_search_locations += _folders(theirs, others)
            ours.loader = _SharedPackageLoader(name, str(ours.origin), theirs)
            return ours
        return theirs if force_bundled() and theirs.origin is not None else ours


class _SharedPackageLoader(SourceFileLoader):
    """Runs both sides' ``__init__`` in one module, so that it offers the names of both."""

    def __init__(self, name: str, path: str, theirs: ModuleSpec) -> None:
        super().__init__(name, path)
        self._theirs = theirs

    def exec_module(self, module: ModuleType) -> None:
        # Ours goes first: theirs may import a module of ours, which needs ours to have run.
        super().exec_module(module)
        ours = dict(vars(module))
        _run_their_init(self._theirs, module)
        exports = [*getattr(module, "__all__", []), *ours.get("__all__", [])]
        vars(module).update(ours)
        if exports:
            vars(module)["__all__"] = list(dict.fromkeys(exports))
