"""Run-time scalars, which Python code must not look into."""

from typing import Any, NoReturn

from nkilib.sim.constants import NKIObject
from nkilib.sim.errors import violation
from nkilib.sim.trace import Access, Buffer


class VirtualRegister(NKIObject):
    """A 32-bit register. Its value does not exist yet when a kernel is compiled."""

    __slots__ = ("_access", "_from_fraction", "_value")

    def __init__(self, state: int | None = None, frozen: bool = False) -> None:
        self._value = state
        self._from_fraction = False  # as on a `Storage`
        self._access = Access(Buffer("register", 1, 4), 0, 1, 0, 4, ((1, 1),), "int32", 4)

    def _read(self) -> int:
        if self._value is None:
            raise violation("I21", "the register was never given a value")
        return self._value

    def _refuse(self, *_: Any) -> NoReturn:
        raise violation(
            "I21",
            "Python cannot branch on or compute with a register; use nl.fori_loop or "
            "nl.while_loop, or compute in a tile and register_load the result",
        )

    __bool__ = __int__ = __index__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, int | float) else self is other

    __hash__ = NKIObject.__hash__
