"""Describe the public interface of the `nkilib` that is imported, as plain data."""

import argparse
import ast
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import nkilib
from nkilib.cli.main import COMMANDS

PACKAGE = Path(nkilib.__file__).parent
VALUE = "value"  # a constant, a field or a property: whatever is read and not called
_SPECIAL_METHODS = {
    f"__{name}__"
    for name in ("call", "getitem", "setitem", "contains", "iter", "len", "enter", "exit")
}


def public_modules() -> Iterator[ModuleType]:
    """The modules with an `__all__` and no private part in their path, and `nkilib.errors`."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = list(path.relative_to(PACKAGE).with_suffix("").parts)
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if parts[:1] == ["kernels"] or any(part.startswith("_") for part in parts):
            continue
        if parts == ["errors"] or re.search(r"^__all__\b", path.read_text(), re.MULTILINE):
            yield importlib.import_module(".".join(["nkilib", *parts]))


def public_names(module: ModuleType) -> list[str]:
    return getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])


def names() -> dict[str, str]:
    """Each public name's signature without annotations, `class(bases)`, or VALUE."""
    exported = {"nkilib.__version__": nkilib.__version__}
    for module in public_modules():
        for name in public_names(module):
            exported[f"{module.__name__}.{name}"] = getattr(module, name)
            # AWS's library has a module for each kernel, and callers import from it.
            if module.__name__.startswith("nkilib.experimental."):
                own = f"{module.__name__}.{name}"
                if (PACKAGE.parent / f"{own.replace('.', '/')}.py").exists():
                    exported[f"{own}.{name}"] = getattr(importlib.import_module(own), name)
    return dict(sorted(pair for item in exported.items() for pair in _describe(*item)))


def _describe(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if inspect.isclass(value) and _is_ours(value):
        bases = [base.__name__ for base in value.__mro__[1:-1] if base.__name__[0] != "_"]
        yield name, f"class({', '.join(bases)})"
        constructor = inspect.getattr_static(value, "__init__")
        if inspect.isfunction(constructor) and not issubclass(value, enum.Enum):
            yield f"{name}.__init__", _signature(constructor)
        elif issubclass(value, tuple):  # a NamedTuple, whose fields have an order
            yield f"{name}.__new__", _signature(value)
        yield from _members(name, value)
    elif inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        yield name, _signature(value)
    else:
        yield name, VALUE


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("nkilib.")


def _members(name: str, cls: type) -> Iterator[tuple[str, str]]:
    members: dict[str, Any] = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys([*inspect.get_annotations(base), *_assigned_on_self(base)])
        members |= {key: getattr(cls, key, None) for key in vars(base)}
    for key, value in members.items():
        if key[0] != "_" or key in _SPECIAL_METHODS:
            yield from _describe(f"{name}.{key}", value)


def _assigned_on_self(cls: type) -> list[str]:
    source = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    return [
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


def _signature(function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _literal(default: Any) -> Any:
    """A default in a form that reads the same in every process and version of Python."""
    if default is inspect.Parameter.empty or type(default) in (type(None), bool, int, float, str):
        return default
    if isinstance(default, enum.Enum):
        return f"<{type(default).__name__}.{default.name}>"
    if isinstance(default, tuple | list):
        return tuple(map(_literal, default))
    return f"<{getattr(default, '__name__', type(default).__name__)}>"


def commands() -> dict[str, dict[str, Any]]:
    """Each make target, sub-command, flag and positional argument, with what it accepts."""
    makefile = (PACKAGE.parent / "Makefile").read_text()
    found: dict[str, dict[str, Any]] = {
        f"make {target}": {} for target in re.findall(r"^([a-z-]+):.*## ", makefile, re.MULTILINE)
    }
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"nkilib.cli.{name}").add_arguments(parser)
        found[f"nkilib {name}"] = {}
        positionals = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            accepts = {
                "nargs": action.nargs,
                "default": str(action.default),
                "required": action.required and action.nargs != "*",
                "choices": action.choices and sorted(map(str, action.choices)),
            }
            for flag in action.option_strings or [f"<{positionals.index(action) + 1}>"]:
                found[f"nkilib {name} {flag}"] = accepts
    return found
