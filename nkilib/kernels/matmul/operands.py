"""Brings a streamed projection's operands into the layout and dtype that the Tensor engine takes.

Both arrive as [<= 128 (input feature), slices, tokens or columns]. A weight lies in HBM in one of
three layouts:

- "in_out": [depth, columns], as the attention kernels take it.
- "out_in": [columns, depth], as PyTorch keeps it. It is transposed on its way in.
- "packed": shaped [depth, columns], but each panel of 512 columns lies by itself, as [128, slices,
  width] followed by the last [depth % 128, width]. A piece is then one run per partition.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.matmul.weights import stacked_rows
from nkilib.kernels.tile.copies import TileCopy, dma_task, scalar_copy
from nkilib.kernels.tile.formats import is_fp8, largest_code, quantize
from nkilib.kernels.tile.hardware import BANK, TILE, sbuf
from nkilib.kernels.tile.integers import ceil_div
from nkilib.kernels.tile.tasks import Task, binary_task, task
from nkilib.kernels.tile.transpose import feature_stack, load_transposed, slice_spans, slices_of
from nkilib.kernels.tile.types import DType, Span, Tensor

LAYOUTS = ("in_out", "out_in", "packed")
PACKED_PANEL = BANK


@dataclass
class InputMatrix(nl.NKIObject):
    data: Tensor  # HBM [tokens, depth]
    dtype: DType  # as multiplied
    inverse_scale: Tensor | None = None  # SBUF [128, 1] fp32, if it is quantized on its way in
    isolates: bool = True  # a token that is not finite must not spoil the others


@dataclass
class WeightMatrix(nl.NKIObject):
    data: Tensor  # HBM
    dtype: DType  # as multiplied
    layout: str = "in_out"


@dataclass
class OperandTile(nl.NKIObject):
    """A tile, and what it takes to fill it."""

    tile: Tensor
    loads: list[Task]
    preparation: list[Task]  # waits for the loads


def depth_of(matrix: WeightMatrix) -> int:
    return matrix.data.shape[1 if matrix.layout == "out_in" else 0]


def _transpose_into(operand: OperandTile, dst: Tensor, src: Tensor, isolates: bool) -> None:
    step = load_transposed(dst, src, isolates)
    operand.loads.extend(step.loads)
    operand.preparation.extend(step.work)


def _quantize(copy: TileCopy, inverse_scale: Tensor) -> None:
    quantize(copy.dst, copy.src, inverse_scale, largest_code(nl.float8_e4m3))


def load_inputs(inputs: InputMatrix, tokens: Span, features: Span) -> OperandTile:
    """Some features of up to 128 tokens."""
    source = inputs.data[tokens[0] : tokens[1], features[0] : features[1]]
    count, depth = source.shape
    operand = OperandTile(feature_stack(depth, count, inputs.dtype), [], [])
    if inputs.inverse_scale == None:
        _transpose_into(operand, operand.tile, source, inputs.isolates)
        return operand
    wide = feature_stack(depth, count, source.dtype)
    _transpose_into(operand, wide, source, inputs.isolates)
    for rows in slice_spans(0, depth, ceil_div(depth, TILE)):
        copy = TileCopy(slices_of(operand.tile, rows), slices_of(wide, rows))
        operand.preparation.append(
            binary_task(_quantize, copy, inputs.inverse_scale, rows[1] - rows[0])
        )
    return operand


def _packed_rows(weight: Tensor, rows: Span, columns: Span) -> Tensor:
    """As `stacked_rows`, for one whole panel of a packed weight."""
    depth = weight.shape[0]
    width = columns[1] - columns[0]
    whole = depth - depth % TILE
    panel = weight.flatten_dims(0, 1)[columns[0] * depth : columns[1] * depth]
    if rows[0] == whole:
        return panel[whole * width :].reshape((depth - whole, 1, width))
    return slices_of(panel[: whole * width].reshape((TILE, whole // TILE, width)), rows)


def _widen(copy: TileCopy) -> None:
    """Either engine alone would be slower than the DMA, so they share the columns by speed."""
    cut = copy.src.shape[2] * 2 // 5
    if cut > 0:
        nisa.tensor_copy(copy.dst[:, :, :cut], copy.src[:, :, :cut], engine=nisa.engine.vector)
    scalar_copy(copy.dst[:, :, cut:], copy.src[:, :, cut:])


def load_weights(matrix: WeightMatrix, rows: Span, columns: Span) -> OperandTile:
    """Some columns of whole slices, or of less than one."""
    weight = matrix.data
    depth = rows[1] - rows[0]
    width = columns[1] - columns[0]
    if matrix.layout == "out_in":
        tile = slices_of(feature_stack(depth, width, matrix.dtype), (0, depth))
        operand = OperandTile(tile, [], [])
        for start in range(0, width, TILE):
            stop = min(width, start + TILE)
            source = weight[columns[0] + start : columns[0] + stop, rows[0] : rows[1]]
            _transpose_into(operand, tile[:, :, start:stop], source, False)
        return operand
    if matrix.layout == "packed":
        source = _packed_rows(weight, rows, columns)
    else:
        source = stacked_rows(weight, rows)[:, :, columns[0] : columns[1]]
    loaded = sbuf(source.shape, weight.dtype)
    if matrix.dtype == weight.dtype:
        if is_fp8(weight.dtype):  # a double-row matmul needs an aligned step between slices
            loaded = slices_of(feature_stack(depth, width, weight.dtype), (0, depth))
        return OperandTile(loaded, [dma_task(loaded, source)], [])
    tile = sbuf(source.shape, matrix.dtype)
    widening = task(_widen, TileCopy(tile, loaded), source.shape[1] * width)
    return OperandTile(tile, [dma_task(loaded, source)], [widening])
