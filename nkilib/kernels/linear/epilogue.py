"""The way out of PSUM: quantize(activation(sums * scale + bias)), in fp32 until the last step."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.formats import is_fp8, quantize
from nkilib.kernels.hardware import sbuf
from nkilib.kernels.linear.operands import Arrival, Span
from nkilib.kernels.moves import scalar_copy
from nkilib.kernels.projection import Product, Weights, evict_with_bias, plan_bias, products


@dataclass
class Epilogue(nl.NKIObject):
    """Each field that is None skips its step."""

    bias: Any = None  # HBM [1, columns]
    scale: Any = None  # HBM [1, columns] fp32
    input_scale: Any = None  # SBUF [128, 1] fp32, which multiplies `scale`
    activation: Any = None
    inverse_output_scale: Any = None  # SBUF [128, 1] fp32
    zero_point: float = 0.0  # for an integer output
    limit: float = 0.0  # for an FP8 output


@dataclass
class Panel(nl.NKIObject):
    """The epilogue of some columns."""

    epilogue: Epilogue
    biases: Weights  # only its bias
    scales: Weights  # likewise: a scale is loaded as a bias is


@dataclass
class Result(nl.NKIObject):
    """One tile of tokens in the columns of a panel."""

    epilogue: Epilogue
    banks: list[Product]
    values: nl.NkiTensor  # SBUF [tokens, columns]; fp32 if they are yet to be quantized
    stored: nl.NkiTensor  # their place in HBM


def _fold_input_scale(panel: Panel, _: int) -> None:
    scales = panel.scales.bias
    scalar_copy(scales, scales, panel.epilogue.input_scale[: scales.shape[0], :])


def plan_panel(epilogue: Epilogue, columns: Span, tokens: int) -> tuple[Panel, Arrival]:
    """The epilogue of some columns, and what it needs in SBUF."""
    panel = Panel(epilogue, Weights([], None, [], []), Weights([], None, [], []))
    plan_bias(panel.biases, epilogue.bias, [columns], tokens)
    plan_bias(panel.scales, epilogue.scale, [columns], tokens)
    arrival = Arrival(None, panel.biases.bias_loads + panel.scales.bias_loads, [])
    if epilogue.input_scale != None:
        arrival.preparation.append((1, _fold_input_scale, panel, 0))
    return panel, arrival


def plan_result(panel: Panel, stored: nl.NkiTensor) -> Result:
    quantizes = panel.epilogue.inverse_output_scale != None
    values = sbuf(stored.shape, nl.float32 if quantizes else stored.dtype)
    banks = products(values, None, panel.biases, 0, _evict, panel)
    return Result(panel.epilogue, banks, values, stored)


def _evict(product: Product) -> None:
    panel = product.context
    epilogue = panel.epilogue
    if epilogue.scale == None and epilogue.activation == None:
        evict_with_bias(product)
        return
    affine = []
    if epilogue.scale != None:
        affine.append((panel.scales.bias, nl.multiply))
    if epilogue.bias != None:
        affine.append((panel.biases.bias, nl.add))
    for index in range(len(affine)):
        row, op = affine[index]
        is_final = index == len(affine) - 1 and epilogue.activation == None
        # In place until the last step: the Vector engine is twice as fast on an operand in PSUM.
        nisa.tensor_tensor(
            dst=product.result if is_final else product.sums,
            data1=product.sums,
            data2=row[: product.result.shape[0], product.start : product.stop],
            op=op,
        )
    if epilogue.activation != None:
        nisa.activation(dst=product.result, op=epilogue.activation, data=product.sums)


def store(result: Result, _: int) -> None:
    epilogue = result.epilogue
    stored = result.stored
    if epilogue.inverse_output_scale == None:
        nisa.dma_copy(dst=stored, src=result.values)
        return
    codes = sbuf(stored.shape, stored.dtype)
    if is_fp8(stored.dtype):
        quantize(codes, result.values, epilogue.inverse_output_scale, epilogue.limit)
    else:
        # A cast to an integer rounds to even and saturates (rule F7).
        nisa.tensor_scalar(
            dst=codes,
            data=result.values,
            op0=nl.multiply,
            operand0=epilogue.inverse_output_scale[: stored.shape[0], :],
            op1=nl.add,
            operand1=epilogue.zero_point,
            engine=nisa.engine.vector,
        )
    nisa.dma_copy(dst=stored, src=codes)
