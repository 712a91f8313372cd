"""The `cos_cache` and `sin_cache` tables that the kernels take, computed on the host."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nkilib._host.dtypes import numpy_dtype
from nkilib.errors import ConfigError

__all__ = ["GPT_OSS_ROPE", "Llama3Scaling", "Rope", "YarnScaling"]


def _require_positive(record: object, *fields: str) -> None:
    for field in fields:
        value = getattr(record, field)
        if not 0 < value < math.inf:
            raise ConfigError(f"{type(record).__name__}.{field} is {value}; it must be positive")


@dataclass(frozen=True)
class YarnScaling:
    """YaRN: slow frequencies are divided by `factor`, fast ones kept, with a ramp between."""

    factor: float
    original_length: int
    beta_fast: float = 32.0  # a pair that turns this often in `original_length` is kept
    beta_slow: float = 1.0  # one that turns this seldom is fully divided
    truncate: bool = True  # round the ramp's ends outwards to whole pairs
    attention_factor: float | None = None  # multiplies cos and sin; None derives it from `factor`

    def __post_init__(self) -> None:
        _require_positive(self, "factor", "original_length", "beta_fast", "beta_slow")

    @property
    def magnitude(self) -> float:
        """The factor on the cosine and sine tables."""
        if self.attention_factor is not None:
            return self.attention_factor
        return 1 + 0.1 * math.log(max(self.factor, 1))

    def kept_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """For each pair, the weight of its original frequency against the divided one."""
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(self.original_length / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's scaling: like YaRN, but the ramp is linear in the number of turns."""

    factor: float = 8.0
    original_length: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _require_positive(self, "factor", "original_length", "low_freq_factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ConfigError(
                f"Llama3Scaling.high_freq_factor is {self.high_freq_factor}; "
                f"it must exceed low_freq_factor, {self.low_freq_factor}"
            )

    @property
    def magnitude(self) -> float:
        """The factor on the cosine and sine tables, which this scaling leaves alone."""
        return 1.0

    def kept_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """For each pair, the weight of its original frequency against the divided one."""
        turns = self.original_length * frequencies / (2 * math.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])


@dataclass(frozen=True)
class Rope:
    """A model's rotary embedding, in which element i turns with element i + d / 2."""

    theta: float = 10_000.0
    scaling: YarnScaling | Llama3Scaling | None = None

    def __post_init__(self) -> None:
        if not 1 < self.theta < math.inf:
            raise ConfigError(f"Rope.theta is {self.theta}; it must exceed 1")

    def frequencies(self, d_head: int) -> np.ndarray:
        """Radians per position for each of the d_head / 2 pairs."""
        if d_head < 2 or d_head % 2:
            raise ConfigError(f"d_head is {d_head}; RoPE needs a positive even number")
        plain = self.theta ** -(np.arange(0, d_head, 2) / d_head)
        if self.scaling is None:
            return plain
        kept = self.scaling.kept_share(plain, self.theta)
        return plain * (kept + (1 - kept) / self.scaling.factor)

    def tables(
        self, positions: ArrayLike, d_head: int, dtype: DTypeLike = np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return cos and sin, each [*positions.shape, d_head] with equal halves."""
        angles = np.asarray(positions, np.float64)[..., None] * self.frequencies(d_head)
        magnitude = 1.0 if self.scaling is None else self.scaling.magnitude
        cos, sin = (
            np.tile((wave(angles) * magnitude).astype(numpy_dtype(dtype)), 2)
            for wave in (np.cos, np.sin)
        )
        return cos, sin


GPT_OSS_ROPE = Rope(150_000.0, YarnScaling(factor=32.0, original_length=4096, truncate=False))
