"""Data types, however a caller spells them: NumPy's, torch's, or a long or short name."""

from typing import Any

import ml_dtypes
import numpy as np

FLOATS = ("bfloat16", "float16", "float32")
E4M3 = ("float8_e4m3", "float8_e4m3fn")
FP8 = (*E4M3, "float8_e5m2")

_SHORT_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float8_e4m3": "e4m3",
    "float8_e4m3fn": "e4m3fn",
    "float8_e5m2": "e5m2",
}
_LONG_NAMES = {short: name for name, short in _SHORT_NAMES.items()} | {"fp8": "float8_e4m3"}


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype. What is no dtype comes back as text, for the caller to refuse."""
    if isinstance(dtype, type | np.dtype):
        try:
            return np.dtype(dtype).name
        except TypeError:  # an abstract type, such as np.floating
            return str(dtype)
    name = str(dtype).removeprefix("torch.")
    return _LONG_NAMES.get(name, name)


def short_name(dtype: Any) -> str:
    """Such as "bf16"; NumPy's name for a dtype that has no short one."""
    name = dtype_name(dtype)
    return _SHORT_NAMES.get(name, name)


def numpy_dtype(dtype: Any) -> np.dtype:
    name = dtype_name(dtype)
    return np.dtype(getattr(ml_dtypes, name, name))


def torch_dtype(dtype: Any) -> Any:
    """torch has no float8_e4m3, and holds its codes as float8_e4m3fn, which agrees up to 240."""
    import torch

    name = dtype_name(dtype)
    return getattr(torch, "float8_e4m3fn" if name in E4M3 else name)
