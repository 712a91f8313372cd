"""The projection stage: one tile of tokens times a weight matrix, plus bias.

Tokens are the stationary operand, so results are token-major: RoPE, the bias and the store to
HBM all run along the free axis.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import BANK, TILE, ceil_div, matmul, psum, sbuf
from nkilib.kernels.moves import dma_task, scalar_copy
from nkilib.kernels.tasks import Task

Columns = list[tuple[int, int]]  # (start, stop) ranges of a matrix, laid side by side on chip

# Slices per task: about 1.5 us of matmuls, short enough to fit between two steps of attention.
_SLICES_PER_TASK = 4
# Slices per DMA: small enough that matmuls start early, large enough to outlast a DMA's issue.
SLICES_PER_LOAD = 3


@dataclass
class Weights(nl.NKIObject):
    """A matrix in SBUF, cut along its input features into slices of 128."""

    slices: list[nl.NkiTensor]  # [<= 128 (input feature), columns]
    bias: Any  # [tokens, columns], the same in every partition; or None
    loads: list[Task]  # the DMAs that fill the slices, in order
    bias_loads: list[Task]


def column_count(columns: Columns) -> int:
    count = 0
    for span in columns:
        count += span[1] - span[0]
    return count


def _column_loads(tile: nl.NkiTensor, source: nl.NkiTensor, columns: Columns) -> list[Task]:
    """DMAs that lay ranges of the source's last axis side by side in the tile."""
    loads = []
    placed = 0
    for span in columns:
        width = span[1] - span[0]
        loads.append(dma_task(tile[..., placed : placed + width], source[..., span[0] : span[1]]))
        placed += width
    return loads


