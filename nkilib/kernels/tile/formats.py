"""Number formats: their sizes, which of them multiply, and quantization."""

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.spec.support import fp8_limit
from nkilib.kernels.tile.copies import scalar_copy
from nkilib.kernels.tile.hardware import is_gen4, sbuf
from nkilib.kernels.tile.types import DType, Tensor


def element_bytes(dtype: DType) -> int:
    if dtype == nl.float32:
        return 4
    return 2 if dtype in (nl.bfloat16, nl.float16) else 1


def is_fp8(dtype: DType) -> bool:
    return dtype in (nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e5m2)


def largest_code(dtype: DType) -> float:
    """The clamp for an FP8 type on this chip."""
    name = "float8_e5m2"
    if dtype != nl.float8_e5m2:
        name = "float8_e4m3fn" if dtype == nl.float8_e4m3fn else "float8_e4m3"
    return fp8_limit(name, 4 if is_gen4() else 3)


def on_chip_dtype(dtype: DType) -> DType:
    """The type of a tile for elements of this type: never e4m3fn before trn3 (rule R9)."""
    return nl.float8_e4m3 if dtype == nl.float8_e4m3fn and not is_gen4() else dtype


def native_e4m3() -> DType:
    """The chip's own kind of E4M3. A kernel must keep to one kind (rule F4)."""
    return on_chip_dtype(nl.float8_e4m3fn)


def multiplied_types(inputs: DType, weight: DType, quantizes_inputs: bool) -> tuple[DType, DType]:
    """The dtypes in which the Tensor engine gets the inputs and the weight (rule I1).

    Nothing is narrowed unless the inputs are to be quantized: bf16 holds every int8.
    """
    if quantizes_inputs:
        return native_e4m3(), weight
    if inputs == nl.float32 or weight == nl.float32:
        return nl.float32, nl.float32
    return inputs, nl.bfloat16 if weight == nl.int8 else weight


def quantize(dst: Tensor, src: Tensor, inverse_scale: Tensor, limit: float) -> None:
    """dst = src * inverse_scale in FP8, clamped to +-limit, as the cast may overflow (rule F3)."""
    scaled = sbuf(src.shape, nl.float32)
    scalar_copy(scaled, src, inverse_scale[: src.shape[0], :])
    nisa.tensor_scalar(
        dst=dst,
        data=scaled,
        op0=nl.minimum,
        operand0=limit,
        op1=nl.maximum,
        operand1=-limit,
        engine=nisa.engine.vector,
    )
