"""What a conformance case is, and the small pieces that its references share."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

from nkilib.errors import ConfigError
from nkilib.sim import install

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3
FP8_MAX = 240.0


@dataclass(frozen=True)
class Call:
    """A kernel, its keyword arguments, and what it should return."""

    kernel: Any
    arguments: dict[str, Any]
    expected: Callable[[], list[np.ndarray]]  # float64; call it before the kernel updates a cache
    tolerance: float = 0.02  # on each row's relative L2 error
    decode: Callable[[list[np.ndarray]], list[np.ndarray]] = list  # results, as `expected` has them


@dataclass(frozen=True)
class Case:
    kernel: str
    variant: str
    target: str
    cores: int
    build: Callable[[], Call]


class Library:
    """AWS's nki-library: a checkout, or without a path the copy that the SDK installs."""

    def __init__(self, checkout: Path | None = None) -> None:
        self._package = "nkilib" if checkout is None else "nkilib_src.nkilib"
        if checkout is not None:
            if not (checkout / "src" / "nkilib_src").is_dir():
                raise ConfigError(f"{checkout} is not a checkout of aws-neuron/nki-library")
            sys.path.append(str(checkout / "src"))
        install()

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("nkilib.core") is not None

    def get(self, path: str) -> Any:
        """The object at a dotted path such as "core.qkv.qkv.qkv"."""
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(f"{self._package}.{module}"), name)

    def quantization(self, static_fp8: bool) -> Any:
        return self.get("core.utils.common_types.QuantizationType")[
            "STATIC" if static_fp8 else "NONE"
        ]


class Examples:
    """The tutorial kernels in a checkout of aws-neuron-sdk."""

    def __init__(self, checkout: Path) -> None:
        self._folder = checkout / "nki" / "examples"
        if not self._folder.is_dir():
            raise ConfigError(f"{checkout} is not a checkout of aws-neuron/aws-neuron-sdk")
        install()

    def get(self, folder: str, name: str) -> Any:
        (path,) = (self._folder / folder).glob("*_nki_kernels.py")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        with mock.patch.dict(os.environ):  # one example sets the target as it is imported
            spec.loader.exec_module(module)
        return getattr(module, name)


class Inputs:
    """Seeded zero-mean inputs."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, std: float = 1.0, dtype: Any = BF16) -> np.ndarray:
        return (self.rng.standard_normal(shape, np.float32) * std).astype(dtype)

    def angles(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and sines of random angles."""
        angles = self.rng.uniform(-np.pi, np.pi, shape)
        return np.cos(angles).astype(BF16), np.sin(angles).astype(BF16)

    def weight(self, rows: int, columns: int, static_fp8: bool) -> tuple[np.ndarray, float]:
        """A matrix that keeps unit variance, and the scale that it is stored divided by."""
        if not static_fp8:
            return self.normal(rows, columns, std=rows**-0.5), 1.0
        return self.normal(rows, columns, std=32, dtype=FP8), rows**-0.5 / 32


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def per_partition(value: float, columns: int = 1) -> np.ndarray:
    return np.full((128, columns), value, np.float32)


def through_fp8(values: np.ndarray, scale: float) -> np.ndarray:
    """The values after quantizing to e4m3 with `scale`, and back."""
    return wide(np.clip(wide(values) / scale, -FP8_MAX, FP8_MAX).astype(FP8)) * scale


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """RoPE over the two halves of the last axis."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: Any, sink: Any) -> np.ndarray:
    """softmax(q k^T) v over the visible keys, with one more logit, `sink`, in the denominator."""
    weights = np.where(visible, np.exp(q @ k.swapaxes(-1, -2)), 0)
    return weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sink))
