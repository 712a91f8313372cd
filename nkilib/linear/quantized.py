"""Quantized weights, as checkpoints hold them. Neither record copies its tensors."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from nkilib._host.arrays import as_kind, is_array, is_torch
from nkilib._host.checks import check_array, checked_dtype
from nkilib._host.devices import device_of, moved, on_host
from nkilib._host.dtypes import FP8
from nkilib.errors import ConfigError
from nkilib.kernels.spec.support import fp8_limit
from nkilib.targets import TRN1

# What every chip reads alike.
_LARGEST_CODES = {"int8": 127.0, **{name: fp8_limit(name, TRN1.generation) for name in FP8}}
_MX_BLOCK = 32
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # by byte: low, high


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight with one code per element: value = code x scale.

    Attributes:
        codes: [out, in] int8, float8_e4m3, float8_e4m3fn or float8_e5m2.
        scale: One number for the tensor, or [out] or [out, 1] for each output channel.
    """

    codes: Any
    scale: Any

    def __post_init__(self) -> None:
        check_array("codes", self.codes)
        checked_dtype("the dtype of codes", self.codes.dtype, ("int8", *FP8))
        if self.codes.ndim != 2:
            raise ConfigError(f"codes has shape {self.shape}; it must be [out, in]")
        self.channel_scales()

    @classmethod
    def quantize(
        cls, weight: Any, dtype: Any = "float8_e4m3", *, per_channel: bool = True
    ) -> "QuantizedWeight":
        """Round a dense [out, in] weight, with its largest magnitudes at the largest code."""
        check_array("weight", weight)
        target = checked_dtype("dtype", dtype, tuple(_LARGEST_CODES))
        values = on_host(weight).astype(np.float32)
        if values.ndim != 2 or values.size == 0:
            raise ConfigError(f"weight has shape {values.shape}; it must be [out, in]")
        peaks = np.abs(values).max(axis=1 if per_channel else None, keepdims=True)
        if not np.isfinite(peaks).all():
            raise ConfigError("weight holds NaN or infinity, which no scale can represent")
        largest = _LARGEST_CODES[target.name]
        scale = peaks / np.float32(largest)
        scale[scale == 0] = 1
        values = np.clip(values / scale, -largest, largest)
        codes = (np.rint(values) if target == np.int8 else values).astype(target)
        quantized = cls(as_kind(codes, is_torch(weight)), scale.reshape(-1))
        return quantized.to(device_of(weight))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this stands for."""
        return tuple(self.codes.shape)

    @property
    def device(self) -> str:
        """The name of the device that holds it."""
        return device_of(self.codes)

    def to(self, device: str) -> "QuantizedWeight":
        """This very record if its codes are on `device`, and otherwise one whose codes are."""
        codes = moved(self.codes, device)
        return self if codes is self.codes else QuantizedWeight(codes, self.scale)

    def channel_scales(self) -> np.ndarray:
        """A new fp32 array [out]."""
        out = self.shape[0]
        scale = on_host(self.scale) if is_array(self.scale) else self.scale
        try:
            scale = np.asarray(scale, np.float32)
        except (TypeError, ValueError):
            raise ConfigError(f"scale is {self.scale!r}; it must hold numbers") from None
        if scale.size != 1 and scale.shape not in ((out,), (out, 1)):
            raise ConfigError(
                f"scale has shape {scale.shape}; it must be one number, or ({out},) or ({out}, 1) "
                "for each output channel"
            )
        if not np.isfinite(scale).all():
            raise ConfigError("scale is not finite; it must hold no None, NaN or infinity")
        return np.broadcast_to(scale.reshape(-1), out).copy()

    def dequantize(self) -> np.ndarray:
        """The values, as an fp32 array [out, in]."""
        return on_host(self.codes).astype(np.float32) * self.channel_scales()[:, None]


@dataclass(frozen=True, eq=False)
class MXFP4Weight:
    """A block stream in GPT-OSS's checkpoint format: 32 E2M1 codes share a power of two.

    Attributes:
        blocks: [out, in / 32, 16] uint8, two codes to a byte, the low nibble first.
        scales: [out, in / 32] uint8; a block's codes are multiplied by 2 ** (scale - 127).
        transposed: The stream holds the weight's transpose, so `blocks` is [in, out / 32, 16].
    """

    blocks: Any
    scales: Any
    transposed: bool = False

    def __post_init__(self) -> None:
        for role, tensor in (("blocks", self.blocks), ("scales", self.scales)):
            check_array(role, tensor)
            checked_dtype(f"the dtype of {role}", tensor.dtype, ("uint8",))
        if self.scales.ndim != 2 or tuple(self.blocks.shape) != (*self.scales.shape, 16):
            raise ConfigError(
                f"blocks has shape {tuple(self.blocks.shape)} and scales {tuple(self.scales.shape)}"
                "; they must be [out, in / 32, 16] and [out, in / 32], of one expert"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this stands for."""
        stream = (self.scales.shape[0], self.scales.shape[1] * _MX_BLOCK)
        return stream[::-1] if self.transposed else stream

    @property
    def device(self) -> str:
        """The name of the device that holds it."""
        return device_of(self.blocks)

    def to(self, device: str) -> "MXFP4Weight":
        """This very record if its tensors are on `device`, and otherwise one whose tensors are."""
        blocks, scales = moved(self.blocks, device), moved(self.scales, device)
        is_there = blocks is self.blocks and scales is self.scales
        return self if is_there else MXFP4Weight(blocks, scales, self.transposed)

    def dequantize(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The values of output features start:stop, as an fp32 array [out, in]."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if not self.transposed:
            return _decode(self.blocks[start:stop], self.scales[start:stop])
        first, skipped = divmod(start, _MX_BLOCK)
        blocks = slice(first, -(-stop // _MX_BLOCK))
        values = _decode(self.blocks[:, blocks], self.scales[:, blocks])
        return values.T[skipped : skipped + stop - start]


def _decode(blocks: Any, scales: Any) -> np.ndarray:
    powers = on_host(scales).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    values = _E2M1_PAIRS[on_host(blocks)]
    values *= powers[:, :, None, None]
    return values.reshape(powers.shape[0], powers.shape[1] * _MX_BLOCK)


Quantized = QuantizedWeight | MXFP4Weight
