"""Lets a kernel that was imported against AWS's SDK run on this simulator.

The kernel and all it reaches are cloned with `nki` names pointing here. Nothing of the SDK's, and
nothing of the kernel's own modules, is modified.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from types import CellType, FunctionType, ModuleType
from typing import Any

from nkilib.errors import ConfigError
from nkilib.sim.constants import NKIObject
from nkilib.sim.function import KernelFunction
from nkilib.sim.namespace import package, sdk_was_imported

_LEFT_ALONE = sys.stdlib_module_names - {"__main__"} | {"numpy", "ml_dtypes", "torch"}


def for_simulator(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[KernelFunction, Sequence[Any], Mapping[str, Any]]:
    if sdk_was_imported():
        translate = _Translator(package({"jit": KernelFunction.jit}))
        kernel, args, kwargs = translate(kernel), translate(tuple(args)), translate(dict(kwargs))
    if not callable(kernel):
        raise ConfigError(f"expected a kernel or kernel[2], got {kernel!r}")
    return KernelFunction.jit(kernel), args, kwargs


def _root(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def _is_users(module_name: str) -> bool:
    return _root(module_name) not in _LEFT_ALONE and not module_name.startswith("nkilib.sim.")


class _Globals(dict[str, Any]):
    """A module's globals, translated as they are looked up."""

    def __init__(self, original: dict[str, Any], translate: "_Translator") -> None:
        super().__init__({k: original[k] for k in ("__name__", "__builtins__") if k in original})
        self._original = original
        self._translate = translate

    def __missing__(self, name: str) -> Any:
        value = self[name] = self._translate(self._original[name])
        return value


class _Module:
    """One of the kernel's own modules, translated as its attributes are looked up."""

    def __init__(self, module: ModuleType, translate: "_Translator") -> None:
        self.__lookup = lambda name: translate(getattr(module, name))

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = self.__lookup(name)
        return value


class _Translator:
    def __init__(self, simulated: dict[str, ModuleType]) -> None:
        self._simulated = simulated
        self._done: dict[int, tuple[Any, Any]] = {}  # holds the original, to keep its id unique
        self._globals: dict[int, _Globals] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = (value, value)  # what a cycle back to it gets
            self._done[id(value)] = (value, self._translate(value))
        return self._done[id(value)][1]

    def _counterpart(self, value: Any) -> Any:
        """Our function or class of the same name as one of the SDK's."""
        order = ["nki.language", "nki.isa", "nki", "nki.collectives"]
        for name in order:  # by identity first: nl.dropout and nisa.dropout share a name
            for public, member in vars(sys.modules.get(name, self)).items():
                if member is value and hasattr(self._simulated[name], public):
                    return getattr(self._simulated[name], public)
        for name in order:
            if hasattr(self._simulated[name], getattr(value, "__name__", "")):
                return getattr(self._simulated[name], value.__name__)
        return value

    def _translate(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if _root(value.__name__) == "nki":
                return self._simulated.get(value.__name__, value)
            return _Module(value, self) if _is_users(value.__name__) else value
        if type(value) in (tuple, list):
            return type(value)(map(self, value))
        if type(value) is dict:
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self(value.__func__))
        if isinstance(value, property):
            return property(self(value.fget), self(value.fset))
        if isinstance(value, FunctionType | type):
            if _root(value.__module__) == "nki":
                return self._counterpart(value)
            if not _is_users(value.__module__ or ""):
                return value
            return self._function(value) if isinstance(value, FunctionType) else self._class(value)
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        if isinstance(value, KernelFunction) or _root(type(value).__module__) == "nki":
            if isinstance(value, Enum):
                return self(type(value))[value.name]
            function = getattr(value, "func", None) or getattr(value, "__wrapped__", None)
            if function is not None and _root(getattr(function, "__module__", "")) != "nki":
                return KernelFunction.jit(self(function))[getattr(value, "lnc", None) or 1]
            return self._counterpart(value)
        if self(type(value)) is type(value):
            return value
        record = copy.copy(value)
        object.__setattr__(record, "__class__", self(type(value)))
        vars(record).update(self(dict(vars(value))))
        return record

    def _function(self, function: FunctionType) -> FunctionType:
        original = function.__globals__
        namespace = self._globals.setdefault(id(original), _Globals(original, self))
        cells = tuple(CellType() for _ in function.__closure__ or ())
        clone = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._done[id(function)] = (function, clone)
        for cell, source in zip(cells, function.__closure__ or (), strict=True):
            try:
                cell.cell_contents = self(source.cell_contents)
            except ValueError:  # a variable that the enclosing function has not assigned yet
                continue
        clone.__defaults__ = self(function.__defaults__)
        clone.__kwdefaults__ = self(function.__kwdefaults__)
        return clone

    def _class(self, cls: type) -> type:
        """A record class gets a subclass whose methods and constants are translated."""
        if issubclass(cls, Enum) or not any(b.__name__ == "NKIObject" for b in cls.__mro__):
            return cls
        members = {
            name: self(member)
            for base in reversed(cls.__mro__)
            if _root(base.__module__) != "nki" and _is_users(base.__module__)
            for name, member in vars(base).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }
        bases = (cls,) if issubclass(cls, NKIObject) else (cls, NKIObject)
        return type(cls.__name__, bases, {**members, "__module__": cls.__module__})
