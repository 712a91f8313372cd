"""Number formats: their sizes, which of them multiply, and quantization."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import is_gen4, sbuf
from nkilib.kernels.moves import scalar_copy


def element_bytes(dtype: Any) -> int:
    if dtype == nl.float32:
        return 4
    return 2 if dtype in (nl.bfloat16, nl.float16) else 1


def is_fp8(dtype: Any) -> bool:
    return dtype in (nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e5m2)


def largest_code(dtype: Any) -> float:
    """The clamp for an FP8 type. Before trn3 the chip reads e4m3fn as e4m3."""
    if dtype == nl.float8_e5m2:
        return 57344.0
    return 448.0 if dtype == nl.float8_e4m3fn and is_gen4() else 240.0


def matmul_dtype(dtype: Any) -> Any:
    """The type under which the Tensor engine takes a cache's codes."""
    return nl.float8_e4m3 if dtype == nl.float8_e4m3fn and not is_gen4() else dtype


def native_e4m3() -> Any:
    """The chip's own kind of E4M3. A kernel must keep to one kind (rule F4)."""
    return matmul_dtype(nl.float8_e4m3fn)


def multiplied_types(inputs: Any, weight: Any, quantizes_inputs: bool) -> tuple[Any, Any]:
    """The dtypes in which the Tensor engine gets the inputs and the weight (rule I1).

    Nothing is narrowed unless the inputs are to be quantized: bf16 holds every int8.
    """
    if quantizes_inputs:
        return native_e4m3(), weight
    if inputs == nl.float32 or weight == nl.float32:
        return nl.float32, nl.float32
    return inputs, nl.bfloat16 if weight == nl.int8 else weight


def inverse_of(scale: nl.NkiTensor) -> nl.NkiTensor:
    inverse = sbuf(scale.shape, nl.float32)
    nisa.reciprocal(dst=inverse, data=scale)
    return inverse


def quantize(dst: nl.NkiTensor, src: nl.NkiTensor, inverse: nl.NkiTensor, limit: float) -> None:
    """dst = src * inverse in FP8, clamped to +-limit, since the cast may overflow (rule F3)."""
    scaled = sbuf(src.shape, nl.float32)
    scalar_copy(scaled, src, inverse[: src.shape[0], :])
    nisa.tensor_scalar(
        dst=dst,
        data=scaled,
        op0=nl.minimum,
        operand0=limit,
        op1=nl.maximum,
        operand1=-limit,
        engine=nisa.engine.vector,
    )
