"""Each layer's FP8 scales: their file, and those that a checkpoint brings."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from nkilib._files import write_file
from nkilib.cache.quantization import positive_scale
from nkilib.errors import ConfigError
from nkilib.integrations._files import read_json_object

_VERSION = 1
# As in layers.3.self_attn.k_scale, .k_proj.k_scale and .attn.k_scale; kv_scale serves both sides.
_SCALE_NAME = re.compile(r"(?:^|\.)layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale$")
# Checkpoints are calibrated for codes up to 448, and ours end at 240. Doubling a scale halves the
# codes exactly, so nothing more clips and only subnormal codes round differently.
_CHECKPOINT_FACTOR = 2


@dataclass(frozen=True)
class KVScales:
    """One scale per layer for K, and one for V. A stored value is its code times its scale."""

    k: tuple[float, ...]
    v: tuple[float, ...]

    def __post_init__(self) -> None:
        for side in "kv":
            given = getattr(self, side)
            if not isinstance(given, list | tuple) or not 0 < len(given) == len(self.k):
                raise ConfigError("k_scale and v_scale must each list one number for every layer")
            scales = (positive_scale(f"{side}_scale", x, layer) for layer, x in enumerate(given))
            object.__setattr__(self, side, tuple(scales))

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {"version": _VERSION, "k_scale": self.k, "v_scale": self.v}
        write_file(path, json.dumps(document, indent=2) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "KVScales":
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"scales is a {type(path).__name__}; pass KVScales or a file's path")
        document: Any = read_json_object(Path(path), "a file that nkilib calibrate wrote")
        try:
            if (version := document.get("version")) != _VERSION:
                raise ConfigError(f"version is {version!r}, and this release reads {_VERSION}")
            return cls(document.get("k_scale"), document.get("v_scale"))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}; nkilib calibrate writes a new file") from None


def checkpoint_scales(model: Any, layers: int) -> KVScales | None:
    """The checkpoint's `k_scale` and `v_scale`, for our range of codes; None if it has none."""
    found: dict[tuple[str, int], float] = {}
    for match, tensor in _scale_tensors(model):
        if tensor.numel() != 1:
            raise ConfigError(
                f"{match.string} has shape {tuple(tensor.shape)}, and the kernels take one scale "
                "per layer; pass scales from nkilib calibrate"
            )
        found |= {(side, int(match[1])): tensor.item() * _CHECKPOINT_FACTOR for side in match[2]}
    if not found:
        return None
    try:
        return KVScales(*(tuple(found[side, layer] for layer in range(layers)) for side in "kv"))
    except KeyError as error:
        side, layer = error.args[0]
        raise ConfigError(
            f"the checkpoint has scales, but no {side}_scale for layer {layer}; pass scales from "
            "nkilib calibrate"
        ) from None


def _scale_tensors(model: Any) -> Iterator[tuple[re.Match[str], Any]]:
    """transformers drops keys that a model does not declare, so the files are read as well."""
    for path in _weight_files(model):
        with safe_open(path, "pt") as file:
            for match in filter(None, map(_SCALE_NAME.search, file.keys())):
                yield match, file.get_tensor(match.string)
    for name, tensor in model.state_dict().items():
        if held := _SCALE_NAME.search(name):
            yield held, tensor


def _weight_files(model: Any) -> list[Path]:
    """Those that the model was loaded from. Nothing is downloaded."""
    name = model.name_or_path
    if name and Path(name).is_dir():
        return sorted(Path(name).glob("model*.safetensors"))
    revision = getattr(model.config, "_commit_hash", None)
    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision) if name else None
    except ValueError:  # not a hub name: a folder that has gone
        return []
    return sorted(Path(config).parent.glob("model*.safetensors")) if isinstance(config, str) else []
