"""A model's attention, from its `config.json`. This needs neither torch nor transformers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nkilib._host.text_files import read_json_object
from nkilib.errors import ConfigError
from nkilib.kernels.spec.support import HEAD_SIZES, HIDDEN_MULTIPLE, MAX_HIDDEN

# What transformers assumes for a key that a family's file leaves out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt_oss": {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "max_position_embeddings": 131072,
    },
    "llama": {"attention_bias": False, "max_position_embeddings": 2048},
    "mistral": {
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 131072,
    },
    "qwen2": {
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "max_position_embeddings": 32768,
    },
}
_FAMILIES["ministral"] = _FAMILIES["mistral"]  # what transformers makes of one with layer_types
_SUPPORTED = f"use a model of type {', '.join(_FAMILIES)}"

# Settings that change the attention in a way that the kernels do not compute.
_FEATURES = {
    "attn_logit_softcapping": "soft-capping",
    "use_qk_norm": "QK-norm",
    "qk_norm": "QK-norm",
    "qk_layernorm": "QK-norm",
    "clip_qkv": "QKV clipping",
    "alibi": "ALiBi",
    "kv_lora_rank": "latent attention",
    "attention_chunk_size": "chunked attention",
}
_ALWAYS_QK_NORM = ("qwen3", "qwen3_moe", "gemma3", "gemma3_text", "olmo2", "olmo3", "olmoe")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LARGEST_COUNT = 4096  # of layers or heads


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    hidden: int
    q_heads: int
    kv_heads: int
    d_head: int
    windows: tuple[int, ...]  # per layer; 0 is full attention
    qkv_bias: bool
    op_bias: bool
    sink: bool
    max_positions: int


def read_config(path: str | Path) -> ModelConfig:
    """Read a `config.json`, or the one in a model's folder."""
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    fields = read_json_object(file, "a model's config.json")
    try:
        return parse_config(fields)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def parse_config(given: Mapping[str, Any]) -> ModelConfig:
    """Check the keys of a config, as transformers 4 or 5 writes them."""
    _refuse_other_attention(given)
    family = given.get("model_type")
    if family is None:
        raise ConfigError("model_type is missing; use the config.json that transformers wrote")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ConfigError(f"model_type is {family!r}, which is not supported; {_SUPPORTED}")
    fields = {**_FAMILIES[family], **given}
    hidden = _number(fields, "hidden_size", most=MAX_HIDDEN)
    q_heads = _number(fields, "num_attention_heads", most=_LARGEST_COUNT)
    kv_heads = _optional(fields, "num_key_value_heads", q_heads)
    d_head = _optional(fields, "head_dim", hidden // q_heads)
    if q_heads % kv_heads:
        raise ConfigError(
            f"num_attention_heads is {q_heads}; it must be a multiple of num_key_value_heads, "
            f"{kv_heads}"
        )
    if d_head not in HEAD_SIZES:
        sizes = " or ".join(map(str, HEAD_SIZES))
        raise ConfigError(f"head_dim is {d_head}; the kernels need a model with {sizes}")
    if hidden % HIDDEN_MULTIPLE:
        raise ConfigError(
            f"hidden_size is {hidden}; the kernels need a multiple of {HIDDEN_MULTIPLE}"
        )
    has_bias = "attention_bias" in _FAMILIES[family] and _flag(fields, "attention_bias")
    return ModelConfig(
        family,
        hidden,
        q_heads,
        kv_heads,
        d_head,
        _windows(family, fields),
        qkv_bias=has_bias or family == "qwen2",
        op_bias=has_bias,
        sink=family == "gpt_oss",
        max_positions=_number(fields, "max_position_embeddings"),
    )


def unsupported(feature: str, evidence: str) -> ConfigError:
    return ConfigError(
        f"the model uses {feature} ({evidence}), which the kernels do not compute; keep its own "
        f"attention, or {_SUPPORTED} without it"
    )


def _refuse_other_attention(fields: Mapping[str, Any]) -> None:
    for key, feature in _FEATURES.items():
        if fields.get(key):
            raise unsupported(feature, f"{key} is {fields[key]!r}")
    if fields.get("model_type") in _ALWAYS_QK_NORM:
        raise unsupported("QK-norm", f"model_type is {fields['model_type']!r}")
    if fields.get("is_causal") is False:
        raise unsupported("bidirectional attention", "is_causal is false")
    # transformers 5 moved RoPE's settings into rope_parameters.
    for rope in (fields, fields.get("rope_parameters"), fields.get("rope_scaling")):
        for key in ("partial_rotary_factor", "rotary_pct"):
            if isinstance(rope, Mapping) and rope.get(key) not in (None, 1):
                raise unsupported("partial RoPE", f"{key} is {rope[key]!r}")


def _windows(family: str, fields: Mapping[str, Any]) -> tuple[int, ...]:
    layers = range(_number(fields, "num_hidden_layers", most=_LARGEST_COUNT))
    if family == "llama" or (family == "qwen2" and not _flag(fields, "use_sliding_window")):
        return (0,) * len(layers)
    window, kinds = _optional(fields, "sliding_window", 0), fields.get("layer_types")
    if kinds is None:
        first = _number(fields, "max_window_layers", least=0) if family == "qwen2" else 0
        period = 2 if family == "gpt_oss" else 1
        return tuple(window if i >= first and i % period == 0 else 0 for i in layers)
    if not isinstance(kinds, list | tuple) or len(kinds) != len(layers):
        raise ConfigError(f"layer_types must list {len(layers)} layers, as num_hidden_layers says")
    for kind in kinds:
        if kind not in (_FULL, _SLIDING):
            raise ConfigError(f"layer_types has {kind!r}; the kernels take {_FULL} and {_SLIDING}")
    if _SLIDING in kinds and not window:
        raise ConfigError(f"layer_types has {_SLIDING}, but sliding_window is null; set it")
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)


def _number(fields: Mapping[str, Any], key: str, least: int = 1, most: int = 2**31 - 1) -> int:
    if key not in fields:
        raise ConfigError(f"{key} is missing; add it, or download the config again")
    value = fields[key]
    if type(value) not in (int, float) or not least <= value <= most or value % 1:
        shown = json.dumps(value, default=repr)
        raise ConfigError(f"{key} is {shown}; it must be a whole number from {least} to {most}")
    return int(value)


def _optional(fields: Mapping[str, Any], key: str, default: int) -> int:
    return default if fields.get(key) is None else _number(fields, key)


def _flag(fields: Mapping[str, Any], key: str) -> bool:
    if not isinstance(fields[key], bool | None):
        raise ConfigError(f"{key} is {fields[key]!r}; it must be true or false")
    return bool(fields[key])
