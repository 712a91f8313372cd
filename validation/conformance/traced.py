"""More calls of nki-library's kernels, only traced for their forms and compared with nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from validation.conformance.case import BF16, FP8, Library, per_partition

_DTYPES = (BF16, np.float16, np.float32)


def _zeros(*shape: int, dtype: Any = BF16) -> np.ndarray:
    return np.zeros(shape, dtype)


def _projections(library: Library, dtype: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    norms = library.get("core.utils.common_types.NormType")
    row = _zeros(1, 512, dtype=dtype)
    weight = _zeros(512, 512, dtype=dtype)
    for tokens in (4, 256):
        for norm in ("NO_NORM", "RMS_NORM", "LAYER_NORM"):
            yield (
                "core.qkv.qkv.qkv",
                {
                    "input": _zeros(1, tokens, 512, dtype=dtype),
                    "fused_qkv_weights": weight,
                    "bias": row,
                    "fused_norm_type": norms[norm],
                    "gamma_norm_weights": None if norm == "NO_NORM" else row,
                    "layer_norm_bias": row if norm == "LAYER_NORM" else None,
                },
            )
    for transposed in (False, True):
        yield (
            "core.output_projection.output_projection_tkg.output_projection_tkg",
            {
                "attention": _zeros(64, 2, 8, 2, dtype=dtype),
                "weight": weight,
                "bias": row,
                "TRANSPOSE_OUT": transposed,
            },
        )


def _attention_backward(dtype: Any) -> dict[str, Any]:
    tensors = dict.fromkeys(("q_ref", "k_ref", "v_ref", "o_ref", "dy_ref"))
    return {name: _zeros(1, 2, 64, 1024, dtype=dtype) for name in tensors} | {
        "lse_ref": _zeros(1, 2, 128, 8, dtype=np.float32),
        "sinks_ref": _zeros(1, 2, dtype=dtype),
        "use_causal_mask": True,
        "mixed_precision": True,
        "sliding_window": 128,
    }


def calls(library: Library) -> Iterator[tuple[str, dict[str, Any]]]:
    """The dotted path of a kernel, and its keyword arguments."""
    activations = library.get("core.utils.common_types.ActFnType")
    for dtype in _DTYPES:
        yield from _projections(library, dtype)
        yield "core.attention.attention_bwd.attention_bwd", _attention_backward(dtype)
        yield "core.cumsum.cumsum.cumsum", {"x": _zeros(64, 4096, dtype=dtype)}
        yield (
            "core.max.cascaded_max.cascaded_max",
            {"input_tensor": _zeros(4, 1, 4096, dtype=dtype)},
        )
    for dtype in (BF16, np.float32):
        yield (
            "experimental.loss.cross_entropy.cross_entropy_forward",
            {
                "logits_hbm": _zeros(64, 1024, dtype=dtype),
                "targets_hbm": _zeros(64, dtype=np.int32),
                "chunk_size": 512,
            },
        )
        for activation in activations:
            yield (
                "experimental.conv.conv1d.conv1d",
                {
                    "x_in": _zeros(2, 64, 256, dtype=dtype),
                    "filters": _zeros(3, 64, 64, dtype=dtype),
                    "bias": _zeros(64, dtype=dtype),
                    "activation_fn": activation,
                },
            )
        heads = {name: _zeros(1, 2, 256, 64, dtype=dtype) for name in ("q", "k", "q_out", "k_out")}
        table = _zeros(256, 64, dtype=dtype)
        yield "core.embeddings.rope_hf.rope_hf", heads | {"cos": table, "sin": table}
    yield (
        "core.subkernels.find_nonzero_indices.find_nonzero_indices",
        {"input_tensor": _zeros(256, 16, dtype=np.float32)},
    )
    yield (
        "core.output_projection.output_projection_tkg.output_projection_tkg",
        {
            "attention": _zeros(64, 2, 8, 2),
            "weight": _zeros(512, 512, dtype=FP8),
            "quantization_type": library.quantization(static_fp8=True),
            "weight_scale": per_partition(1.0),
            "input_scale": per_partition(1.0),
        },
    )
