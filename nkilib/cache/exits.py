"""Tells whether a `with` block is still running, even if its `__exit__` never got to run.

Ctrl-C can arrive as `__exit__` is being called, before any `try` in it. But the `with` statement
looks `__exit__` up once, before `__enter__`, and drops that object however the block is left. So
a weak reference to the object lives exactly as long as the block.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class ExitWatch:
    def __init__(self) -> None:
        self._exit: weakref.ref[Any] | None = None
        self._is_armed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ExitWatch, ()  # a copy is in no `with` block

    def note(self, bound_exit: Any) -> None:
        if not self._is_armed:
            self._exit = weakref.ref(bound_exit)

    def arm(self) -> None:
        """Call in `__enter__`. Without a `with` statement there is nothing to watch."""
        if self.has_left:
            self._exit = None
        self._is_armed = True

    @property
    def has_left(self) -> bool:
        return self._exit is not None and self._exit() is None


class WatchedExit:
    """Decorates the `__exit__` of a class whose instances have an `ExitWatch` in `_watch`."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, instance: Any, _: Any = None) -> Callable[..., None]:
        if instance is None:
            return self._method
        bound = partial(self._method, instance)  # not in any frame, so no traceback keeps it
        instance._watch.note(bound)
        return bound
