"""Brings inputs and weights from HBM into the layout and dtype that the Tensor engine takes.

Both arrive as [<= 128 (input feature), slices, tokens or columns]. A weight lies in HBM in one of
three layouts:

- "in_out": [depth, columns], as the attention kernels take it.
- "out_in": [columns, depth], as PyTorch keeps it. It is transposed on its way in.
- "packed": shaped [depth, columns], but each panel of 512 columns lies by itself, as [128, slices,
  width] followed by the last [depth % 128, width]. A piece is then one run per partition.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.formats import element_bytes, is_fp8, largest_code, quantize
from nkilib.kernels.hardware import BANK, TILE, ceil_div, is_gen2, sbuf
from nkilib.kernels.moves import dma_task, scalar_copy, transpose_tasks
from nkilib.kernels.projection import piece_bounds, stacked_rows
from nkilib.kernels.tasks import Task

LAYOUTS = ("in_out", "out_in", "packed")
PACKED_PANEL = BANK
_PITCH = 16  # elements: a DMA transpose writes rows on 32-byte boundaries

Span = tuple[int, int]  # start, stop


@dataclass
class Inputs(nl.NKIObject):
    data: nl.NkiTensor  # HBM [tokens, depth]
    dtype: Any  # as multiplied
    inverse_scale: Any = None  # SBUF [128, 1] fp32, if they are quantized on their way in
    isolates: bool = True  # a token that is not finite must not spoil the others


@dataclass
class Matrix(nl.NKIObject):
    data: nl.NkiTensor  # HBM
    dtype: Any  # as multiplied
    layout: str = "in_out"


@dataclass
class Arrival(nl.NKIObject):
    """A tile, and what it takes to fill it."""

    tile: nl.NkiTensor
    loads: list[Task]
    preparation: list[Task]  # waits for the loads


def depth_of(matrix: Matrix) -> int:
    return matrix.data.shape[1 if matrix.layout == "out_in" else 0]


def _stack(slices: int, width: int, dtype: Any) -> nl.NkiTensor:
    return sbuf((TILE, slices, ceil_div(width, _PITCH) * _PITCH), dtype)[:, :, :width]


def _transpose_into(arrival: Arrival, dst: nl.NkiTensor, src: nl.NkiTensor, isolates: bool) -> None:
    """Plan the way of up to 128 rows of HBM into a stack."""
    if not is_gen2() and dst.dtype == src.dtype and element_bytes(src.dtype) == 2:
        arrival.loads.extend(transpose_tasks(dst, src, True))
        return
    # One-byte types do not transpose as they are (rule I5), so the DMA widens them.
    staged = sbuf(src.shape, nl.bfloat16 if is_fp8(src.dtype) else src.dtype)
    arrival.loads.append(dma_task(staged, src))
    arrival.preparation.extend(transpose_tasks(dst, staged, False, isolates))


def _quantize(work: tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor], _: int) -> None:
    quantize(work[0], work[1], work[2], largest_code(nl.float8_e4m3))


def load_inputs(inputs: Inputs, tokens: Span, features: Span) -> Arrival:
    """Some features of up to 128 tokens."""
    source = inputs.data[tokens[0] : tokens[1], features[0] : features[1]]
    count, depth = source.shape
    arrival = Arrival(_stack(ceil_div(depth, TILE), count, inputs.dtype), [], [])
    if inputs.inverse_scale == None:
        _transpose_into(arrival, arrival.tile, source, inputs.isolates)
        return arrival
    wide = _stack(ceil_div(depth, TILE), count, source.dtype)
    _transpose_into(arrival, wide, source, inputs.isolates)
    for rows in piece_bounds(0, depth, ceil_div(depth, TILE)):
        work = (slices_of(arrival.tile, rows), slices_of(wide, rows), inputs.inverse_scale)
        arrival.preparation.append((rows[1] - rows[0], _quantize, work, 0))
    return arrival


def slices_of(stack: nl.NkiTensor, rows: Span) -> nl.NkiTensor:
    """The part of a stack that holds some features: whole slices, or less than one."""
    return stack[: min(TILE, rows[1] - rows[0]), rows[0] // TILE : ceil_div(rows[1], TILE), :]


def _packed_rows(weight: nl.NkiTensor, rows: Span, columns: Span) -> nl.NkiTensor:
    """As `stacked_rows`, for one whole panel of a packed weight."""
    depth = weight.shape[0]
    width = columns[1] - columns[0]
    whole = depth - depth % TILE
    panel = weight.flatten_dims(0, 1)[columns[0] * depth : columns[1] * depth]
    if rows[0] == whole:
        return panel[whole * width :].reshape((depth - whole, 1, width))
    return slices_of(panel[: whole * width].reshape((TILE, whole // TILE, width)), rows)


def _widen(work: tuple[nl.NkiTensor, nl.NkiTensor], _: int) -> None:
    """Either engine alone would be slower than the DMA, so they share the columns by speed."""
    dst, src = work
    cut = src.shape[2] * 2 // 5
    if cut > 0:
        nisa.tensor_copy(dst=dst[:, :, :cut], src=src[:, :, :cut], engine=nisa.engine.vector)
    scalar_copy(dst[:, :, cut:], src[:, :, cut:])


def load_weights(matrix: Matrix, rows: Span, columns: Span) -> Arrival:
    """Some columns of whole slices, or of less than one."""
    weight = matrix.data
    count = ceil_div(rows[1] - rows[0], TILE)
    width = columns[1] - columns[0]
    if matrix.layout == "out_in":
        tile = slices_of(_stack(count, width, matrix.dtype), (0, rows[1] - rows[0]))
        arrival = Arrival(tile, [], [])
        for start in range(0, width, TILE):
            stop = min(width, start + TILE)
            source = weight[columns[0] + start : columns[0] + stop, rows[0] : rows[1]]
            _transpose_into(arrival, tile[:, :, start:stop], source, False)
        return arrival
    if matrix.layout == "packed":
        source = _packed_rows(weight, rows, columns)
    else:
        source = stacked_rows(weight, rows[0], rows[1])[:, :, columns[0] : columns[1]]
    loaded = sbuf(source.shape, weight.dtype)
    if matrix.dtype == weight.dtype:
        if is_fp8(weight.dtype):  # a double-row matmul needs an aligned step between slices
            loaded = _stack(count, width, weight.dtype)[: source.shape[0]]
        return Arrival(loaded, [dma_task(loaded, source)], [])
    tile = sbuf(source.shape, matrix.dtype)
    return Arrival(tile, [dma_task(loaded, source)], [(count * width, _widen, (tile, loaded), 0)])
