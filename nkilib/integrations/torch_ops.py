"""Importing this module registers `torch.ops.nkilib.swa_fused_cte` and `swa_fused_tkg`.

An operator takes its kernel's arguments, and `backend`. It updates the caches in place and returns
the output alone, since a custom operator may not return its inputs.
"""

from typing import Any

from nkilib._backend import own_kernels
from nkilib._host.extras import require
from nkilib.launch import launch

__all__ = ["swa_fused_cte", "swa_fused_tkg"]

torch = require("torch", extra="torch", purpose=__name__)

# The dispatcher leaves out arguments that equal these defaults, so they must be the kernels' own.
_SCHEMA = (
    "(Tensor hidden_states, Tensor qkv_weight, Tensor op_weight, Tensor(a!) k_cache, "
    "Tensor(b!) v_cache, Tensor block_tables, Tensor cos_cache, Tensor sin_cache, Tensor? sink, "
    "Tensor prior_tokens, Tensor? qkv_bias, Tensor? op_bias, float scale=1.0, "
    "int sliding_window=128, int block_size=128, int num_q_heads=16, int num_kv_heads=2, "
    "int d_head=64, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? seq_lens=None, "
    "*, str? backend=None) -> Tensor"
)


def _empty_output(hidden_states: Any, *_args: Any, **_kwargs: Any) -> Any:
    return hidden_states.new_empty(hidden_states.shape)


def _register(name: str) -> Any:
    kernel = getattr(own_kernels, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        return launch(kernel, *args, **kwargs)[0]

    operator = torch.library.custom_op(
        f"nkilib::{name}", run, mutates_args=("k_cache", "v_cache"), schema=_SCHEMA
    )
    operator.register_fake(_empty_output)
    return getattr(torch.ops.nkilib, name)


swa_fused_cte = _register("swa_fused_cte")
swa_fused_tkg = _register("swa_fused_tkg")
