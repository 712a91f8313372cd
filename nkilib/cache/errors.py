"""What the cache raises when it refuses a call. A refused call changes nothing."""

from typing import Any

from nkilib._host.arrays import cast, is_array, is_torch
from nkilib._host.checks import is_integer
from nkilib._host.dtypes import FLOATS, dtype_name
from nkilib.errors import ConfigError, NkilibError


class CacheError(NkilibError):
    """A refused call. `field` is the argument or setting at fault; `layer` is an index or None."""

    def __init__(self, field: str, problem: str, layer: int | None = None) -> None:
        super().__init__(field, problem, layer)
        self.field = field
        self.problem = problem
        self.layer = layer

    def __str__(self) -> str:
        where = "" if self.layer is None else f"layer {self.layer}: "
        return f"{where}{self.field} {self.problem}"


class SpecError(CacheError, ConfigError):
    """A bad config, layer spec or argument, or a call that the layer's kind does not take."""


class WeightsError(SpecError):
    """A layer's weights have the wrong type, shape or device, or sizes that cannot be served."""


class SlotError(CacheError):
    """The slot is unknown, retired, busy in a step, or spoilt by a failed write."""


class PoolExhaustedError(CacheError):
    """No slot or block is left. The same call can succeed after a `retire`."""


class LengthError(CacheError, ValueError):
    """Too many tokens, or a position that the sequence does not have."""


class WindowError(LengthError):
    """The call needs tokens that a sliding window has dropped, or would drop at once."""


def whole_number(field: str, value: Any, least: int, layer: int | None = None) -> int:
    """Return `value` as an int, or refuse it."""
    if is_integer(value) and value >= least:
        return int(value)
    raise SpecError(field, f"is {value!r}; it must be an integer of at least {least}", layer)


def require_floats(name: str, array: Any, layer: int | None = None) -> Any:
    """Return a float array or tensor, cut off from autograd, or refuse it."""
    if not is_array(array) or dtype_name(array.dtype) not in (*FLOATS, "float64"):
        found = array.dtype if is_array(array) else type(array).__name__
        raise SpecError(name, f"is {found}; pass a float array or tensor, unquantized", layer)
    return array.detach() if is_torch(array) else cast(array, array.dtype)  # native byte order
