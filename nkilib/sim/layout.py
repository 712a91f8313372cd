"""Facts about access patterns. Kernels repeat a few patterns many times, so all are cached."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

Dims = tuple[int, ...]
Pattern = tuple[tuple[int, int], ...]  # (stride, count), outermost first


@dataclass(frozen=True, slots=True)
class ViewLayout:
    pattern: Pattern
    merged: Pattern  # without unit dimensions, and with contiguous neighbours joined
    size: int
    low: int  # the extreme element offsets, relative to the first element
    high: int
    dense: bool  # one row-major run
    fits_fields: bool  # counts are uint16 and strides int16


@lru_cache(maxsize=8192)
def analyse(shape: Dims, strides: Dims) -> ViewLayout:
    pattern = tuple(zip(strides, shape, strict=True))
    merged: list[tuple[int, int]] = []
    for stride, count in pattern:
        if count == 1:
            continue
        if merged and merged[-1][0] == stride * count:
            merged[-1] = (stride, merged[-1][1] * count)
        else:
            merged.append((stride, count))
    spans = [stride * (count - 1) for stride, count in merged]
    return ViewLayout(
        pattern=pattern,
        merged=tuple(merged),
        size=prod(shape),
        low=sum(span for span in spans if span < 0),
        high=sum(span for span in spans if span > 0),
        dense=not merged or (len(merged) == 1 and merged[0][0] == 1),
        fits_fields=all(n == 1 or (n < 2**16 and -(2**15) <= s < 2**15) for s, n in pattern),
    )


@lru_cache(maxsize=8192)
def in_memory(
    shape: Dims, strides: Dims, itemsize: int, pitch: int | None
) -> tuple[ViewLayout, Dims]:
    """The layout within a partition, and the strides in bytes. Off chip there is no `pitch`."""
    steps = tuple([stride * itemsize for stride in strides])
    if pitch is None:
        return analyse(shape, strides), steps
    return analyse(shape[1:], strides[1:]), (pitch, *steps[1:])


@lru_cache(maxsize=8192)
def row_major(shape: Dims) -> Dims:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=8192)
def reshaped_strides(shape: Dims, strides: Dims, new_shape: Dims) -> Dims | None:
    """Strides that give the same elements the new shape, or None if that takes a copy."""
    runs = list(analyse(shape, strides).merged)
    result = []
    stride, left = 1, 1
    for count in reversed(new_shape):
        if left == 1 and count > 1:
            stride, left = runs.pop()
        if left % count:
            return None
        result.append(stride)
        stride, left = stride * count, left // count
    return tuple(reversed(result))


@lru_cache(maxsize=2048)
def byte_mask(pattern: Pattern, itemsize: int) -> int:
    """The bytes that a pattern touches, as bits counted from its lowest byte."""
    mask = (1 << itemsize) - 1
    for stride, count in reversed(pattern):
        step, covered = abs(stride) * itemsize, 1
        while covered < count:
            more = min(covered, count - covered)
            mask |= mask << (step * more)
            covered += more
    return mask
