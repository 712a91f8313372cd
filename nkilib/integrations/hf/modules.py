"""Finds a model's attention modules, and checks that the kernels compute what they do."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from nkilib.errors import ConfigError
from nkilib.integrations._model_config import ModelConfig, parse_config, unsupported
from nkilib.layers import AttentionWeights

CACHE_ARGUMENTS = ("cache", "past_key_values")  # it was renamed within transformers 5
_SHADOWED = "_nki_shadowed"  # on a base model: each module, with the `forward` that it had before
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def describe(model: Any) -> tuple[ModelConfig, list[Any]]:
    """The model's config, and its attention modules in order."""
    if not isinstance(model, PreTrainedModel):
        raise ConfigError(
            f"model is a {type(model).__name__}; pass a transformers model, such as "
            "AutoModelForCausalLM.from_pretrained returns"
        )
    config = parse_config(model.config.to_dict())
    layers = model.base_model.layers
    if len(layers) < len(config.windows):
        raise ConfigError(
            f"the model has {len(layers)} layers, but num_hidden_layers is {len(config.windows)}; "
            "make them agree"
        )
    return config, [layer.self_attn for layer in layers[: len(config.windows)]]


def weights_of(module: Any, config: ModelConfig) -> AttentionWeights:
    """A bf16 copy of one module's weights, in the kernels' layout."""
    kind = type(module)
    if hasattr(module, "q_norm") or hasattr(module, "k_norm"):
        raise unsupported("QK-norm", f"{kind.__name__} has q_norm or k_norm")
    if not kind.__module__.startswith(f"transformers.models.{config.model_type}."):
        raise unsupported("attention code of its own", f"{kind.__module__}.{kind.__name__}")
    q, k, v, o = (_plain_linear(module, name) for name in _PROJECTIONS)
    return AttentionWeights.from_projections(
        q.weight,
        k.weight,
        v.weight,
        o.weight,
        d_head=config.d_head,
        q_bias=q.bias,
        k_bias=k.bias,
        v_bias=v.bias,
        o_bias=o.bias,
        sink=module.sinks if config.sink else None,
    )


def _plain_linear(module: Any, name: str) -> Any:
    linear = getattr(module, name)
    if type(linear) is not torch.nn.Linear:
        raise ConfigError(
            f"{name} is a {type(linear).__module__}.{type(linear).__name__}, and the kernels need "
            "a plain Linear; merge adapters and load the attention weights unquantized"
        )
    if linear.weight.is_meta:
        raise ConfigError(f"{name} is offloaded or not loaded; load the whole model on one device")
    return linear


class WeightWatch:
    """Notices a parameter that is replaced, or written in place as `load_state_dict` does."""

    def __init__(self, attentions: list[Any]) -> None:
        self._attentions = attentions
        self._seen: list[tuple[int, int]] | None = self._look()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has parameters of its own, which its first call will record."""
        return {**vars(self), "_seen": [] if self.has_changed() else None}

    def has_changed(self) -> bool:
        now = self._look()
        self._seen = now if self._seen is None else self._seen
        return now != self._seen

    def _look(self) -> list[tuple[int, int]]:
        return [
            (id(parameter), 0 if parameter.is_inference() else parameter._version)
            for attention in self._attentions
            for parameter in attention.parameters()
        ]


def forward_parameters(model: Any) -> list[str]:
    return list(inspect.signature(type(model.base_model).forward).parameters)[1:]


def cache_argument(model: Any) -> str:
    return next(name for name in CACHE_ARGUMENTS if name in forward_parameters(model))


def shadow(base: Any, forwards: dict[Any, Any]) -> None:
    """Replace modules' `forward` alone, so that parameters, hooks and the state dict stay."""
    setattr(base, _SHADOWED, [(module, vars(module).get("forward")) for module in forwards])
    for module, forward in forwards.items():
        module.forward = forward


def unshadow(base: Any) -> dict[Any, Any]:
    """Undo `shadow`, if it was called, and return what it was given."""
    forwards = {}
    for module, earlier in vars(base).pop(_SHADOWED, []):
        forwards[module] = vars(module).pop("forward")
        if earlier is not None:
            module.forward = earlier
    return forwards


@contextlib.contextmanager
def own_attention(model: Any) -> Iterator[None]:
    """Inside the block, the model is stock."""
    forwards = unshadow(model.base_model)
    try:
        yield
    finally:
        if forwards:
            shadow(model.base_model, forwards)
