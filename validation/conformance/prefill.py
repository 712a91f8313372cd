"""Calls of nki-library's prefill kernels. Each builder takes its shape, so benchmarks can too."""

from typing import Any

import numpy as np

from validation.conformance.case import (
    BF16,
    FP8,
    FP8_MAX,
    Call,
    Inputs,
    Library,
    attend,
    per_partition,
    rotate,
    through_fp8,
    wide,
)

INPUT_SCALE = 1 / 32  # of activations, under static FP8
CACHE_SCALE = 1 / 16
FP8_TOLERANCE = 0.06  # where the output itself is FP8, whose steps are up to 6% of a value


def attention_cte(
    library: Library,
    *,
    tokens: int = 640,
    q_heads: int = 4,
    kv_heads: int = 2,
    d_head: int = 64,
    window: int = 0,
    prior: int = 0,
    sinks: bool = False,
    transposed_output: bool = False,
) -> Call:
    inputs = Inputs()
    q = inputs.normal(q_heads, tokens, d_head, std=d_head**-0.5)
    room = -(-prior // 512) * 512  # the prior's buffer is longer than the part in use
    k, v = (inputs.normal(kv_heads, room + tokens, d_head) for _ in range(2))
    sink = inputs.normal(q_heads, 1, std=3, dtype=np.float32)
    arguments: dict[str, Any] = {
        "q": q,
        "k": k[:, room:].copy(),
        "v": v[:, room:].copy(),
        "tp_k": True,
    }
    arguments.update(sliding_window=window, sink=sink if sinks else None, tp_out=transposed_output)
    if prior:
        arguments.update(k_prior=k[:, :room].copy(), v_prior=v[:, :room].copy())
        arguments.update(prior_used_len=np.array([prior], np.int32))

    def expected() -> list[np.ndarray]:
        used = np.r_[:prior, room : room + tokens]
        keys, values = (wide(x[:, used]).repeat(q_heads // kv_heads, axis=0) for x in (k, v))
        age = prior + np.arange(tokens)[:, None] - np.arange(prior + tokens)
        visible = (age >= 0) & (age < (window or np.inf))
        output = attend(wide(q), keys, values, visible, sink[:, None] if sinks else -np.inf)
        return [output.swapaxes(1, 2) if transposed_output else output]

    return Call(library.get("core.attention.attention_cte.attention_cte"), arguments, expected)


def qkv(
    library: Library,
    *,
    tokens: int = 256,
    hidden: int = 512,
    q_heads: int = 4,
    kv_heads: int = 2,
    d_head: int = 64,
    rope: bool = False,
    static_fp8: bool = False,
    block_size: int = 0,
) -> Call:
    """With a `block_size`, K and V go to an FP8 block cache and only Q is a new output."""
    inputs = Inputs()
    heads = q_heads + 2 * kv_heads
    x, bias = inputs.normal(1, tokens, hidden), inputs.normal(1, heads * d_head)
    weight, weight_scale = inputs.weight(hidden, heads * d_head, static_fp8)
    cos, sin = inputs.angles(1, tokens, d_head // 2)
    arguments: dict[str, Any] = {"input": x, "fused_qkv_weights": weight, "bias": bias}
    arguments.update(d_head=d_head, num_q_heads=q_heads, num_kv_heads=kv_heads)
    arguments.update(quantization_type=library.quantization(static_fp8))
    if static_fp8:
        arguments.update(qkv_w_scale=per_partition(weight_scale, 3))
        arguments.update(qkv_in_scale=per_partition(INPUT_SCALE))
    if rope:
        arguments.update(fused_rope=True, cos_cache=np.tile(cos, 2), sin_cache=np.tile(sin, 2))
    if block_size:
        blocks = inputs.rng.permutation(tokens // block_size + 2)
        slots = (blocks[:, None] * block_size + np.arange(block_size)).reshape(-1)[:tokens]
        old = inputs.normal(len(blocks), block_size, kv_heads * d_head, dtype=FP8)
        arguments.update(k_cache=old.copy(), v_cache=old.copy(), kv_dtype="float8_e4m3")
        arguments.update(k_scale=per_partition(CACHE_SCALE), v_scale=per_partition(CACHE_SCALE))
        arguments.update(fp8_max=FP8_MAX, fp8_min=-FP8_MAX, use_block_kv=True)
        arguments.update(block_size=block_size, slot_mapping=slots[None].astype(np.int32))

    def expected() -> list[np.ndarray]:
        source = through_fp8(x, INPUT_SCALE) if static_fp8 else wide(x)
        out = (source @ wide(weight) * weight_scale + wide(bias)).reshape(tokens, heads, d_head)
        if rope:
            turned = out[:, : q_heads + kv_heads]
            turned[...] = rotate(turned, wide(cos)[0, :, None], wide(sin)[0, :, None])
        if not block_size:
            return [out.reshape(1, tokens, -1)]
        q, *new = np.split(out, [q_heads, q_heads + kv_heads], axis=1)
        caches = [wide(old), wide(old)]
        for cache, values in zip(caches, new, strict=True):
            cache[slots // block_size, slots % block_size] = (
                values.reshape(tokens, -1) / CACHE_SCALE
            )
        return [q.reshape(1, tokens, -1), *caches]

    # Under static FP8 the kernel also holds the bias, cos, sin and RoPE's products in FP8.
    tolerance = FP8_TOLERANCE if block_size or static_fp8 else 0.02
    return Call(library.get("core.qkv.qkv.qkv"), arguments, expected, tolerance)


def output_projection_cte(
    library: Library,
    *,
    tokens: int = 640,
    hidden: int = 1024,
    q_heads: int = 4,
    d_head: int = 64,
    static_fp8: bool = False,
) -> Call:
    inputs = Inputs()
    x, bias = inputs.normal(1, q_heads, d_head, tokens), inputs.normal(1, hidden)
    weight, weight_scale = inputs.weight(q_heads * d_head, hidden, static_fp8)
    arguments: dict[str, Any] = {"attention": x, "weight": weight, "bias": bias}
    arguments.update(quantization_type=library.quantization(static_fp8))
    if static_fp8:
        arguments.update(input_scales=per_partition(INPUT_SCALE))
        arguments.update(weight_scales=per_partition(weight_scale))

    def expected() -> list[np.ndarray]:
        source = through_fp8(x, INPUT_SCALE) if static_fp8 else wide(x)
        return [source.reshape(1, -1, tokens).swapaxes(1, 2) @ wide(weight) * weight_scale + bias]

    path = "core.output_projection.output_projection_cte.output_projection_cte"
    return Call(library.get(f"{path}.output_projection_cte"), arguments, expected)


def rope(library: Library, *, interleaved: bool = False, in_sbuf: bool = False) -> Call:
    d_head, batch, heads, tokens = 128, 2, 2, 64
    inputs = Inputs()
    x = inputs.normal(d_head, batch, heads, tokens)
    cos, sin = inputs.angles(d_head // 2, batch, tokens)
    arguments: dict[str, Any] = {"x_in": x, "cos": cos, "sin": sin, "lnc_shard": True}
    arguments.update(contiguous_layout=not interleaved, relayout_in_sbuf=in_sbuf)

    def expected() -> list[np.ndarray]:
        halves = np.r_[0:d_head:2, 1:d_head:2] if interleaved else np.arange(d_head)
        out = np.empty(x.shape)
        out[halves] = rotate(wide(x[halves]).T, wide(cos).T[:, None], wide(sin).T[:, None]).T
        return [out]

    return Call(library.get("core.embeddings.rope.RoPE"), arguments, expected)


def rmsnorm_quant(library: Library, *, static_fp8: bool = False) -> Call:
    tokens, hidden = 320, 1024
    inputs = Inputs()
    x, gain = inputs.normal(1, tokens, hidden, std=3), inputs.normal(1, hidden, dtype=BF16)
    kind = library.get("core.utils.common_types.QuantizationType")[
        "STATIC" if static_fp8 else "ROW"
    ]
    options = library.get("core.rmsnorm.rmsnorm_quant.RmsNormQuantKernelArgs")
    arguments: dict[str, Any] = {
        "hidden": x,
        "ln_w": gain,
        "kargs": options(quantization_type=kind),
    }
    if static_fp8:
        arguments.update(input_dequant_scale=per_partition(CACHE_SCALE))

    def expected() -> list[np.ndarray]:
        return [wide(x) * wide(gain) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6)]

    def dequantize(results: list[np.ndarray]) -> list[np.ndarray]:
        codes, tail = results[0][..., :hidden], results[0][..., hidden:]
        return [wide(codes) * (CACHE_SCALE if static_fp8 else tail.copy().view(np.float32))]

    kernel = library.get("core.rmsnorm.rmsnorm_quant.rmsnorm_quant_kernel")
    return Call(kernel, arguments, expected, FP8_TOLERANCE, dequantize)
