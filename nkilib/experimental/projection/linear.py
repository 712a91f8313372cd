"""A linear layer in one kernel: dequantization, product, bias, activation and quantization."""

import nki
import nki.language as nl

from nkilib.kernels.matmul.epilogue import Epilogue
from nkilib.kernels.matmul.operands import LAYOUTS, InputMatrix, WeightMatrix
from nkilib.kernels.matmul.streaming import project
from nkilib.kernels.matmul.tiling import check_size
from nkilib.kernels.spec.checks import expect, expect_rank
from nkilib.kernels.tile.copies import load_broadcast
from nkilib.kernels.tile.elementwise import reciprocal
from nkilib.kernels.tile.formats import is_fp8, largest_code, multiplied_types, native_e4m3
from nkilib.kernels.tile.types import DType, Tensor

_FLOATS = [nl.bfloat16, nl.float16, nl.float32]
_ACTIVATIONS = {
    "relu": nl.relu,
    "gelu": nl.gelu,
    "gelu_tanh": nl.gelu_apprx_tanh,
    "silu": nl.silu,
    "sigmoid": nl.sigmoid,
    "tanh": nl.tanh,
}
_OUTPUT_FORMATS = {
    "int8": nl.int8,
    "uint8": nl.uint8,
    "float8_e4m3": nl.float8_e4m3,
    "float8_e4m3fn": nl.float8_e4m3fn,
    "float8_e5m2": nl.float8_e5m2,
}


@nki.jit
def linear(
    x: nl.NkiTensor,
    weight: nl.NkiTensor,
    bias: nl.NkiTensor | None = None,
    layout: str = "out_in",
    activation: str | None = None,
    weight_scale: nl.NkiTensor | None = None,
    input_scale: nl.NkiTensor | None = None,
    output_scale: nl.NkiTensor | None = None,
    output_format: str = "float8_e4m3",
    zero_point: int = 0,
) -> nl.NkiTensor:
    """activation(x @ weight.T + bias), for T tokens, K input and N output features of any size.

    E4M3 codes come and go as uint8, which every framework and chip accepts (rule F5). Those that
    come in must not pass 240.

    Args:
        x: [T, K] bf16, fp16 or fp32; or, with `input_scale`, E4M3 codes.
        weight: bf16, fp16 or fp32; or, with `weight_scale`, int8, E5M2 or E4M3 codes. If it or
            `x` is fp32, so is the product.
        bias: [1, N] bf16, fp16 or fp32, or None.
        layout: "out_in" for a weight [N, K], "in_out" for [K, N], or "packed" for the form that
            `nkilib.linear` makes. Codes cannot be "out_in".
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        weight_scale: [1, N] fp32: value = code x scale.
        input_scale: [1, 1] fp32, likewise. `x` is multiplied as E4M3, by an FP8 weight.
        output_scale: [1, 1] fp32, likewise. The result is quantized and clamped.
        output_format: With `output_scale`: "int8", "uint8", "float8_e4m3", "float8_e4m3fn" or
            "float8_e5m2".
        zero_point: Added to the codes of an integer `output_format`.

    Returns:
        [T, N], in the dtype of `x`, or as codes of `output_format`.
    """
    columns = _check_operands(x, weight, layout, weight_scale, input_scale)
    if bias != None:
        expect("bias", bias, [(1, columns)], _FLOATS)
    epilogue = Epilogue(bias, weight_scale)
    if activation != None:
        assert activation in list(_ACTIVATIONS.keys()), (
            f"activation is {activation}; it must be None or one of {list(_ACTIVATIONS.keys())}"
        )
        epilogue.activation = _ACTIVATIONS[activation]

    dtype = x.dtype
    is_e4m3 = False
    if output_scale == None:
        assert x.dtype in _FLOATS, "x holds E4M3 codes; the result then needs an output_scale"
    else:
        dtype = _plan_output(epilogue, output_scale, output_format, zero_point)
        is_e4m3 = dtype in (nl.float8_e4m3, nl.float8_e4m3fn)
    shape = (x.shape[0], columns)
    output = nl.ndarray(shape, dtype=nl.uint8 if is_e4m3 else dtype, buffer=nl.shared_hbm)

    codes = _with_e4m3(weight)
    input_type, weight_type = multiplied_types(x.dtype, codes.dtype, input_scale != None)
    inputs = InputMatrix(_with_e4m3(x), input_type)
    if input_scale != None:
        epilogue.input_scale = load_broadcast(input_scale, 0, 1)
        if x.dtype in _FLOATS:
            inputs.inverse_scale = reciprocal(epilogue.input_scale)
    stored = _with_e4m3(output) if is_e4m3 else output
    project(stored, inputs, WeightMatrix(codes, weight_type, layout), epilogue)
    return output


def _with_e4m3(tensor: nl.NkiTensor) -> nl.NkiTensor:
    return tensor.view(native_e4m3()) if tensor.dtype == nl.uint8 else tensor


def _check_operands(
    x: Tensor, weight: Tensor, layout: str, weight_scale: Tensor | None, input_scale: Tensor | None
) -> int:
    """Returns the number of output features."""
    assert layout in LAYOUTS, f"layout is {layout}; it must be one of {LAYOUTS}"
    expect_rank("x", x, 2, "[tokens, input features]")
    expect_rank("weight", weight, 2, "a matrix")
    tokens, depth = x.shape
    columns = weight.shape[0 if layout == "out_in" else 1]
    shape = (columns, depth) if layout == "out_in" else (depth, columns)
    expect("x", x, [(tokens, depth)], _FLOATS if input_scale == None else _FLOATS + [nl.uint8])
    if weight_scale == None:
        expect("a weight without weight_scale", weight, [shape], _FLOATS)
    else:
        expect("a weight with weight_scale", weight, [shape], [nl.int8, nl.uint8, nl.float8_e5m2])
        expect("weight_scale", weight_scale, [(1, columns)], [nl.float32])
        assert layout != "out_in", "layout is out_in; a quantized weight must be in_out or packed"
    if input_scale != None:
        expect("input_scale", input_scale, [(1, 1)], [nl.float32])
        assert is_fp8(_with_e4m3(weight).dtype), (
            f"input_scale is given with a {weight.dtype} weight; quantized inputs need an FP8 one"
        )
    check_size(tokens, depth, columns)
    return columns


def _plan_output(epilogue: Epilogue, scale: Tensor, output_format: str, zero_point: int) -> DType:
    """Have the epilogue quantize. Returns the dtype of the codes."""
    expect("output_scale", scale, [(1, 1)], [nl.float32])
    assert output_format in list(_OUTPUT_FORMATS.keys()), (
        f"output_format is {output_format}; it must be one of {list(_OUTPUT_FORMATS.keys())}"
    )
    dtype = _OUTPUT_FORMATS[output_format]
    if is_fp8(dtype):
        assert zero_point == 0, f"zero_point is {zero_point}; it must be 0 for {output_format}"
        epilogue.limit = largest_code(dtype)
    epilogue.zero_point = float(zero_point)
    epilogue.inverse_output_scale = reciprocal(load_broadcast(scale, 0, 1))
    return dtype
