"""The stage kernels, chained so that they take and return what the fused kernel does."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nkilib._backend.inplace import kernel_function
from nkilib._backend.own_kernels import (
    output_projection,
    paged_attention,
    qkv_rope,
    write_kv_cache,
)


def run_stages(launch: Callable[..., Any], /, **arguments: Any) -> tuple[Any, Any, Any]:
    """Do the work of `swa_fused_cte(**arguments)` in four calls of `launch(kernel, **kwargs)`."""

    def run(kernel: Any, **results: Any) -> Any:
        return launch(kernel, **_taken_by(kernel, {**arguments, **results}))

    q, k, v = run(qkv_rope)
    attention = run(paged_attention, q=q, k=k, v=v)
    k_cache, v_cache = run(write_kv_cache, k=k, v=v)
    return run(output_projection, attention=attention), k_cache, v_cache


def stage_calls(arguments: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """The calls that `run_stages` makes, for timing: the input's values stand in for results."""
    hidden_states = arguments["hidden_states"]

    def stand_in(*features: int) -> np.ndarray:
        return np.resize(hidden_states, (*hidden_states.shape[:2], *features))

    q_heads, kv_heads, d_head = (arguments[n] for n in ("num_q_heads", "num_kv_heads", "d_head"))
    tensors = {
        **arguments,
        "q": stand_in(q_heads, d_head),
        "k": stand_in(kv_heads, d_head),
        "v": stand_in(kv_heads, d_head),
        "attention": stand_in(q_heads * d_head),
    }
    stages = (qkv_rope, paged_attention, write_kv_cache, output_projection)
    return [(kernel, _taken_by(kernel, tensors)) for kernel in stages]


def _taken_by(kernel: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kernel_function(kernel)).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
