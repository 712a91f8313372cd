"""Finds a model's attention modules, and checks that the kernels compute what they do."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import Linear
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nkilib.errors import ConfigError
from nkilib.integrations._model_config import ModelConfig, parse_config, unsupported
from nkilib.layers import AttentionWeights

CACHE_ARGUMENTS = ("cache", "past_key_values")  # it was renamed within transformers 5
_SHADOWED = "_nki_shadowed"  # on a base model: each module, with the `forward` that it had before
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_FUNCTIONS = ("apply_rotary_pos_emb", "eager_attention_forward")  # what the attention calls


def describe(model: Any) -> tuple[ModelConfig, list[Any]]:
    """The model's config, and its attention modules in order."""
    if not isinstance(model, PreTrainedModel):
        raise ConfigError(
            f"model is a {type(model).__name__}; pass a transformers model, such as "
            "AutoModelForCausalLM.from_pretrained returns"
        )
    config = config_of(model)
    layers = model.base_model.layers
    if len(layers) < len(config.windows):
        raise ConfigError(
            f"the model has {len(layers)} layers, but num_hidden_layers is {len(config.windows)}; "
            "make them agree"
        )
    return config, [layer.self_attn for layer in layers[: len(config.windows)]]


def config_of(model: Any, **changes: Any) -> ModelConfig:
    fields = model.config.to_dict() | changes
    if fields.get("model_type") == "mistral":
        # Mistral's classes ignore the list. The Auto classes load a file with one as Ministral.
        fields.pop("layer_types", None)
    return parse_config(fields)


def require_stock(base: Any, attentions: list[Any], config: ModelConfig) -> None:
    """Refuse whatever would run inside the attention modules, since the kernels replace them."""
    registry = torch.nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        raise _bypassed("a forward hook on all modules")
    implementation = base.config._attn_implementation
    function = dict(ALL_ATTENTION_FUNCTIONS).get(implementation)  # eager is not listed
    if _is_foreign(function.func if isinstance(function, partial) else function):
        raise unsupported("attention code of its own", f"attn_implementation is {implementation!r}")
    shadowed = dict(vars(base).get(_SHADOWED, []))
    for index, attention in enumerate(attentions):
        where = f"layer {index}'s self_attn"
        _require_stock_class(attention, config)
        if _is_replaced(attention, shadowed.get(attention, vars(attention).get("forward"))):
            raise _bypassed(f"a replaced forward on {where}")
        if not attention.is_causal:
            raise unsupported("bidirectional attention", f"is_causal is false on {where}")
        for name in _PROJECTIONS:
            if attached := attachment(_plain_linear(attention, name), f"{where}.{name}"):
                raise _bypassed(attached)


def _require_stock_class(attention: Any, config: ModelConfig) -> None:
    kind = type(attention)
    if hasattr(attention, "q_norm") or hasattr(attention, "k_norm"):
        raise unsupported("QK-norm", f"{kind.__name__} has q_norm or k_norm")
    if not kind.__module__.startswith(f"transformers.models.{config.model_type}."):
        raise unsupported("attention code of its own", f"{kind.__module__}.{kind.__name__}")
    functions = {name: getattr(sys.modules[kind.__module__], name, None) for name in _FUNCTIONS}
    functions |= {f"{kind.__name__}.forward": kind.forward, "Linear.forward": Linear.forward}
    for name, function in functions.items():
        if _is_foreign(function):
            raise unsupported("attention code of its own", f"{name} has been patched")


def _is_foreign(function: Any) -> bool:
    """Whether it, or a function that it wraps, was defined outside PyTorch and transformers."""
    if function is None:
        return False
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    is_stock = home.partition(".")[0] in ("torch", "transformers", "kernels")
    return not is_stock or _is_foreign(getattr(function, "__wrapped__", None))


def _is_replaced(module: Any, forward: Any) -> bool:
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def attachment(module: Any, name: str) -> str | None:
    """Describes the user's code that runs with a module, if there is any."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if any(map(_is_foreign, hooks)) or any(not inspect.isfunction(hook) for hook in hooks):
        return f"a forward hook on {name}"
    forward = vars(module).get("forward")
    if _is_replaced(module, forward) and not isinstance(forward, _Shadow):
        return f"a replaced forward on {name}"
    return None


def inner_attachment(base: Any) -> str | None:
    """The decoder's own hooks run outside ours, but a `forward` that it had before runs inside."""
    earlier = dict(vars(base).get(_SHADOWED, [])).get(base)
    return "a replaced forward on its decoder" if _is_replaced(base, earlier) else None


def _bypassed(attached: str) -> ConfigError:
    return ConfigError(
        f"the model has {attached}, which the kernels would skip; take it off, fold it into the "
        "weights, or hook self_attn as a whole"
    )


def weights_of(module: Any, config: ModelConfig) -> AttentionWeights:
    """A bf16 copy of one module's weights, in the kernels' layout."""
    q, k, v, o = (getattr(module, name) for name in _PROJECTIONS)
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
    if type(linear) is not Linear:
        raise ConfigError(
            f"{name} is a {type(linear).__module__}.{type(linear).__name__}, and the kernels need "
            "a plain Linear; merge adapters and load the attention weights unquantized"
        )
    if type(linear.weight.data) is not torch.Tensor or not linear.weight.is_floating_point():
        raise ConfigError(f"{name}'s weight is quantized or sharded; load it as a plain tensor")
    if linear.weight.is_meta:
        raise ConfigError(f"{name} is offloaded or not loaded; load the whole model on one device")
    return linear


class _Shadow(partial[Any]):
    """A `forward` of ours."""


def forward_parameters(model: Any) -> list[str]:
    return list(inspect.signature(type(model.base_model).forward).parameters)[1:]


def cache_argument(model: Any) -> str:
    return next(name for name in CACHE_ARGUMENTS if name in forward_parameters(model))


def is_shadowed_by(base: Any, forward: Any) -> bool:
    return getattr(base.forward, "func", None) == forward


def shadow(base: Any, forwards: dict[Any, Any]) -> None:
    """Replace modules' `forward` alone, so that parameters, hooks and the state dict stay."""
    setattr(base, _SHADOWED, [(module, vars(module).get("forward")) for module in forwards])
    for module, forward in forwards.items():
        module.forward = forward if isinstance(forward, _Shadow) else _Shadow(forward)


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
