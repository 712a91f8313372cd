"""Checks a config and its layer specs, and resolves their defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nkilib._host.dtypes import FLOATS, FP8, dtype_name
from nkilib.cache.errors import SpecError, whole_number
from nkilib.cache.quantization import Coding, resolve_codings
from nkilib.cache.spec import KVCacheConfig, KVLayerSpec, PagedParams

Kind = KVLayerSpec.Kind
Layout = KVLayerSpec.Layout


@dataclass(frozen=True)
class TokenLayer:
    """A layer that holds K and V per token."""

    is_cross: bool
    is_paged: bool
    is_preallocated: bool
    kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int
    k_coding: Coding
    v_coding: Coding


@dataclass(frozen=True)
class Slab:
    shape: tuple[int, ...]  # per slot
    dtype: str


@dataclass(frozen=True)
class StateLayer:
    conv: tuple[Slab, ...]
    recurrent: Slab | None


def resolve_layers(
    config: KVCacheConfig, specs: Sequence[KVLayerSpec]
) -> list[TokenLayer | StateLayer]:
    _check_config(config)
    if not isinstance(specs, Sequence) or not specs:
        raise SpecError("specs", f"is {specs!r}; pass a list with one KVLayerSpec per layer")
    for layer, spec in enumerate(specs):
        _check_fields(layer, spec)
    codings = zip(*(resolve_codings(config, specs, side) for side in "kv"), strict=True)
    return [
        _token_layer(config, layer, spec, *coding)
        if spec.kind in (Kind.AttentionKV, Kind.CrossAttentionKV)
        else _state_layer(config, layer, spec)
        for layer, (spec, coding) in enumerate(zip(specs, codings, strict=True))
    ]


def _require_type(field: str, value: Any, wanted: type, layer: int | None = None) -> None:
    if not isinstance(value, wanted):
        raise SpecError(field, f"is {value!r}; it must be a {wanted.__qualname__}", layer)


def _require_dtype(field: str, dtype: Any, names: Sequence[str], layer: int | None = None) -> str:
    if dtype_name(dtype) not in names:
        raise SpecError(field, f"is {dtype_name(dtype)}; use one of {', '.join(names)}", layer)
    return dtype_name(dtype)


def _check_config(config: KVCacheConfig) -> None:
    _require_type("config", config, KVCacheConfig)
    for field in ("num_kv_heads", "head_dim", "max_seqs", "max_tokens_per_seq"):
        whole_number(field, getattr(config, field), 1)
    whole_number("max_rewind", config.max_rewind, 0)
    _require_dtype("kv_dtype", config.kv_dtype, FLOATS + FP8)
    if config.mode is not None:
        _require_type("mode", config.mode, KVCacheConfig.Mode)
    if config.paged is not None:
        _require_type("paged", config.paged, PagedParams)
        for field, least in (("block_size", 1), ("num_blocks", 0), ("max_snapshots", 0)):
            whole_number(field, getattr(config.paged, field), least)
    elif config.mode is KVCacheConfig.Mode.Paged:
        raise SpecError("mode", "is Paged, but paged is None; set paged=PagedParams(...)")


def _check_fields(layer: int, spec: KVLayerSpec) -> None:
    _require_type("spec", spec, KVLayerSpec, layer)
    _require_type("kind", spec.kind, Kind, layer)
    _require_type("layout", spec.layout, Layout, layer)
    _require_type("preallocate", spec.preallocate, bool, layer)
    _require_type("conv_states", spec.conv_states, Sequence, layer)
    for field in ("kv_heads", "head_dim", "v_head_dim", "window"):
        whole_number(field, getattr(spec, field), 0, layer)
    if spec.window and spec.kind is not Kind.AttentionKV:
        problem = f"is {spec.window} on a {spec.kind.name} layer, which cannot slide; set it to 0"
        raise SpecError("window", problem, layer)
    for field, kind in (("conv_states", Kind.ConvState), ("recurrent_state", Kind.RecurrentState)):
        is_needed = spec.kind in (kind, Kind.HybridState)
        if is_needed and not getattr(spec, field):
            problem = f"is not set; a {spec.kind.name} layer needs a KVLayerSpec.{kind.name}"
            raise SpecError(field, problem, layer)
        if getattr(spec, field) and not is_needed:
            problem = f"is set on a layer of kind {spec.kind.name}; use {kind.name} or HybridState"
            raise SpecError(field, problem, layer)


def _is_paged(config: KVCacheConfig, layer: int, spec: KVLayerSpec) -> bool:
    is_cross = spec.kind is Kind.CrossAttentionKV
    if spec.layout is Layout.Auto:
        pages = config.paged is not None and config.mode is not KVCacheConfig.Mode.Continuous
        return pages and not is_cross
    if spec.layout is Layout.Continuous:
        return False
    if is_cross:
        raise SpecError("layout", "is Paged on a CrossAttentionKV layer; use Continuous", layer)
    if config.paged is None:
        raise SpecError("layout", "is Paged, but the cache has no pool; set config.paged", layer)
    return True


def _token_layer(
    config: KVCacheConfig, layer: int, spec: KVLayerSpec, k_coding: Coding, v_coding: Coding
) -> TokenLayer:
    is_cross, is_paged = spec.kind is Kind.CrossAttentionKV, _is_paged(config, layer, spec)
    if is_paged and spec.v_head_dim:
        problem = (
            f"is {spec.v_head_dim}, but a paged layer's planes are alike; use Layout.Continuous"
        )
        raise SpecError("v_head_dim", problem, layer)
    if is_paged and k_coding.scale and config.paged and config.paged.block_size % 2:
        problem = f"is {config.paged.block_size}; FP8 keys are stored in pairs, so make it even"
        raise SpecError("block_size", problem, layer)
    head_dim = int(spec.head_dim or config.head_dim)
    return TokenLayer(
        is_cross=is_cross,
        is_paged=is_paged,
        is_preallocated=is_cross or spec.preallocate,
        kv_heads=int(spec.kv_heads or config.num_kv_heads),
        head_dim=head_dim,
        v_head_dim=int(spec.v_head_dim or head_dim),
        window=int(spec.window),
        k_coding=k_coding,
        v_coding=v_coding,
    )


def _state_layer(config: KVCacheConfig, layer: int, spec: KVLayerSpec) -> StateLayer:
    def sizes(field: str, state: Any, wanted: type, *names: str) -> tuple[int, ...]:
        _require_type(field, state, wanted, layer)
        return tuple(whole_number(f"{field}.{n}", getattr(state, n), 1, layer) for n in names)

    if config.max_rewind:
        problem = (
            f"is {config.max_rewind}, but a {spec.kind.name} layer cannot go back; set it to 0"
        )
        raise SpecError("max_rewind", problem, layer)
    conv = tuple(
        Slab(
            sizes("conv_states", state, KVLayerSpec.ConvState, "dim", "width"),
            _require_dtype("kv_dtype", config.kv_dtype, FLOATS, layer),
        )
        for state in spec.conv_states
    )
    if (state := spec.recurrent_state) is None:
        return StateLayer(conv, None)
    shape = sizes("recurrent_state", state, KVLayerSpec.RecurrentState, "heads", "k_dim", "v_dim")
    dtype = _require_dtype("recurrent_state.dtype", state.dtype, FLOATS, layer)
    return StateLayer(conv, Slab(shape, dtype))
