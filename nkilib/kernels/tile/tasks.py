"""Compile-time scheduling: independent work is cut into tasks and dealt into one program order.

Each engine runs its instructions in order, so two stages overlap only if their instructions
alternate in the program. A task is a call that has been put off. NKI has no closures, so it keeps
its function and its arguments apart.
"""

from collections.abc import Callable
from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.tile.types import T, U


@dataclass
class Task(nl.NKIObject):
    function: Callable[..., None] | None  # None for a pause
    arguments: tuple[object, ...]  # one or two
    weight: int  # its share of its list's time, in any unit


@dataclass
class PipelineStep(nl.NKIObject):
    """Some loads, and the work that waits for them."""

    loads: list[Task]
    work: list[Task]


def task(function: Callable[[T], None], argument: T, weight: int = 1) -> Task:
    return Task(function, (argument,), weight)


def indexed_task(
    function: Callable[[T, int], None], argument: T, index: int, weight: int = 1
) -> Task:
    return Task(function, (argument, index), weight)


def binary_task(function: Callable[[T, U], None], first: T, second: U, weight: int = 1) -> Task:
    return Task(function, (first, second), weight)


def indexed_tasks(function: Callable[[T, int], None], argument: T, count: int) -> list[Task]:
    """A task for each index below `count`."""
    tasks = []
    for index in range(count):
        tasks.append(indexed_task(function, argument, index))
    return tasks


def pause(weight: int) -> Task:
    """A task that only takes up its share of a list, to leave time for a slow result."""
    return Task(None, (), weight)


def run(tasks: list[Task]) -> None:
    for item in tasks:
        function = item.function
        if function != None and len(item.arguments) == 1:
            function(item.arguments[0])
        elif function != None:
            function(item.arguments[0], item.arguments[1])


def between(items: list[T], start: int, stop: int) -> list[T]:
    """items[start:stop] as a list of its own. The compiler's parser does not clamp a slice."""
    result = []
    for index in range(max(0, start), min(len(items), stop)):
        result.append(items[index])
    return result


def total_weight(tasks: list[Task]) -> int:
    total = 0
    for item in tasks:
        total += item.weight
    return total


def interleave(first: list[Task], second: list[Task]) -> list[Task]:
    """Merge two lists, each keeping its order, so that both advance at the same pace."""
    first_total = float(max(1, total_weight(first)))
    second_total = float(max(1, total_weight(second)))
    merged = []
    first_done = 0
    second_done = 0
    taken = 0
    for item in first:
        midpoint = (first_done + item.weight / 2) / first_total
        while taken < len(second):
            other = second[taken]
            if (second_done + other.weight / 2) / second_total >= midpoint:
                break
            merged.append(other)
            second_done += other.weight
            taken += 1
        merged.append(item)
        first_done += item.weight
    merged.extend(second[taken:])
    return merged


def prefetched(steps: list[PipelineStep], ahead: int) -> PipelineStep:
    """Order steps so that loads run `ahead` steps early: the first loads, and then all the rest."""
    result = PipelineStep([], [])
    for step in between(steps, 0, ahead):
        result.loads.extend(step.loads)
    for index in range(len(steps)):
        if index + ahead < len(steps):
            later = steps[index + ahead]
            result.work.extend(later.loads)
        result.work.extend(steps[index].work)
    return result
