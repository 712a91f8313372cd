"""An NxD Inference attention module's parameters, as the kernels' arguments."""

from typing import Any

from nkilib._host.extras import require
from nkilib.errors import ConfigError

torch = require("torch", extra="torch", purpose=__package__)


def weight_arguments(attention: Any, batch: int) -> dict[str, Any]:
    """One rank's weights. Read at each call, since tracing replaces the parameters."""
    qkv, out = attention.get_qkv_proj(), attention.get_o_proj()
    # A parallel layer that feeds one of AWS's kernels is stored [in, out]; any other [out, in].
    is_parallel = attention.tensor_model_parallel_group is not None
    qkv_is_turned = is_parallel and (qkv.qkv_kernel_enabled or qkv.qkv_nki_kernel_enabled)
    out_is_turned = is_parallel and out.out_proj_kernel_enabled

    names = ["Wqkv"] if qkv.fused_qkv else ["q_proj", "k_proj", "v_proj"]
    matrices = [_matrix(qkv, name, qkv_is_turned and qkv.fused_qkv) for name in names]
    qkv_bias = op_bias = sink = None
    if attention.qkv_bias:
        qkv_bias = _side_by_side([_row(getattr(qkv, name).bias) for name in names])
    if attention.o_bias:
        # Every rank holds the whole bias, and all ranks share one traced graph.
        op_bias = _row(out.o_proj.bias) / attention.tp_degree
    if (sinks := attention.get_learned_sinks()) is not None:
        sink = sinks.data.float().repeat(batch, 1)
    return {
        "qkv_weight": _side_by_side(matrices),
        "op_weight": _matrix(out, "o_proj", out_is_turned),
        "qkv_bias": qkv_bias,
        "op_bias": op_bias,
        "sink": sink,
        "scale": 1 / attention.softmax_scale,  # there it is the divisor
        "num_q_heads": attention.num_heads,
        "num_kv_heads": attention.num_key_value_heads,
        "d_head": attention.head_dim,
    }


def _matrix(owner: Any, name: str, is_turned: bool) -> Any:
    """A linear layer's weight as [in, out]."""
    weight = getattr(owner, name).weight.data
    if weight.dtype != torch.bfloat16:
        raise ConfigError(
            f"{name}.weight is {weight.dtype}; the kernels need torch.bfloat16, so list self_attn "
            "in neuron_config.modules_to_not_convert if the model is quantized"
        )
    return weight if is_turned else weight.T


def _row(bias: Any) -> Any:
    return bias.data.to(torch.bfloat16)[None]


def _side_by_side(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