def stacked_rows(weight: nl.NkiTensor, start: int, stop: int) -> nl.NkiTensor:
    """View rows start:stop, which are whole slices or less than one, as [row, slice, column]."""
    depth = min(TILE, stop - start)
    return weight[start:stop, :].reshape_dim(0, ((stop - start) // depth, depth)).permute((1, 0, 2))


def weight_piece(weight: nl.NkiTensor, start: int, stop: int, columns: Columns) -> Weights:
    """Plan the load of some `stacked_rows` as one tile."""
    source = stacked_rows(weight, start, stop)
    depth, count, _ = source.shape
    tile = sbuf((depth, count, column_count(columns)), weight.dtype)
    piece = Weights([], None, _column_loads(tile, source, columns), [])
    for index in range(count):
        piece.slices.append(tile[:, index, :])
    return piece


def piece_bounds(start: int, stop: int, slices_per_piece: int) -> list[tuple[int, int]]:
    """Cut rows start:stop into runs that `weight_piece` accepts."""
    whole = stop - (stop - start) % TILE
    bounds = []
    for first in range(start, whole, slices_per_piece * TILE):
        bounds.append((first, min(whole, first + slices_per_piece * TILE)))
    if stop > whole:
        bounds.append((whole, stop))
    return bounds


def plan_bias(weights: Weights, bias: Any, columns: Columns, tokens: int) -> None:
    """Give `weights` the bias of its columns, if there is one."""
    if bias == None:
        return
    weights.bias = sbuf((tokens, column_count(columns)), bias.dtype)
    weights.bias_loads = _column_loads(weights.bias, bias.broadcast(0, tokens), columns)


def plan_weights(weight: nl.NkiTensor, bias: Any, columns: Columns, tokens: int) -> Weights:
    """Plan the load of some columns of a weight matrix. Nothing moves until the loads run."""
    weights = Weights([], None, [], [])
    for rows in piece_bounds(0, weight.shape[0], SLICES_PER_LOAD):
        piece = weight_piece(weight, rows[0], rows[1], columns)
        weights.slices.extend(piece.slices)
        weights.loads.extend(piece.loads)
    plan_bias(weights, bias, columns, tokens)
    return weights


def plan_affine_weights(weight: nl.NkiTensor, bias: Any, columns: Columns) -> Weights:
    """As `plan_weights`, with the bias as one more row, for an input feature that is always 1.

    The sums in PSUM then hold the bias, at no cost if the last slice has a row to spare.
    """
    if bias == None:
        return plan_weights(weight, None, columns, 0)
    whole = weight.shape[0] - weight.shape[0] % TILE
    spare = weight.shape[0] - whole
    weights = (
        plan_weights(weight[:whole, :], None, columns, 0)
        if whole > 0
        else Weights([], None, [], [])
    )
    last = sbuf((spare + 1, column_count(columns)), weight.dtype)
    weights.slices.append(last)
    if spare > 0:
        weights.loads.extend(_column_loads(last[:spare, :], weight[whole:, :], columns))
    weights.loads.extend(_column_loads(last[spare:, :], bias, columns))
    return weights


@dataclass
class Product(nl.NKIObject):
    """inputs.T @ weights[:, start:stop], summed in one PSUM bank."""

    result: nl.NkiTensor  # SBUF [tokens, stop - start]
    inputs: Any  # SBUF [128 (input feature), slices, tokens]; None if they come as `Terms`
    weights: Weights
    start: int
    stop: int
    context: Any  # for the epilogue
    epilogue: tuple[Any]  # a function of the product, which takes `sums` to `result`
    sums: Any = None  # PSUM [tokens, stop - start]


def evict_with_bias(product: Product) -> None:
    """The plain epilogue."""
    bias = product.weights.bias
    if bias == None:
        scalar_copy(product.result, product.sums)
    else:
        bias = bias[: product.result.shape[0], product.start : product.stop]
        nisa.tensor_tensor(dst=product.result, data1=product.sums, data2=bias, op=nl.add)


def products(
    result: nl.NkiTensor,
    inputs: Any,
    weights: Weights,
    skip: int,
    epilogue: Any,
    context: Any = None,
) -> list[Product]:
    """One `Product` per bank of `result`, which receives the columns from `skip` on."""
    banks = []
    for start in range(0, result.shape[1], BANK):
        stop = min(result.shape[1], start + BANK)
        part = result[:, start:stop]
        banks.append(
            Product(part, inputs, weights, skip + start, skip + stop, context, (epilogue,))
        )
    return banks


def _finish(product: Product) -> None:
    epilogue = product.epilogue[0]
    epilogue(product)


def accumulate(product: Product, index: int) -> None:
    """Add one slice's share to a product. The last slice also runs the epilogue."""
    slices = product.weights.slices
    if index == 0:
        product.sums = psum(product.result.shape)
    moving = slices[index][:, product.start : product.stop]
    stationary = product.inputs[: moving.shape[0], index, :]
    matmul(dst=product.sums, stationary=stationary, moving=moving)
    if index == len(slices) - 1:
        _finish(product)


def _accumulate_run(product: Product, first: int) -> None:
    for index in range(first, min(first + _SLICES_PER_TASK, len(product.weights.slices))):
        accumulate(product, index)


def bank_by_bank(banks: list[Product]) -> list[Task]:
    """Finish each product before the next, which holds the least PSUM. Weights are cycles."""
    tasks: list[Task] = []
    for product in banks:
        count = len(product.weights.slices)
        for first in range(0, count, _SLICES_PER_TASK):
            cycles = min(_SLICES_PER_TASK, count - first) * (product.stop - product.start)
            tasks.append((cycles, _accumulate_run, product, first))
    return tasks


def slice_by_slice(banks: list[Product], first: int, stop: int) -> list[Task]:
    """Advance all products together, so that the matmuls keep up with weights as they arrive."""
    tasks: list[Task] = []
    for index in range(first, stop):
        for product in banks:
            tasks.append((product.stop - product.start, accumulate, product, index))
    return tasks


@dataclass
class Terms(nl.NKIObject):
    """Consecutive slices of a product whose operands pass through SBUF a piece at a time."""

    product: Product
    inputs: nl.NkiTensor  # SBUF [<= 128 (input feature), slices, tokens]
    weights: nl.NkiTensor  # SBUF [<= 128 (input feature), slices, columns]
    is_first: bool
    is_last: bool
    in_pairs: bool  # both are FP8, and the Tensor engine takes two slices at once


def add_terms(terms: Terms, _: int) -> None:
    """Add some slices' share to a product. The last terms also run the epilogue."""
    product = terms.product
    if terms.is_first:
        product.sums = psum(product.result.shape)
    count = terms.weights.shape[1]
    paired = count - count % 2 if terms.in_pairs else 0
    for index in range(0, paired, 2):
        nisa.nc_matmul(
            dst=product.sums,
            stationary=terms.inputs[:, index : index + 2, :],
            moving=terms.weights[:, index : index + 2, :],
            perf_mode=nisa.matmul_perf_mode.double_row,
        )
    for index in range(paired, count):
        matmul(
            dst=product.sums,
            stationary=terms.inputs[:, index, :],
            moving=terms.weights[:, index, :],
        )
    if terms.is_last:
        _finish(product)


def resident_bytes(depth: int, columns: int) -> int:
    """SBUF per partition for a bf16 matrix and its bias."""
    return (ceil_div(depth, TILE) + 1) * columns * 2
