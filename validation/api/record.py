"""The last release's public interface, and what would break a program written against it.

`make api-record` rewrites the record from this checkout. Run it at a release, and only then.
"""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nkilib
from validation.api import surface

RECORD = Path(__file__).with_name("released.json")
FORMAT_VERSION = 1


def current() -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "release": nkilib.__version__,
        "names": surface.names(),
        "commands": surface.commands(),
    }


def released() -> dict[str, Any]:
    record: dict[str, Any] = json.loads(RECORD.read_text())
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"{RECORD} has version {record['version']}, not {FORMAT_VERSION}")
    return record


def breaks(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """One line for each way in which `new` refuses, or changes the meaning of, a use of `old`."""
    for section, compare in (("names", _name_breaks), ("commands", _flag_breaks)):
        for name, before in old[section].items():
            if name not in new[section]:
                yield f"{name}: is gone"
            else:
                yield from (f"{name}: {why}" for why in compare(before, new[section][name]))
    for name, flag in new["commands"].items():
        added = name not in old["commands"] and name.rpartition(" ")[0] in old["commands"]
        if added and flag.get("required"):
            yield f"{name}: is new and required"


def _name_breaks(old: str, new: str) -> Iterator[str]:
    if old.startswith("(") and new.startswith("("):
        yield from _signature_breaks(_arguments(old), _arguments(new))
    elif old.startswith("class(") and new.startswith("class("):
        before, after = (set(text[len("class(") : -1].split(", ")) for text in (old, new))
        yield from (f"no longer derives from {base}" for base in sorted(before - after - {""}))
    elif old != new:
        yield f"was {old}, and is {new}"


def _arguments(signature: str) -> ast.arguments:
    function = ast.parse(f"def f{signature}: pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    return function.args


def _defaults(arguments: ast.arguments) -> dict[str, str | None]:
    """Each named parameter's default, or None if it is required."""
    positional = [*arguments.posonlyargs, *arguments.args]
    missing = [None] * (len(positional) - len(arguments.defaults))
    defaults = [*missing, *arguments.defaults, *arguments.kw_defaults]
    return {
        parameter.arg: ast.unparse(default) if default else None
        for parameter, default in zip([*positional, *arguments.kwonlyargs], defaults, strict=True)
    }


def _signature_breaks(old: ast.arguments, new: ast.arguments) -> Iterator[str]:
    before, after = _defaults(old), _defaults(new)
    positions = [parameter.arg for parameter in (*new.posonlyargs, *new.args)]
    for index, parameter in enumerate((*old.posonlyargs, *old.args)):
        if parameter.arg in after and positions[index : index + 1] != [parameter.arg]:
            yield f"{parameter.arg} is no longer at position {index}"
    for parameter in new.posonlyargs[len(old.posonlyargs) :]:
        if parameter.arg in before:
            yield f"{parameter.arg} can no longer be passed by name"
    for name, default in before.items():
        if name not in after:
            yield f"{name} is gone"
        elif default not in (None, after[name]):
            yield f"the default of {name} was {default}, and is {after[name] or 'gone'}"
    for name, default in after.items():
        if name not in before and default is None:
            yield f"{name} is new and required"
    if old.vararg and (not new.vararg or len(new.args) != len(old.args)):
        yield f"*{old.vararg.arg} is gone or has moved"
    if old.kwarg and not new.kwarg:
        yield f"**{old.kwarg.arg} is gone"


def _flag_breaks(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if not old:
        return
    wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}.get(old["nargs"], ())
    if new["nargs"] not in (old["nargs"], *wider):
        yield f"nargs was {old['nargs']}, and is {new['nargs']}"
    if new["required"] and not old["required"]:
        yield "is now required"
    if not old["required"] and old["default"] != new["default"]:
        yield f"the default was {old['default']}, and is {new['default']}"
    if new["choices"] and not (old["choices"] and set(old["choices"]) <= set(new["choices"])):
        yield f"took {old['choices'] or 'any value'}, and takes {new['choices']}"


def write(record: dict[str, Any]) -> None:
    """One entry a line, so that a release's diff can be read."""
    fields = []
    for key, value in record.items():
        text = json.dumps(value)
        if isinstance(value, dict):
            lines = (f"  {json.dumps(name)}: {json.dumps(item)}" for name, item in value.items())
            text = "{\n" + ",\n".join(lines) + "\n }"
        fields.append(f" {json.dumps(key)}: {text}")
    RECORD.write_text("{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    write(current())
