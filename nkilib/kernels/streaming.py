"""A whole projection from HBM to HBM, with weights that stream through SBUF.

For each block of up to 512 tokens, transposed and resident, the weights pass once, a panel of
columns at a time. Four banks of PSUM sum a panel while the last one's four drain, and each piece
of weights is dropped as soon as the block has used it.
"""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.hardware import (
    BANK,
    TILE,
    ceil_div,
    core_count,
    core_index,
    sbuf,
    sbuf_budget,
    share,
)
from nkilib.kernels.moves import dma_task, feature_stack, load_transposed_tasks
from nkilib.kernels.projection import (
    Weights,
    evict_with_bias,
    piece_bounds,
    plan_bias,
    products,
    slice_by_slice,
    weight_piece,
)
from nkilib.kernels.tasks import Task, interleave, run

Step = tuple[list[Task], list[Task]]  # the loads of one piece of weights, and the work they feed

_BANKS_PER_PANEL = 4
_PIECE_BYTES = 4096  # per partition: about 2 us of DMA
_PIECES_AHEAD = 4
_PANEL_BYTES = 40960  # pieces in flight, results and biases


@dataclass
class Rows(nl.NKIObject):
    """One tile of tokens."""

    inputs: nl.NkiTensor  # SBUF [128 (feature), slices, tokens]
    output: nl.NkiTensor  # HBM [tokens, all columns]


def tiles_per_block(depth: int) -> int:
    """Token tiles that fit SBUF twice over, beside one on its way in; 0 if too deep."""
    tile_bytes = ceil_div(depth, TILE) * TILE * 2
    return min(_BANKS_PER_PANEL, max(0, (sbuf_budget() - _PANEL_BYTES) // tile_bytes - 1) // 2)


def _panel_steps(
    block: list[Rows], weight: nl.NkiTensor, bias: Any, start: int, stop: int
) -> list[Step]:
    """For each piece of a panel: its loads, and the work that they feed."""
    columns = [(start, stop)]
    weights = Weights([], None, [], [])
    plan_bias(weights, bias, columns, block[0].output.shape[0])
    banks = []
    stores = []
    for rows in block:
        result = sbuf((rows.output.shape[0], stop - start), rows.output.dtype)
        banks.extend(products(result, rows.inputs, weights, 0, evict_with_bias))
        stores.append(dma_task(rows.output[:, start:stop], result))
    steps = []
    for span in piece_bounds(0, weight.shape[0], max(1, _PIECE_BYTES // (2 * (stop - start)))):
        piece = weight_piece(weight, span[0], span[1], columns)
        first = len(weights.slices)
        weights.slices.extend(piece.slices)
        steps.append((piece.loads, slice_by_slice(banks, first, len(weights.slices))))
    steps[0][0].extend(weights.bias_loads)
    steps[-1][1].extend(stores)
    return steps


def block_steps(
    block: list[Rows], weight: nl.NkiTensor, bias: Any, start: int, stop: int
) -> list[Step]:
    """The steps that project a block of tiles onto columns start:stop."""
    width = max(1, _BANKS_PER_PANEL // len(block)) * BANK
    steps = []
    for first in range(start, stop, width):
        steps.extend(_panel_steps(block, weight, bias, first, min(stop, first + width)))
    return steps


def prefetched(steps: list[Step], ahead: int) -> tuple[list[Task], list[Task]]:
    """Order steps so that loads run `ahead` steps early. Returns the first loads, and the rest."""
    opening = []
    for step in steps[:ahead]:
        opening.extend(step[0])
    rest = []
    for index in range(len(steps)):
        if index + ahead < len(steps):
            rest.extend(steps[index + ahead][0])
        rest.extend(steps[index][1])
    return opening, rest


def _load_block(
    inputs: nl.NkiTensor, output: nl.NkiTensor, start: int, stop: int
) -> tuple[list[Rows], list[Task]]:
    block = []
    tasks = []
    for first in range(start, stop, TILE):
        last = min(stop, first + TILE)
        stack = feature_stack(inputs.shape[1])[:, :, : last - first]
        loads, transposes = load_transposed_tasks(stack, inputs[first:last, :])
        tasks.extend(loads + transposes)
        block.append(Rows(stack, output[first:last, :]))
    return block, tasks


def project_streamed(
    output: nl.NkiTensor,
    inputs: nl.NkiTensor,
    weight: nl.NkiTensor,
    bias: Any,
    tokens: tuple[int, int],
    columns: tuple[int, int],
) -> None:
    """output[tokens, columns] = inputs[tokens, :] @ weight[:, columns] + bias[columns], in HBM."""
    if tokens[0] == tokens[1] or columns[0] == columns[1]:
        return
    step = tiles_per_block(inputs.shape[1]) * TILE
    block, loading = _load_block(inputs, output, tokens[0], min(tokens[1], tokens[0] + step))
    run(loading)
    for start in range(tokens[0], tokens[1], step):
        steps = block_steps(block, weight, bias, columns[0], columns[1])
        opening, rest = prefetched(steps, _PIECES_AHEAD)
        block, loading = _load_block(inputs, output, start + step, min(tokens[1], start + 2 * step))
        run(opening + interleave(rest, loading))


def project_on_all_cores(
    output: nl.NkiTensor, inputs: nl.NkiTensor, weight: nl.NkiTensor, bias: Any
) -> None:
    """This core's share of output = inputs @ weight + bias."""
    tokens, columns = output.shape
    if tokens > tiles_per_block(inputs.shape[1]) * TILE:
        project_streamed(output, inputs, weight, bias, own_range(tokens), (0, columns))
    else:
        # One block of tokens: split the columns instead, so that each weight is read once.
        project_streamed(output, inputs, weight, bias, (0, tokens), own_range(columns))


def own_range(count: int) -> tuple[int, int]:
    """This core's share of `count` rows or columns, cut at a multiple of 32."""
    first, stop = share(ceil_div(count, 32), core_index(), core_count())
    return min(count, first * 32), min(count, stop * 32)
