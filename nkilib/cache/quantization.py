"""Settles the dtype and the scale of each layer's K and V, from the places that may set them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkilib._host.arrays import cast
from nkilib._host.checks import is_scale, real_number
from nkilib._host.dtypes import FP8, dtype_name
from nkilib.cache.errors import SpecError
from nkilib.cache.spec import KVCacheConfig, KVLayerSpec, KVQuantSpec
from nkilib.kernels.spec.support import fp8_limit
from nkilib.targets import Target


@dataclass(frozen=True)
class Coding:
    """How one plane stores values. `scale` is None unless it holds FP8 codes."""

    dtype: str
    scale: float | None = None

    def encode(self, values: np.ndarray, target: Target) -> np.ndarray:
        """Codes are clamped as the kernels clamp them on `target`."""
        if self.scale is not None:
            limit = fp8_limit(self.dtype, target.generation)
            with np.errstate(over="ignore"):
                values = np.clip(values.astype(np.float32) / np.float32(self.scale), -limit, limit)
        return cast(values, self.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return codes if self.scale is None else codes.astype(np.float32) * np.float32(self.scale)


def resolve_codings(config: KVCacheConfig, specs: Sequence[KVLayerSpec], side: str) -> list[Coding]:
    """One coding per layer for `side`, "k" or "v"."""
    field = f"{side}_scale"
    quant = _scheme(config, specs, side)
    given = {"the config": getattr(config, field)}
    if quant and positive_scale(f"{side}_quant.scale", quant.scale) != 1:
        given[f"{side}_quant.scale"] = quant.scale
    cache_wide = {place: scale for place, scale in given.items() if scale is not None}
    overrides = _overrides(specs, field)
    first = min(overrides, default=None)

    if quant is None:
        if cache_wide or overrides:
            problem = f"is set, but {side.upper()} is not quantized; set config.{side}_quant"
            raise SpecError(field, problem, first)
        return [Coding(dtype_name(config.kv_dtype))] * len(specs)
    places = [*cache_wide, *(["the layer"] if overrides else [])]
    if len(places) > 1:
        raise SpecError(field, f"is set by {' and by '.join(places)}; keep only one", first)
    default = positive_scale(field, next(iter(cache_wide.values()), 1.0))
    dtype = dtype_name(quant.dtype)
    return [Coding(dtype, overrides.get(layer, default)) for layer in range(len(specs))]


def positive_scale(field: str, scale: Any, layer: int | None = None) -> float:
    number = real_number(scale)
    if number is None or not is_scale(number):
        raise SpecError(field, f"is {scale!r}; it must be a number > 0, in float32's range", layer)
    return number


def _scheme(config: KVCacheConfig, specs: Sequence[KVLayerSpec], side: str) -> KVQuantSpec | None:
    field = f"{side}_quant"
    for layer, spec in enumerate(specs):
        if getattr(spec, field) is not None:
            problem = (
                f"is set on a layer, but all layers share one scheme; set KVCacheConfig.{field}"
            )
            raise SpecError(field, problem, layer)
    quant = getattr(config, field)
    if quant is None:
        return KVQuantSpec(config.kv_dtype) if dtype_name(config.kv_dtype) in FP8 else None
    if not isinstance(quant, KVQuantSpec):
        raise SpecError(field, f"is {quant!r}; it must be a KVQuantSpec")
    for name in ("block", "per_token", "kv_cache_scheme"):
        if (value := getattr(quant, name)) is not None and value is not False:
            problem = f"is {value!r}, but the kernels read one {side}_scale per layer; unset it"
            raise SpecError(f"{field}.{name}", problem)
    if dtype_name(quant.dtype) not in FP8:
        problem = f"is {dtype_name(quant.dtype)}; use one of {', '.join(FP8)}"
        raise SpecError(f"{field}.dtype", problem)
    return quant


def _overrides(specs: Sequence[KVLayerSpec], field: str) -> dict[int, float]:
    """The layers' own scales: one for every attention layer, or none."""
    overrides, bare = {}, []
    for layer, spec in enumerate(specs):
        scale = getattr(spec, field)
        if spec.kind is KVLayerSpec.Kind.AttentionKV and scale is None:
            bare.append(layer)
        elif spec.kind is KVLayerSpec.Kind.AttentionKV:
            overrides[layer] = positive_scale(field, scale, layer)
        elif scale is not None:
            problem = f"is set on a {spec.kind.name} layer; only AttentionKV layers take it"
            raise SpecError(field, problem, layer)
    if overrides and bare:
        problem = f"is unset, but layer {min(overrides)} has one; set it on every AttentionKV layer"
        raise SpecError(field, problem, bare[0])
    return overrides
