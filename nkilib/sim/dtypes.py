"""NKI's data types, and conversion to and from the float32 that the engines compute in."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nkilib.sim.errors import unsupported, violation

NUMPY_TYPES: dict[str, np.dtype] = {
    "bool": np.dtype(np.uint8),
    **{name: np.dtype(name) for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
    "tfloat32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "float8_e8m0fnu": np.dtype(ml_dtypes.float8_e8m0fnu),
    # The packed MX types can be moved but not computed with.
    "float8_e5m2_x4": np.dtype(np.uint32),
    "float8_e4m3fn_x4": np.dtype(np.uint32),
    "float4_e2m1fn_x4": np.dtype(np.uint16),
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY_TYPES.items()}
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}

INT32 = frozenset({"int32", "uint32"})
INTEGERS = INT32 | {"bool", "int8", "int16", "uint8", "uint16"}
FP32 = frozenset({"float32", "tfloat32"})
FP8 = frozenset({"float8_e4m3", "float8_e4m3fn", "float8_e5m2"})
FLOATS = FP32 | FP8 | {"float16", "bfloat16"}
PACKED = frozenset(name for name in NUMPY_TYPES if name.endswith("_x4"))
FLOAT32 = NUMPY_TYPES["float32"]
FP32_MIN = float(np.finfo(np.float32).min)

_SIXTEEN = np.array(16, np.uint32)  # NumPy is slower with a Python integer
_NAMES = {dtype: name for name, dtype in NUMPY_TYPES.items() if dtype.name == name}
_NAMES[np.dtype(bool)] = "bool"


def name_of(dtype: np.dtype) -> str | None:
    """NKI's name for a NumPy dtype, if it has one."""
    return _NAMES.get(dtype)


def resolve(dtype: Any) -> str:
    """The NKI name of a dtype that a kernel gave."""
    if isinstance(dtype, str):
        name = dtype if dtype in ITEMSIZE else None
    else:
        name = name_of(np.dtype(dtype)) if isinstance(dtype, type | np.dtype) else None
    if name is None:
        raise violation("F1", f"{dtype!r} is not an NKI dtype; use one such as nl.bfloat16")
    return name


def on_chip_format(dtype: str, generation: int) -> str:
    """Before gen4 the bytes of e4m3fn are read as e4m3 (rules F2 and F4)."""
    return "float8_e4m3" if generation < 4 and dtype == "float8_e4m3fn" else dtype


@cache
def _byte_values(dtype: str) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(NUMPY_TYPES[dtype]).astype(np.float32)


def decode(bits: np.ndarray, dtype: str) -> np.ndarray:
    """Float32 values of stored bit patterns. May share memory with `bits`."""
    if dtype == "bfloat16":
        return np.left_shift(bits, _SIXTEEN, dtype=BITS[4]).view(FLOAT32)
    if dtype in FP32:
        return bits.view(FLOAT32)
    if dtype in FP8:
        return _byte_values(dtype).take(bits)
    if dtype in PACKED:
        raise unsupported(f"arithmetic on {dtype}")
    return bits.view(NUMPY_TYPES[dtype]).astype(np.float32)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Bit patterns of float32 values: floats overflow to inf or NaN, integers saturate."""
    if dtype == "float32":
        return values.view(np.uint32)
    if dtype == "tfloat32":
        return round_to_tfloat32(values).view(np.uint32)
    if dtype in PACKED:
        raise unsupported(f"arithmetic on {dtype}")
    target = NUMPY_TYPES[dtype]
    if dtype == "bool":
        values = values != 0
    elif dtype in INTEGERS:
        low, high = _integer_range(dtype)
        values = np.minimum(np.maximum(np.rint(values, dtype=np.float64), low), high)
        values[values != values] = 0
    return values.astype(target).view(BITS[target.itemsize])


@cache
def _integer_range(dtype: str) -> tuple[float, float]:
    limits = np.iinfo(NUMPY_TYPES[dtype])
    return float(limits.min), float(limits.max)


def round_to_tfloat32(values: np.ndarray) -> np.ndarray:
    """Keep 10 bits of the mantissa, rounding to nearest even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), values, rounded.view(np.float32))
