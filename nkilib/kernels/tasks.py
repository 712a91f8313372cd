"""Compile-time scheduling: independent work is cut into tasks and dealt into one program order.

Each engine runs its instructions in order, so two stages overlap only if their instructions
alternate in the program. A task is `(weight, function, subject, index)`: running it calls
`function(subject, index)`, and the weight is its share of its list's time, in any unit.
"""

from collections.abc import Callable
from typing import Any

Task = tuple[int, Callable[[Any, int], None], Any, int]
Step = tuple[list[Task], list[Task]]  # some loads, and the work that they feed


def between(items: list[Any], start: int, stop: int) -> list[Any]:
    """items[start:stop] as a list of its own. The compiler's parser does not clamp a slice."""
    result = []
    for index in range(max(0, start), min(len(items), stop)):
        result.append(items[index])
    return result


def total_weight(tasks: list[Task]) -> int:
    total = 0
    for task in tasks:
        total += task[0]
    return total


def interleave(first: list[Task], second: list[Task]) -> list[Task]:
    """Merge two lists, each keeping its order, so that both advance at the same pace."""
    first_total = float(max(1, total_weight(first)))
    second_total = float(max(1, total_weight(second)))
    merged = []
    first_done = 0
    second_done = 0
    taken = 0
    for task in first:
        midpoint = (first_done + task[0] / 2) / first_total
        while (
            taken < len(second) and (second_done + second[taken][0] / 2) / second_total < midpoint
        ):
            merged.append(second[taken])
            second_done += second[taken][0]
            taken += 1
        merged.append(task)
        first_done += task[0]
    merged.extend(second[taken:])
    return merged


def prefetched(steps: list[Step], ahead: int) -> Step:
    """Order steps so that loads run `ahead` steps early. Returns the first loads, and the rest."""
    opening = []
    for step in between(steps, 0, ahead):
        opening.extend(step[0])
    rest = []
    for index in range(len(steps)):
        if index + ahead < len(steps):
            rest.extend(steps[index + ahead][0])
        rest.extend(steps[index][1])
    return opening, rest


def _nothing(subject: Any, index: int) -> None:
    return


def pause(weight: int) -> Task:
    """A task that only takes up its share of a list, to leave time for a slow result."""
    return (weight, _nothing, None, 0)


def run(tasks: list[Task]) -> None:
    for task in tasks:
        _, function, subject, index = task
        function(subject, index)
