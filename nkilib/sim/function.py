"""A kernel as a launch and other kernels see it: a function, a core count and options."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from nkilib.errors import ConfigError

_Self = TypeVar("_Self", bound="KernelFunction")


class KernelFunction:
    """`kernel[2]` runs on two cores. A call from another kernel is inlined."""

    def __init__(self, func: Callable[..., Any], lnc: int = 1, options: Any = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc
        self.options: dict[str, Any] = options or {}

    @classmethod
    def jit(cls, fn: Any = None, **kwargs: Any) -> Any:
        """Mark a function as a kernel. Works bare, called, and on what is already a kernel."""
        if fn is None:
            return functools.partial(cls.jit, **kwargs)
        if isinstance(fn, KernelFunction):
            return cls(fn.func, fn.lnc, {**fn.options, **kwargs})
        if not callable(fn):
            raise ConfigError(f"nki.jit takes a function, not {fn!r}")
        return cls(fn, 1, kwargs)

    def __repr__(self) -> str:
        return f"<NKI kernel {self.func.__name__}[{self.lnc}]>"

    def __getitem__(self: _Self, lnc: Any) -> _Self:
        if isinstance(lnc, tuple) and len(lnc) == 1:
            (lnc,) = lnc
        if isinstance(lnc, bool) or lnc not in (1, 2):
            raise ConfigError(f"a kernel runs on 1 or 2 cores, not {lnc!r}")
        return type(self)(self.func, int(lnc), self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)
