"""The few array operations that differ between NumPy and torch."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from nkilib._host.arrays import is_array, is_torch, to_numpy, to_torch
from nkilib.cache.errors import SpecError

FLOATS = ("bfloat16", "float16", "float32")
FP8 = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype; a name stays as it is."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def _numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def _torch_dtype(name: str) -> Any:
    return to_torch(np.zeros(1, _numpy_dtype(name))).dtype


def require_floats(name: str, array: Any, layer: int | None = None) -> Any:
    """Return a float array or tensor, cut off from autograd, or refuse it."""
    if not is_array(array) or dtype_name(array.dtype) not in (*FLOATS, "float64"):
        found = array.dtype if is_array(array) else type(array).__name__
        raise SpecError(name, f"is {found}; pass a float array or tensor, unquantized", layer)
    return array.detach() if is_torch(array) else array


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


def cast(array: Any, dtype: str) -> Any:
    """`array` itself if it already has that dtype."""
    if dtype_name(array.dtype) == dtype:
        return array
    return array.to(_torch_dtype(dtype)) if is_torch(array) else array.astype(_numpy_dtype(dtype))


def on_host(array: Any) -> np.ndarray:
    """A NumPy view, or a copy if the tensor is on another device."""
    return to_numpy(array.cpu() if is_torch(array) else array)


def copied(array: Any) -> Any:
    return array.clone() if is_torch(array) else array.copy()


def lengthened(array: Any, length: int) -> Any:
    """`array` with zeros after it on its first axis; itself, if it is that long already."""
    if len(array) == length:
        return array
    longer = Place.of(array).zeros((length, *array.shape[1:]), dtype_name(array.dtype))
    longer[: len(array)] = array
    return longer


@dataclass(frozen=True)
class Place:
    """Where arrays live: in NumPy if `device` is None, else in torch on that device."""

    device: Any = None

    @staticmethod
    def of(array: Any) -> "Place":
        return Place(array.device if is_torch(array) else None)

    @staticmethod
    def named(device: Any) -> "Place":
        if device is None:
            return Place()
        try:
            import torch

            return Place.of(torch.empty(0, device=device))
        except (ImportError, RuntimeError, TypeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            fix = "name a device that the installed torch has, or None for NumPy"
            raise SpecError("device", f"is {device!r} ({reason}); {fix}") from error

    def __str__(self) -> str:
        return str(self.device or "cpu")

    @property
    def is_host(self) -> bool:
        return str(self) == "cpu"

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self.device is None:
            return np.zeros(shape, _numpy_dtype(dtype))
        import torch

        # Tensors made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=_torch_dtype(dtype), device=self.device)

    def put(self, array: np.ndarray) -> Any:
        if self.device is None:
            return array
        return to_torch(np.require(array, requirements=("C", "W"))).to(self.device)
