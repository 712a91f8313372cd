"""Trace-time checks of the kernels' arguments. Each names what was given and what is needed."""

from typing import Any

import nki.language as nl

from nkilib.kernels.geometry import Geometry
from nkilib.kernels.hardware import TILE, core_count, is_gen2

MAX_CONTEXT = 131072  # keys that one query may see
MAX_POSITIONS = 1048576  # per row of the block table: index arithmetic stays exact in fp32
MAX_CACHE_ROWS = 16777216  # blocks x KV heads x block size, likewise
MAX_HIDDEN = 16384
_GEN2_TENSOR_BYTES = 2147483648.0


def expect_rank(name: str, tensor: Any, rank: int, layout: str) -> None:
    assert tensor != None, f"{name} is None; it must be a tensor {layout}"
    assert len(tensor.shape) == rank, f"{name} has shape {tensor.shape}; it must be {layout}"
    for size in tensor.shape:
        assert size > 0, f"{name} has shape {tensor.shape}; it must not be empty"


def expect(name: str, tensor: Any, shapes: list[tuple[int, ...]], dtypes: list[Any]) -> None:
    """Check a tensor against the shapes and dtypes that it may have."""
    assert tensor != None, f"{name} is None; it must be a tensor of shape {_either(shapes)}"
    assert tuple(tensor.shape) in shapes, (
        f"{name} has shape {tensor.shape}; it must be {_either(shapes)}"
    )
    assert tensor.dtype in dtypes, f"{name} has dtype {tensor.dtype}; it must be {_either(dtypes)}"


def _either(options: list[Any]) -> str:
    text = f"{options[0]}"
    for option in options[1:]:
        if option != options[0]:
            text = f"{text} or {option}"
    return text


def check_heads(num_q_heads: int, num_kv_heads: int, d_head: int) -> None:
    assert d_head in (64, 128), f"d_head is {d_head}; it must be 64 or 128"
    assert num_kv_heads >= 1, f"num_kv_heads is {num_kv_heads}; it must be at least 1"
    assert num_q_heads >= 1 and num_q_heads % num_kv_heads == 0, (
        f"num_q_heads is {num_q_heads}; it must be a multiple of num_kv_heads, {num_kv_heads}"
    )
    assert core_count() == 1 or not is_gen2(), (
        f"the kernel was launched on {core_count()} cores; trn1 and inf2 need kernel[1]"
    )


def check_projection(hidden_states: Any, qkv_weight: Any, qkv_bias: Any, columns: int) -> None:
    expect_rank("hidden_states", hidden_states, 3, "[batch, tokens, hidden size]")
    batch, tokens, hidden = hidden_states.shape
    expect("hidden_states", hidden_states, [(batch, tokens, hidden)], [nl.bfloat16])
    assert hidden % 32 == 0 and hidden <= MAX_HIDDEN, (
        f"hidden_states has a hidden size of {hidden}; it must be a multiple of 32, up to the "
        f"limit of {MAX_HIDDEN}"
    )
    expect("qkv_weight", qkv_weight, [(hidden, columns)], [nl.bfloat16])
    if qkv_bias != None:
        expect("qkv_bias", qkv_bias, [(1, columns)], [nl.bfloat16])


def check_rope(cos: Any, sin: Any, shape: tuple[int, int, int]) -> None:
    expect("cos_cache", cos, [shape], [nl.float32, nl.bfloat16])
    expect("sin_cache", sin, [shape], [nl.float32, nl.bfloat16])


def check_output_projection(op_weight: Any, op_bias: Any, shape: Geometry) -> None:
    depth = shape.q_heads * shape.d_head
    assert depth <= MAX_HIDDEN, (
        f"num_q_heads x d_head is {depth}; the limit is {MAX_HIDDEN}, so split the heads by rank"
    )
    expect("op_weight", op_weight, [(depth, shape.hidden)], [nl.bfloat16])
    if op_bias != None:
        expect("op_bias", op_bias, [(1, shape.hidden)], [nl.bfloat16])


