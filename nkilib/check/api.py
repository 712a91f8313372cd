"""The names and parameters of NKI 0.6.0, read from the simulator, which is their one owner."""

import difflib
import inspect
from collections.abc import Iterable
from functools import cache
from types import ModuleType

from nkilib.sim.modules import NKI_VERSION, simulated_modules


def find(dotted: str) -> object | None:
    """The simulator's object for a name such as `nki.isa.engine.vector`, if NKI has that name."""
    owner_name, _, name = dotted.rpartition(".")
    if dotted in simulated_modules():
        return simulated_modules()[dotted]
    owner = find(owner_name) if owner_name else None
    if owner is None or name not in _public_names(owner):
        return None
    # Not getattr: some properties of nl.tile_size have a value only while a kernel runs.
    return inspect.getattr_static(owner, name, name)


def describe_missing(dotted: str) -> str:
    """Name the first part of `dotted` that does not exist, and the nearest that does."""
    owner_name, _, name = dotted.rpartition(".")
    owner = find(owner_name)
    if owner is None:
        return describe_missing(owner_name)
    return f"NKI {NKI_VERSION} has no {dotted}{suggestion(name, _public_names(owner))}"


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.75)
    return f"; did you mean `{close[0]}`?" if close else ""


@cache
def tensor_attributes() -> frozenset[str]:
    return frozenset(_public_names(find("nki.language.NkiTensor")))


def tensor_method(name: str) -> inspect.Signature | None:
    """A tensor method's signature, without `self`."""
    method = find(f"nki.language.NkiTensor.{name}")
    if not inspect.isfunction(method):
        return None
    return inspect.Signature(list(inspect.signature(method).parameters.values())[1:])


def _public_names(owner: object) -> list[str]:
    if isinstance(owner, ModuleType):
        return list(owner.__all__)
    return [name for name in dir(owner) if not name.startswith("_")]
