"""Decode: the attention block for a few new tokens of many sequences."""

import nki
import nki.language as nl

from nkilib.kernels.decode.layer import decode_layer
from nkilib.kernels.decode.plan import check_decode_limits
from nkilib.kernels.fused import Layer, check_layer


@nki.jit
def swa_fused_tkg(
    hidden_states: nl.NkiTensor,
    qkv_weight: nl.NkiTensor,
    op_weight: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    block_tables: nl.NkiTensor,
    cos_cache: nl.NkiTensor,
    sin_cache: nl.NkiTensor,
    sink: nl.NkiTensor,
    prior_tokens: nl.NkiTensor,
    qkv_bias: nl.NkiTensor,
    op_bias: nl.NkiTensor,
    scale: float = 1.0,
    sliding_window: int = 128,
    block_size: int = 128,
    num_q_heads: int = 16,
    num_kv_heads: int = 2,
    d_head: int = 64,
    k_scale: nl.NkiTensor = None,
    v_scale: nl.NkiTensor = None,
    seq_lens: nl.NkiTensor = None,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """`swa_fused_cte` for 1 to 8 new tokens per sequence, with the same arguments and results.

    Weights are read once per call, and a sliding layer reads only its window. A sequence whose
    table is all -1 is idle: it writes nothing. A token that is not finite spoils only its own
    output and that of the later tokens of its sequence.
    """
    layer = Layer(
        hidden_states, qkv_weight, op_weight, k_cache, v_cache, block_tables, cos_cache,
        sin_cache, sink, prior_tokens, qkv_bias, op_bias, k_scale, v_scale, seq_lens,
    )  # fmt: skip
    heads = (num_q_heads, num_kv_heads, d_head)
    shape = check_layer(layer, scale, sliding_window, block_size, heads)
    check_decode_limits(shape)
    output = nl.ndarray(hidden_states.shape, dtype=nl.bfloat16, buffer=nl.shared_hbm)
    decode_layer(shape, layer, output.flatten_dims(0, 1))
    return output, k_cache, v_cache
