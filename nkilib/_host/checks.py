"""Checks of what callers pass: numbers, scales, arrays and dtypes."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from nkilib._host.arrays import is_array
from nkilib._host.dtypes import dtype_name, numpy_dtype
from nkilib.errors import ConfigError

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def is_integer(value: Any) -> bool:
    """A bool is not."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def real_number(value: Any) -> float | None:
    """A number, or an array or tensor of one element, as a float. None for anything else."""
    if is_array(value) or isinstance(value, np.generic):
        if math.prod(value.shape) != 1 or getattr(value, "is_meta", False):
            return None
        value = value.item()
    if not isinstance(value, Real) or isinstance(value, bool):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def is_scale(number: float) -> bool:
    """The kernels multiply by a scale and by its reciprocal, so both must be normal in fp32."""
    return _SMALLEST_SCALE <= number <= 1 / _SMALLEST_SCALE


def check_array(role: str, value: Any) -> None:
    if not is_array(value):
        kind = type(value).__name__
        raise ConfigError(f"{role} is a {kind}; it must be a NumPy array or a torch tensor")


def checked_dtype(role: str, dtype: Any, allowed: Sequence[str], fix: str = "") -> np.dtype:
    name = dtype_name(dtype)
    if name not in allowed:
        raise ConfigError(f"{role} is {name}; it must be one of {', '.join(allowed)}{fix}")
    return numpy_dtype(name)
