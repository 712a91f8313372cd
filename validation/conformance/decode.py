"""A call of nki-library's fused decode kernel. It takes its shape, so benchmarks can use it."""

import inspect
from typing import Any

import numpy as np

from validation.conformance.case import (
    Call,
    Inputs,
    Library,
    attend,
    per_partition,
    rotate,
    through_fp8,
    wide,
)
from validation.conformance.prefill import FP8_TOLERANCE, INPUT_SCALE


def _mask(library: Library, priors: np.ndarray, **shape: int) -> np.ndarray:
    """The mask is an input laid out in the kernel's own tiling, so AWS's helper must build it."""
    import torch

    build = library.get("core.attention.gen_mask_tkg_torch.build_full_attention_mask")
    lengths = torch.from_numpy(priors).float()
    mask = build(cache_lens=lengths, include_active_mask=True, transposed=True, **shape)
    return np.ascontiguousarray(mask.numpy()).astype(np.uint8)


def attention_block_tkg(
    library: Library,
    *,
    cores: int,
    batch: int = 2,
    tokens: int = 1,
    hidden: int = 512,
    q_heads: int = 4,
    d_head: int = 64,
    context: int = 512,
    block_size: int = 0,
    static_fp8: bool = False,
) -> Call:
    """One KV head, as the kernel requires. Without a `block_size` the cache is flat."""
    inputs = Inputs()
    x = inputs.normal(batch, tokens, hidden)
    w_qkv, qkv_scale = inputs.weight(hidden, (q_heads + 2) * d_head, static_fp8)
    w_out, out_scale = inputs.weight(q_heads * d_head, hidden, static_fp8)
    b_qkv, b_out = inputs.normal(1, w_qkv.shape[1], std=0.1), inputs.normal(1, hidden, std=0.02)
    cos, sin = inputs.angles(d_head // 2, batch, tokens)
    sink = inputs.normal(q_heads, 1, std=3, dtype=np.float32)
    length = block_size or context
    table = inputs.rng.permutation(batch * context // length) if block_size else np.arange(batch)
    # slots[b, p] is the row of position p in the cache, seen as [rows, d_head].
    slots = (table[:, None] * length + np.arange(length)).reshape(batch, context)
    shape = (len(table), length, d_head) if block_size else (batch, 1, length, d_head)
    k_old, v_old = inputs.normal(*shape), inputs.normal(*shape)
    priors = inputs.rng.integers(context // 32, context // 8 - 1, batch) * 8
    first_new = slots[np.arange(batch), priors] if block_size else priors
    kernel = library.get("experimental.transformer.attention_block_tkg.attention_block_tkg")
    # Every option must be given, so those not used here are switched off.
    arguments: dict[str, Any] = {
        name: False if parameter.annotation is bool else None
        for name, parameter in inspect.signature(kernel).parameters.items()
        if parameter.default is parameter.empty
    }
    mask_shape = {"batch": batch, "num_heads": q_heads, "s_active": tokens, "s_ctx": context}
    arguments.update(
        X=x,
        W_qkv=w_qkv,
        bias_qkv=b_qkv,
        quantization_type_qkv=library.quantization(static_fp8),
        cos=cos,
        sin=sin,
        rope_contiguous_layout=True,
        active_blocks_table=table.reshape(batch, -1).astype(np.uint32) if block_size else None,
        K_cache=k_old.copy(),
        V_cache=v_old.copy(),
        attention_mask=_mask(library, priors, lnc=cores, block_len=block_size, **mask_shape),
        sink=sink,
        update_cache=True,
        kv_cache_update_idx=first_new[:, None].astype(np.uint32),
        W_out=w_out,
        bias_out=b_out,
        quantization_type_out=library.quantization(static_fp8),
    )
    if static_fp8:
        arguments.update(
            weight_dequant_scale_qkv=per_partition(qkv_scale, 3),
            input_dequant_scale_qkv=per_partition(INPUT_SCALE),
            weight_dequant_scale_out=per_partition(out_scale),
            input_dequant_scale_out=per_partition(INPUT_SCALE),
        )

    def expected() -> list[np.ndarray]:
        source = through_fp8(x, INPUT_SCALE) if static_fp8 else wide(x)
        heads = (source @ wide(w_qkv) * qkv_scale + wide(b_qkv)).reshape(batch, tokens, -1, d_head)
        turns = [wide(factor).transpose(1, 2, 0)[:, :, None] for factor in (cos, sin)]
        heads[:, :, :-1] = rotate(heads[:, :, :-1], *turns)
        keys, values = wide(k_old).reshape(-1, d_head), wide(v_old).reshape(-1, d_head)
        rows = []
        for b, prior in enumerate(priors):
            used = slots[b, : prior + tokens]
            keys[used[prior:]], values[used[prior:]] = heads[b, :, -2], heads[b, :, -1]
            visible = np.arange(len(used)) <= prior + np.arange(tokens)[:, None]
            q = heads[b, :, :q_heads].swapaxes(0, 1) * d_head**-0.5
            mixed = attend(q, keys[used], values[used], visible, sink[:, None])
            rows.append(mixed.swapaxes(0, 1).reshape(tokens, -1))
        output = np.concatenate(rows) @ wide(w_out) * out_scale + wide(b_out)
        return [output, keys.reshape(shape), values.reshape(shape)]

    return Call(kernel, arguments, expected, FP8_TOLERANCE if static_fp8 else 0.02)
