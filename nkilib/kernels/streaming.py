"""A whole projection from HBM to HBM, with weights that stream through SBUF.

Loop order: blocks of up to 512 tokens, panels of columns, pieces of input features. Four banks of
PSUM sum a panel while the last one's four drain, and each piece of weights is dropped as soon as
the block has used it.

All pieces form one pipeline. While the Tensor engine multiplies one, the next is prepared
(transposed, widened or quantized) and the DMA engines load several more. Inputs ride along with
the pieces: during the block before if SBUF has room, and otherwise just ahead of their first use.
"""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.formats import is_fp8
from nkilib.kernels.hardware import (
    BANK,
    TILE,
    ceil_div,
    core_count,
    core_index,
    is_gen2,
    share,
)
from nkilib.kernels.linear.epilogue import Epilogue, plan_panel, plan_result, store
from nkilib.kernels.linear.operands import (
    PACKED_PANEL,
    Arrival,
    Inputs,
    Matrix,
    Span,
    depth_of,
    load_inputs,
    load_weights,
    slices_of,
)
from nkilib.kernels.linear.tiling import (
    BANKS_PER_PANEL,
    PIECES_AHEAD,
    Tiling,
    panel_width,
    plan_tiling,
    slices_per_piece,
)
from nkilib.kernels.projection import Terms, add_terms, piece_bounds
from nkilib.kernels.tasks import Step, Task, interleave, pause, prefetched, run


@dataclass
class Rows(nl.NKIObject):
    """One tile of tokens whose inputs are in SBUF."""

    inputs: nl.NkiTensor  # SBUF [128 (feature), slices, tokens]
    output: nl.NkiTensor  # HBM [tokens, all columns]


@dataclass
class Block(nl.NKIObject):
    """The tiles of tokens that share one pass over the weights."""

    outputs: list[nl.NkiTensor]  # per tile, HBM [tokens, all columns]
    stretch: int
    inputs: list[list[Arrival]]  # per stretch of input features, per tile


@dataclass
class Piece(nl.NKIObject):
    """One beat of the pipeline."""

    rows: Span  # of the weights
    loads: list[Task]
    preparation: list[Task]
    work: list[Task]
    stores: list[Task]


def _carry(piece: Piece, arrivals: list[Arrival]) -> None:
    """Have tiles arrive with a piece, ahead of its weights."""
    loads = []
    for arrival in arrivals:
        loads.extend(arrival.loads)
        piece.preparation.extend(arrival.preparation)
    piece.loads = loads + piece.loads