def check_caches(
    k_cache: Any,
    v_cache: Any,
    k_scale: Any,
    v_scale: Any,
    kv_heads: int,
    block_size: int,
    d_head: int,
) -> None:
    assert block_size in (16, 32, 64) or (block_size > 0 and block_size % TILE == 0), (
        f"block_size is {block_size}; it must be 16, 32, 64 or a multiple of 128"
    )
    expect_rank("v_cache", v_cache, 4, "[blocks, num_kv_heads, block_size, d_head]")
    blocks = v_cache.shape[0]
    dtypes = [nl.bfloat16, nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e5m2]
    assert v_cache.dtype in dtypes, (
        f"v_cache has dtype {v_cache.dtype}; it must be {_either(dtypes)}"
    )
    assert tuple(v_cache.shape[1:]) == (kv_heads, block_size, d_head), (
        f"v_cache has shape {v_cache.shape}; by num_kv_heads, block_size and d_head it and k_cache "
        f"must have blocks of {(kv_heads, block_size, d_head)}"
    )
    assert k_cache != None and k_cache.dtype == v_cache.dtype, (
        f"k_cache must be a tensor with the dtype of v_cache, {v_cache.dtype}; it is "
        f"{None if k_cache == None else k_cache.dtype}"
    )
    is_fp8 = v_cache.dtype != nl.bfloat16
    layout = (blocks, kv_heads, block_size // 2, d_head, 2) if is_fp8 else tuple(v_cache.shape)
    expect("k_cache", k_cache, [layout], dtypes)
    rows = float(blocks) * kv_heads * block_size
    assert rows <= MAX_CACHE_ROWS, (
        f"v_cache has shape {v_cache.shape}; the limit for blocks x heads x block_size is "
        f"{MAX_CACHE_ROWS}"
    )
    assert not is_gen2() or rows * d_head * (1 if is_fp8 else 2) <= _GEN2_TENSOR_BYTES, (
        f"v_cache has shape {v_cache.shape}; the limit for a tensor on trn1 and inf2 is 2 GiB"
    )
    _check_scale("k_scale", k_scale, is_fp8)
    _check_scale("v_scale", v_scale, is_fp8)


def _check_scale(name: str, scale: Any, is_fp8: bool) -> None:
    if is_fp8:
        assert scale != None, (
            f"{name} is None; an FP8 cache needs it, as float32 [1, 1] or [128, 1]"
        )
        expect(name, scale, [(1, 1), (TILE, 1)], [nl.float32])
    else:
        assert scale == None, f"{name} is given; it must be None for a bfloat16 cache"


def check_tables(
    block_tables: Any, prior_tokens: Any, batch: int, tokens: int, block_size: int
) -> int:
    """Returns the positions that one row covers."""
    expect_rank("block_tables", block_tables, 2, "[batch, blocks per sequence]")
    width = block_tables.shape[1]
    expect("block_tables", block_tables, [(batch, width)], [nl.int32])
    expect("prior_tokens", prior_tokens, [(1, 1), (batch, 1)], [nl.int32])
    assert width <= MAX_POSITIONS // block_size, (
        f"block_tables has {width} blocks of {block_size} per sequence; the limit is "
        f"{MAX_POSITIONS} positions"
    )
    assert float(batch) * width <= MAX_CACHE_ROWS, (
        f"block_tables has shape {block_tables.shape}; the limit is {MAX_CACHE_ROWS} entries"
    )
    assert width * block_size >= tokens, (
        f"block_tables has {width} blocks of {block_size} per sequence; {tokens} new tokens need "
        f"at least {(tokens + block_size - 1) // block_size}"
    )
    return width * block_size


def check_lengths(seq_lens: Any, batch: int) -> None:
    if seq_lens != None:
        expect("seq_lens", seq_lens, [(batch, 1)], [nl.int32])


def check_paged_inputs(
    k: Any, v: Any, k_cache: Any, v_cache: Any, tables: Any, priors: Any, k_scale: Any, v_scale: Any
) -> int:
    """For a kernel that is given K and V. Returns the positions that a row of the table covers."""
    expect_rank("k", k, 4, "[batch, tokens, KV heads, d]")
    batch, tokens, kv_heads, d_head = k.shape
    assert d_head in (64, 128), f"k has shape {k.shape}; its last axis, d, must be 64 or 128"
    check_heads(kv_heads, kv_heads, d_head)
    expect("k", k, [tuple(k.shape)], [nl.bfloat16])
    expect("v", v, [tuple(k.shape)], [nl.bfloat16])
    expect_rank("v_cache", v_cache, 4, "[blocks, num_kv_heads, block_size, d_head]")
    check_caches(k_cache, v_cache, k_scale, v_scale, kv_heads, v_cache.shape[2], d_head)
    return check_tables(tables, priors, batch, tokens, v_cache.shape[2])


def attention_geometry(
    sizes: tuple[int, int, int],
    heads: tuple[int, int, int],
    capacity: int,
    sink: Any,
    scale: float,
    sliding_window: int,
) -> Geometry:
    """`sizes` is (batch, tokens, hidden size), and `heads` is (query heads, KV heads, d)."""
    batch, tokens, hidden = sizes
    assert sliding_window >= 0, (
        f"sliding_window is {sliding_window}; it must be positive, or 0 for full attention"
    )
    assert scale > 0.0, f"scale is {scale}; it must be positive"
    if sink != None:
        expect("sink", sink, [(batch, heads[0])], [nl.float32])
    window = capacity if sliding_window == 0 else min(sliding_window, capacity)
    assert window <= MAX_CONTEXT, (
        f"sliding_window is {sliding_window} and block_tables covers {capacity} positions; the "
        f"limit on the keys that a query may see is {MAX_CONTEXT}, so narrow one of them"
    )
    return Geometry(
        batch, tokens, hidden, heads[0], heads[1], heads[2], window, capacity, float(scale)
    )
