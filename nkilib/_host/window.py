"""The sliding window, for host code: query i sees key j when 0 <= i - j < window.

A window of 0 is full attention. A position is an int or an array of them.
"""

from typing import Any


def first_visible(position: Any, window: int) -> Any:
    """The oldest key that the query at `position` sees."""
    if not window:
        return position * 0
    return (position - window + 1) * (position >= window)


def visible_count(position: Any, window: int) -> Any:
    """How many keys the query at `position` sees, its own included."""
    return position + 1 - first_visible(position, window)
