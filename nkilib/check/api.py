"""The names and parameters that any supported version of NKI has.

They are the simulator's, with the later additions of `nkilib._backend.nki_versions`, which also
says what a given version lacks.
"""

import ast
import difflib
import inspect
from collections.abc import Iterable
from functools import cache
from inspect import Parameter, Signature
from types import ModuleType

from nkilib._backend.nki_versions import ADDED_PARAMETERS, NEW_IN_07, NkiVersion
from nkilib.sim.modules import simulated_modules


def exists(dotted: str) -> bool:
    return dotted in NEW_IN_07 or _simulated(dotted) is not None


def describe_missing(dotted: str, version: NkiVersion) -> str:
    """Name the first part of `dotted` that does not exist, and the nearest that does."""
    owner, _, name = dotted.rpartition(".")
    if not exists(owner):
        return describe_missing(owner, version)
    known = [member for member in _members(owner) if not version.lacks(f"{owner}.{member}")]
    return f"NKI {version} has no {dotted}{suggestion(name, known)}"


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.75)
    return f"; did you mean `{close[0]}`?" if close else ""


@cache
def tensor_attributes(version: NkiVersion) -> frozenset[str]:
    # The examples of 0.7 take `.data` of tensors as well as of tile grids.
    later = {"data"} if version.traces_python else set()
    return frozenset(_members("nki.language.NkiTensor") | later)


@cache
def signature(dotted: str) -> Signature | None:
    """The signature of a function, or of a method without `self`."""
    if (text := NEW_IN_07.get(dotted)) is not None:
        return _parsed(text)
    function = _simulated(dotted)
    if not inspect.isfunction(function):
        return None
    parameters = inspect.signature(function).parameters
    later = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None)
        for name in ADDED_PARAMETERS.get(dotted, ())
        if name not in parameters
    ]
    own = [parameter for name, parameter in parameters.items() if name != "self"]
    return Signature(sorted([*own, *later], key=lambda parameter: parameter.kind))


def _parsed(parameters: str) -> Signature:
    given = ast.parse(f"lambda {parameters}: None", mode="eval").body
    assert isinstance(given, ast.Lambda)
    args = given.args
    defaults = [*[None] * (len(args.args) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return Signature(
        [
            Parameter(
                arg.arg,
                Parameter.POSITIONAL_OR_KEYWORD if arg in args.args else Parameter.KEYWORD_ONLY,
                default=default or Parameter.empty,
            )
            for arg, default in zip([*args.args, *args.kwonlyargs], defaults, strict=True)
        ]
    )


def _simulated(dotted: str) -> object | None:
    """The simulator's object for a name such as `nki.isa.engine.vector`."""
    owner_name, _, name = dotted.rpartition(".")
    if dotted in simulated_modules():
        return simulated_modules()[dotted]
    owner = _simulated(owner_name) if owner_name else None
    if owner is None or name not in _public_names(owner):
        return None
    # Not getattr: some properties of nl.tile_size have a value only while a kernel runs.
    return inspect.getattr_static(owner, name, name)


def _members(dotted: str) -> set[str]:
    later = {name.rpartition(".")[2] for name in NEW_IN_07 if name.rpartition(".")[0] == dotted}
    return later | set(_public_names(_simulated(dotted)))


def _public_names(owner: object) -> list[str]:
    if isinstance(owner, ModuleType):
        return list(owner.__all__)
    return [name for name in dir(owner) if not name.startswith("_")]
