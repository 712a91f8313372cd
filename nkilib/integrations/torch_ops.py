"""Importing this module registers `torch.ops.nkilib.swa_fused_cte` and `swa_fused_tkg`.

An operator takes its kernel's arguments, and `backend`. It updates the caches in place and returns
the output alone, since a custom operator may not return its inputs.
"""

import inspect
from typing import Any, get_args

from nkilib._backend import own_kernels
from nkilib._backend.inplace import kernel_function
from nkilib._host.extras import require
from nkilib.launch import launch

__all__ = ["swa_fused_cte", "swa_fused_tkg"]

torch = require("torch", extra="torch", purpose=__name__)

_MUTATED = {"k_cache": "Tensor(a!)", "v_cache": "Tensor(b!)"}


def _declaration(parameter: inspect.Parameter) -> str:
    kind, *alternatives = get_args(parameter.annotation) or (parameter.annotation,)
    name = kind.__name__ if kind in (bool, int, float, str) else "Tensor"
    text = f"{_MUTATED.get(parameter.name, name)}{'?' if alternatives else ''} {parameter.name}"
    return text if parameter.default is parameter.empty else f"{text}={parameter.default!r}"


def _schema(kernel: Any) -> str:
    """The kernel's own signature: the dispatcher leaves out arguments that equal their defaults."""
    parameters = inspect.signature(kernel_function(kernel)).parameters.values()
    return f"({', '.join(map(_declaration, parameters))}, *, str? backend=None) -> Tensor"


def _empty_output(hidden_states: Any, *_args: Any, **_kwargs: Any) -> Any:
    return hidden_states.new_empty(hidden_states.shape)


def _register(name: str) -> Any:
    kernel = getattr(own_kernels, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        return launch(kernel, *args, **kwargs)[0]

    operator = torch.library.custom_op(
        f"nkilib::{name}", run, mutates_args=tuple(_MUTATED), schema=_schema(kernel)
    )
    operator.register_fake(_empty_output)
    return getattr(torch.ops.nkilib, name)


swa_fused_cte = _register("swa_fused_cte")
swa_fused_tkg = _register("swa_fused_tkg")
