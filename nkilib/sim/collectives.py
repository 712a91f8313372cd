"""`nki.collectives`: importable, so that libraries load, but one chip is all that is simulated."""

from collections.abc import Callable
from typing import Any, NoReturn

from nkilib.sim.constants import NKIObject
from nkilib.sim.errors import unsupported

_OPERATIONS = (
    "all_reduce",
    "all_gather",
    "all_gather_v",
    "reduce_scatter",
    "all_to_all",
    "all_to_all_v",
    "collective_permute",
    "collective_permute_implicit",
    "collective_permute_implicit_reduce",
    "collective_permute_implicit_current_processing_rank_id",
    "rank_id",
)


class ReplicaGroup(NKIObject):
    def __init__(self, value: Any) -> None:
        self.value = value


def _refusing(name: str) -> Callable[..., NoReturn]:
    """A documented function that the simulator lacks."""

    def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(name)

    _refuse.__name__ = name.rpartition(".")[2]
    return _refuse


def exports() -> dict[str, Any]:
    functions = {name: _refusing(f"nki.collectives.{name}") for name in _OPERATIONS}
    return {"ReplicaGroup": ReplicaGroup, **functions}
