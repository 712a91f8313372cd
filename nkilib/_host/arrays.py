"""NumPy views of CPU torch tensors, and back, without ever importing torch first."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from nkilib.errors import ConfigError

# NumPy and torch cannot exchange these directly, so they cross as integers of the same width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def to_numpy(value: Any) -> np.ndarray:
    """Return an array that shares memory with `value`, a NumPy array or a CPU torch tensor."""
    if not is_torch(value):
        return np.asarray(value)
    if value.device.type != "cpu":
        raise ConfigError(f"a tensor is on device {value.device}; move it to the CPU with .cpu()")
    name = str(value.dtype).removeprefix("torch.")
    if name not in _CARRIERS:
        return value.detach().numpy()
    carrier = getattr(sys.modules["torch"], _CARRIERS[name])
    return value.detach().view(carrier).numpy().view(getattr(ml_dtypes, name))


def to_torch(array: np.ndarray) -> Any:
    """Return a torch tensor that shares memory with `array`.

    torch has no float8_e4m3; such codes come back as float8_e4m3fn, which agrees up to 240.
    """
    import torch

    name = "float8_e4m3fn" if array.dtype.name == "float8_e4m3" else array.dtype.name
    if name not in _CARRIERS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))