def _cuts(matrix: Matrix, stretch: int, columns: Span, is_last: bool) -> list[tuple[Span, Span]]:
    """The rows and columns of each piece of a panel.

    The last rows of the last panel come a bank at a time, so that its banks finish one by one.
    """
    depth = depth_of(matrix)
    slices = slices_per_piece(matrix, columns[1] - columns[0])
    tail = depth
    if is_last and columns[1] - columns[0] > BANK:
        last_slices = slices_per_piece(matrix, BANK)
        tail = max((depth - 1) // stretch * stretch, (ceil_div(depth, TILE) - last_slices) * TILE)
    cuts = []
    for start in range(0, tail, stretch):
        for rows in piece_bounds(start, min(tail, start + stretch), slices):
            cuts.append((rows, columns))
    for start in range(columns[0], columns[1], BANK):
        for rows in piece_bounds(tail, depth, slices_per_piece(matrix, BANK)):
            cuts.append((rows, (start, min(columns[1], start + BANK))))
    return cuts


def _panel_pieces(
    block: Block, matrix: Matrix, epilogue: Epilogue, columns: Span, is_last: bool
) -> list[Piece]:
    panel, rows_of_panel = plan_panel(epilogue, columns, block.outputs[0].shape[0])
    results = []
    for output in block.outputs:
        results.append(plan_result(panel, output[:, columns[0] : columns[1]]))

    pieces = []
    for cut in _cuts(matrix, block.stretch, columns, is_last):
        rows, part = cut
        weights = load_weights(matrix, rows, part)
        piece = Piece(rows, weights.loads, weights.preparation, [], [])
        ends = rows[1] == depth_of(matrix)
        stretch, first = divmod(rows[0], block.stretch)
        for start in range(0, part[1] - part[0], BANK):
            moving = weights.tile[:, :, start : min(part[1] - part[0], start + BANK)]
            bank = (part[0] + start - columns[0]) // BANK
            for tile in range(len(results)):
                stack = block.inputs[stretch][tile].tile
                inputs = slices_of(stack, (first, first + rows[1] - rows[0]))
                in_pairs = is_fp8(inputs.dtype) and is_fp8(moving.dtype) and not is_gen2()
                product = results[tile].banks[bank]
                terms = Terms(product, inputs, moving, rows[0] == 0, ends, in_pairs)
                piece.work.append((moving.shape[1] * moving.shape[2], add_terms, terms, 0))
        pieces.append(piece)
    pieces[0].loads.extend(rows_of_panel.loads)
    pieces[0].preparation.extend(rows_of_panel.preparation)
    for result in results:
        pieces[-1].stores.append((1, store, result, 0))
    return pieces


def _steps(pieces: list[Piece]) -> list[Step]:
    """Prepare each piece between the matmuls of the one before, and store it after the next.

    A store that waited for its result would hold up the loads behind it.
    """
    steps = []
    for index in range(len(pieces)):
        piece = pieces[index]
        earlier = pieces[max(0, index - 1)]
        due = piece.preparation if index == 0 else earlier.stores
        if index + 1 < len(pieces):
            following = pieces[index + 1]
            work = interleave(piece.work, following.preparation)
            work = due + work if index == 0 else work + due
        else:
            work = due + piece.work + piece.stores
        steps.append((piece.loads, work))
    return steps


def block_steps(
    block: list[Rows], weight: nl.NkiTensor, bias: Any, start: int, stop: int
) -> list[Step]:
    """The steps that project resident tiles onto columns start:stop of an [in, out] weight."""
    resident = Block([], weight.shape[0], [[]])
    for rows in block:
        resident.outputs.append(rows.output)
        resident.inputs[0].append(Arrival(rows.inputs, [], []))
    matrix = Matrix(weight, weight.dtype)
    width = panel_width(matrix, len(block))
    pieces = []
    for first in range(start, stop, width):
        columns = (first, min(stop, first + width))
        pieces.extend(_panel_pieces(resident, matrix, Epilogue(bias), columns, columns[1] == stop))
    return _steps(pieces)


def _plan_block(output: nl.NkiTensor, inputs: Inputs, tokens: Span, stretch: int) -> Block:
    depth = inputs.data.shape[1]
    block = Block([], stretch, [])
    for _ in range(0, depth, stretch):
        block.inputs.append([])
    for start in range(tokens[0], tokens[1], TILE):
        tile = (start, min(tokens[1], start + TILE))
        block.outputs.append(output[tile[0] : tile[1], :])
        for first in range(0, depth, stretch):
            features = (first, min(depth, first + stretch))
            block.inputs[first // stretch].append(load_inputs(inputs, tile, features))
    return block


def _load_just_in_time(block: Block, panel: list[Piece]) -> None:
    """Each stretch of inputs comes with the first piece that needs it."""
    loaded = 0
    for piece in panel:
        if piece.rows[0] // block.stretch == loaded:
            _carry(piece, block.inputs[loaded])
            loaded += 1


def _load_early(block: Block, earlier: list[Piece]) -> None:
    """Deal the inputs evenly among pieces of the block before."""
    arrivals = []
    for stretch in block.inputs:
        arrivals.extend(stretch)
    for index in range(len(earlier)):
        first, stop = share(len(arrivals), index, len(earlier))
        _carry(earlier[index], arrivals[first:stop])


def _blocks(tokens: Span, tiling: Tiling) -> list[Span]:
    """Blocks as even as can be: a short one would wait for its weights."""
    tiles = ceil_div(tokens[1] - tokens[0], TILE)
    count = ceil_div(tiles, tiling.tiles)
    blocks = []
    for index in range(count):
        first, stop = share(tiles, index, count)
        blocks.append((tokens[0] + first * TILE, min(tokens[1], tokens[0] + stop * TILE)))
    return blocks


def _share_tasks(
    output: nl.NkiTensor,
    inputs: Inputs,
    matrix: Matrix,
    epilogue: Epilogue,
    tokens: Span,
    columns: Span,
) -> list[Task]:
    if tokens[0] == tokens[1] or columns[0] == columns[1]:
        return []
    tiling = plan_tiling(inputs, matrix, epilogue, tokens[1] - tokens[0])
    width = panel_width(matrix, tiling.tiles)
    pieces: list[Piece] = []
    carriers: list[Piece] = []  # pieces of the last block that have no inputs to bring
    for span in _blocks(tokens, tiling):
        block = _plan_block(output, inputs, span, tiling.stretch)
        is_loaded = tiling.resident_blocks == 2 and len(carriers) > 0
        if is_loaded:
            _load_early(block, carriers)
        carriers = []
        for start in range(columns[0], columns[1], width):
            if tiling.resident_blocks == 0 and is_loaded:
                block = _plan_block(output, inputs, span, tiling.stretch)
                is_loaded = False
            stop = min(columns[1], start + width)
            is_last = stop == columns[1] and span[1] == tokens[1]
            panel = _panel_pieces(block, matrix, epilogue, (start, stop), is_last)
            if is_loaded:
                carriers.extend(panel)
            else:
                _load_just_in_time(block, panel)
                is_loaded = True
            pieces.extend(panel)
    opening, rest = prefetched(_steps(pieces), PIECES_AHEAD)
    return opening + rest


def project(output: nl.NkiTensor, inputs: Inputs, matrix: Matrix, epilogue: Epilogue) -> None:
    """This core's share of output = epilogue(inputs @ matrix), with `output` in HBM."""
    tokens, columns = output.shape
    if tokens > BANKS_PER_PANEL * TILE or (tokens > TILE and columns <= BANK):
        tasks = _share_tasks(output, inputs, matrix, epilogue, own_range(tokens), (0, columns))
    else:
        # One block of tokens: split the columns instead, so that each weight is read once.
        own = own_range(columns, PACKED_PANEL if matrix.layout == "packed" else 32)
        tasks = _share_tasks(output, inputs, matrix, epilogue, (0, tokens), own)
    # A task is dropped once it has run, or a simulator would keep every tile's bytes to the end.
    for index in range(len(tasks)):
        run([tasks[index]])
        tasks[index] = pause(0)


def project_on_all_cores(
    output: nl.NkiTensor, attention: nl.NkiTensor, weight: nl.NkiTensor, bias: Any, isolates: bool
) -> None:
    """This core's share of output = attention @ weight + bias, for bf16 [batch, tokens, ...]."""
    inputs = Inputs(attention.flatten_dims(0, 1), attention.dtype, None, isolates)
    project(output.flatten_dims(0, 1), inputs, Matrix(weight, weight.dtype), Epilogue(bias))


def own_range(count: int, unit: int = 32) -> Span:
    """This core's share of `count` rows or columns, cut at a multiple of `unit`."""
    first, stop = share(ceil_div(count, unit), core_index(), core_count())
    return min(count, first * unit), min(count, stop * unit)
