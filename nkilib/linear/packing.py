"""A weight's runtime form: what the kernel is handed, made from what the user bound.

`nkilib.kernels.matmul.operands` defines the layouts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkilib._host.arrays import as_kind, contiguous, is_contiguous
from nkilib._host.devices import device_of, for_launch, moved, on_host
from nkilib._host.dtypes import E4M3, numpy_dtype
from nkilib.kernels.matmul.operands import PACKED_PANEL
from nkilib.kernels.matmul.tiling import MAX_ELEMENTS
from nkilib.kernels.spec.support import fp8_limit
from nkilib.kernels.tile.hardware import TILE
from nkilib.linear.quantized import MXFP4Weight, Quantized, QuantizedWeight
from nkilib.targets import TRN1

_BF16 = numpy_dtype("bfloat16")
_UINT8 = np.dtype(np.uint8)
_MAX_SHARD_COLUMNS = 2**20  # leaves room under the instruction limit for whole blocks of tokens

_CODES = np.arange(256, dtype=np.uint8)
_E4M3FN_VALUES = _CODES.view(numpy_dtype("float8_e4m3fn")).astype(np.float32)
_IS_PAST_240 = np.abs(_E4M3FN_VALUES) > fp8_limit("float8_e4m3fn", TRN1.generation)
_HALVED = (_E4M3FN_VALUES / 2).astype(numpy_dtype("float8_e4m3fn")).view(np.uint8)


@dataclass(frozen=True)
class Shard:
    """The output features start:stop of a weight, as the arguments of one launch."""

    start: int
    stop: int
    weight: Any
    layout: str
    scale: Any = None  # [1, stop - start] fp32, for codes


def _spans(shape: tuple[int, ...], max_elements: int) -> list[tuple[int, int]]:
    out, depth = shape
    step = max(1, min(_MAX_SHARD_COLUMNS, max_elements // depth))
    if PACKED_PANEL < step < out:
        step -= step % PACKED_PANEL
    return [(start, min(out, start + step)) for start in range(0, out, step)]


def borrow(weight: Any) -> Iterator[Shard]:
    """Views of a dense [out, in] weight. One with gaps in memory is copied, a launch at a time."""
    weight = for_launch(weight)
    for start, stop in _spans(weight.shape, MAX_ELEMENTS):
        rows = weight[start:stop]
        if is_contiguous(rows.T) and not is_contiguous(rows):
            yield Shard(start, stop, rows.T, "in_out")
        else:
            yield Shard(start, stop, contiguous(rows), "out_in")


def packed_bytes(weight: Any) -> int:
    """The size of the runtime form: the payload's, or for a block stream a dense copy's."""
    out, depth = weight.shape
    if isinstance(weight, QuantizedWeight):
        return out * (depth + np.dtype(np.float32).itemsize)
    return out * depth * (_BF16 if isinstance(weight, MXFP4Weight) else weight.dtype).itemsize


def _panel_views(packed: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Each panel's output features, and its two parts as [out, slices, 128] and [out, the rest]."""
    depth, out = packed.shape
    slices, spare = divmod(depth, TILE)
    for start in range(0, out, PACKED_PANEL):
        width = min(PACKED_PANEL, out - start)
        panel = packed.reshape(-1)[start * depth : (start + width) * depth]
        whole, rest = np.split(panel, [slices * TILE * width])
        columns = slice(start, start + width)
        yield columns, whole.reshape(TILE, slices, width).T, rest.reshape(spare, width).T


def passes_240(codes: np.ndarray) -> np.ndarray:
    """Which e4m3fn codes trn1 and trn2 would read as infinity or NaN (rule F2)."""
    return _IS_PAST_240[codes.view(np.uint8)]


def _within_240(codes: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Halve the e4m3fn channels that pass 240, and double their `scale`."""
    bits = codes.view(np.uint8)
    channels = passes_240(codes).any(axis=1, keepdims=True)
    scale[np.ravel(channels)] *= 2
    return np.where(channels, _HALVED[bits], bits) if channels.any() else bits


def _pack_shard(weight: Any, start: int, stop: int, device: str) -> Shard:
    """Works a panel at a time, so that nothing else of the weight's size is allocated."""
    scale = None
    if isinstance(weight, MXFP4Weight):
        dtype = _BF16  # which holds every MXFP4 value exactly
    else:
        if isinstance(weight, QuantizedWeight):
            weight, scale = weight.codes, weight.channel_scales()[start:stop].copy()
        source = on_host(weight[start:stop])
        dtype = _UINT8 if source.dtype.name in E4M3 else source.dtype
    packed = np.empty((weight.shape[1], stop - start), dtype)
    for columns, whole, rest in _panel_views(packed):
        if isinstance(weight, MXFP4Weight):
            rows = weight.dequantize(start + columns.start, start + columns.stop)
        elif scale is not None and source.dtype.name == "float8_e4m3fn":
            rows = _within_240(source[columns], scale[columns])
        else:
            rows = source[columns].view(dtype)
        split = rows.shape[1] - rest.shape[1]
        whole[...] = rows[:, :split].reshape(whole.shape)
        rest[...] = rows[:, split:]
    scales = None if scale is None else moved(scale[None, :], device)
    return Shard(start, stop, moved(packed, device), "packed", scales)


def pack(weight: Any, max_bytes: int | None = None) -> Iterator[Shard]:
    """Private copies of a dense or quantized weight, on its device, made as they are asked for."""
    elements = MAX_ELEMENTS
    if max_bytes is not None:
        out, depth = weight.shape
        elements = min(elements, out * depth * max_bytes // packed_bytes(weight))
    device = weight.device if isinstance(weight, Quantized) else device_of(weight)
    for start, stop in _spans(weight.shape, elements):
        yield _pack_shard(weight, start, stop, device)


def unpack(shards: list[Shard], dtype: np.dtype, as_torch: bool) -> Any:
    """A new dense weight or `QuantizedWeight` with the values of packed shards."""
    weight = np.empty((shards[-1].stop, shards[0].weight.shape[0]), dtype)
    for shard in shards:
        rows = weight[shard.start : shard.stop]
        for columns, whole, rest in _panel_views(on_host(shard.weight).view(dtype)):
            rows[columns] = np.concatenate([whole.reshape(len(whole), -1), rest], axis=1)
    placed = moved(as_kind(weight, as_torch), device_of(shards[0].weight))
    if shards[0].scale is None:
        return placed
    return QuantizedWeight(placed, np.concatenate([on_host(s.scale)[0] for s in shards]))
