"""The little that the layers need to know of NumPy arrays and torch tensors alike.

Devices are torch's names for them, and a NumPy array is on "cpu".
"""

import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from nkilib._host.arrays import is_array, is_torch, to_numpy, to_torch
from nkilib.errors import ConfigError

CPU = "cpu"
FLOATS = ("bfloat16", "float16", "float32")
E4M3 = ("float8_e4m3", "float8_e4m3fn")
FP8 = (*E4M3, "float8_e5m2")
E4M3_MAX = 240.0  # the largest code that every chip reads alike
_SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp8": "float8_e4m3",
    "e4m3": "float8_e4m3",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype of either library."""
    if isinstance(dtype, type | np.dtype):
        return np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def checked_dtype(role: str, dtype: Any, allowed: Sequence[str], fix: str = "") -> np.dtype:
    name = dtype_name(dtype)
    if name not in allowed:
        raise ConfigError(f"{role} is {name}; it must be one of {', '.join(allowed)}{fix}")
    return numpy_dtype(name)


def check_array(role: str, value: Any) -> None:
    if not is_array(value):
        kind = type(value).__name__
        raise ConfigError(f"{role} is a {kind}; it must be a NumPy array or a torch tensor")


def device_name(device: Any) -> str:
    name = str(device)
    if not re.fullmatch(r"[a-z_]+(:\d+)?", name):
        raise ConfigError(f'device is {device!r}; name one as torch does, such as "cpu" or "xla:0"')
    return CPU if name.partition(":")[0] == CPU else name


def device_of(tensor: Any) -> str:
    return device_name(tensor.device) if is_torch(tensor) else CPU


def is_on(tensor: Any, device: str) -> bool:
    """A device without an index stands for any of its type."""
    actual = device_of(tensor)
    return device in (actual, actual.partition(":")[0])


def moved(tensor: Any, device: str) -> Any:
    """`tensor` itself if it is on `device`, and otherwise a torch tensor there."""
    if is_on(tensor, device):
        return tensor
    try:
        return (tensor if is_torch(tensor) else to_torch(tensor)).to(device)
    # torch raises any of these for a device that it lacks.
    except (ImportError, RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"cannot move a tensor from {device_of(tensor)} to device {device!r}: {reason}"
        ) from error


def on_host(tensor: Any) -> np.ndarray:
    """The values as a NumPy array, which shares the memory of a tensor on the CPU."""
    return to_numpy(moved(tensor, CPU))


def for_launch(tensor: Any) -> Any:
    """The same memory: as a NumPy array if it is the host's, and out of autograd if it is not."""
    return to_numpy(tensor) if device_of(tensor) == CPU else tensor.detach()


def _own_dtype(tensor: Any, dtype: np.dtype) -> Any:
    return to_torch(np.empty(0, dtype)).dtype if is_torch(tensor) else dtype


def cast(tensor: Any, dtype: np.dtype) -> Any:
    """`tensor` itself if it has that dtype, and otherwise a copy that does."""
    if dtype_name(tensor.dtype) == dtype.name:
        return tensor
    return (
        tensor.detach().to(_own_dtype(tensor, dtype)) if is_torch(tensor) else tensor.astype(dtype)
    )


def reinterpreted(tensor: Any, dtype: np.dtype) -> Any:
    return tensor.view(_own_dtype(tensor, dtype))


def is_contiguous(tensor: Any) -> bool:
    return tensor.is_contiguous() if is_torch(tensor) else tensor.flags.c_contiguous


def contiguous(tensor: Any) -> Any:
    return tensor.contiguous() if is_torch(tensor) else np.ascontiguousarray(tensor)


def concatenated(parts: Sequence[Any], axis: int) -> Any:
    if len(parts) == 1:
        return parts[0]
    if not is_torch(parts[0]):
        return np.concatenate(parts, axis)
    import torch

    return torch.cat(list(parts), axis)


def as_kind(tensor: Any, wants_torch: bool) -> Any:
    return to_torch(tensor) if wants_torch and not is_torch(tensor) else tensor
