"""Decode's QKV projection and RoPE, feature-major.

With few tokens the weights are the stationary operand. The result then has a feature per
partition, so the Vector engine's passes over it are short, and Q and K need no transpose. Two
cores split the input features, which reads each weight once in whole rows, and add their sums.
"""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.finite import isolating_identity
from nkilib.kernels.fused import Layer
from nkilib.kernels.geometry import Geometry
from nkilib.kernels.hardware import BANK, TILE, ceil_div, core_count, is_gen2, matmul, psum, sbuf
from nkilib.kernels.moves import (
    as_bulk,
    dma_task,
    fill_task,
    from_other_core,
    load_transposed_tasks,
    repeat,
    scalar_copy,
    tensor_transpose,
)
from nkilib.kernels.projection import SLICES_PER_LOAD, piece_bounds, weight_piece
from nkilib.kernels.streaming import own_range
from nkilib.kernels.tasks import Step, Task

_PANEL_TILES = 10  # 2.5 KiB of each weight row per DMA descriptor
_PANEL_ELEMENTS = 2048  # per partition, which bounds the fp32 sums of many tokens
_TOKEN_ALIGNMENT = 16  # a DMA transpose writes rows at a pitch of 32 bytes


@dataclass
class Features(nl.NKIObject):
    """Q, K and V of every new token. Heads are numbered through all three, 128 / d to a tile."""

    shape: Geometry
    heads: nl.NkiTensor  # SBUF [128 (feature), tiles, tokens] bf16, after RoPE
    inputs: nl.NkiTensor  # SBUF [128 (input feature), slices, tokens]: this core's share
    tables: list[nl.NkiTensor]  # per 128 tokens, SBUF [tokens, cos and sin, d]
    is_split: bool
    wanted: tuple[int, int]  # the tokens that this core goes on with; it leaves out the others
    cos_sin: Any = None  # SBUF [128 (feature), 2, tokens]; sin is negated in each upper half


@dataclass
class Panel(nl.NKIObject):
    """Some tiles of features while they are summed."""

    features: Features
    first_tile: int
    sums: nl.NkiTensor  # SBUF [128, or 64 for a last odd head; tiles, tokens] fp32
    terms: list[list[tuple[nl.NkiTensor, nl.NkiTensor]]]  # per piece: weights and inputs
    received: Any = None  # the other core's sums


def _add_piece(panel: Panel, piece: int) -> None:
    width, tiles, tokens = panel.sums.shape
    terms = panel.terms[piece]
    # Only the results of single matmuls may share a bank (rule R1).
    step = BANK // tokens if len(terms) == 1 else 1
    for first in range(0, tiles, step):
        stop = min(tiles, first + step)
        bank = psum((width, stop - first, tokens))
        for tile in range(first, stop):
            for term in terms:
                weights = term[0][:, tile * width : (tile + 1) * width]
                matmul(dst=bank[:, tile - first, :], stationary=weights, moving=term[1])
        sums = panel.sums[:, first:stop, :]
        if piece == 0:
            scalar_copy(sums, bank)
        else:
            nisa.tensor_tensor(dst=sums, data1=bank, data2=sums, op=nl.add)


def _transpose_tables(features: Features, _: int) -> None:
    d_head = features.shape.d_head
    features.cos_sin = sbuf((TILE, 2, features.heads.shape[2]), nl.bfloat16)
    for index in range(len(features.tables)):
        table = features.tables[index]
        tokens = table.shape[0]
        tiled = sbuf((tokens, 2, TILE // d_head, d_head), nl.bfloat16)
        scalar_copy(tiled, repeat(table, 2, TILE // d_head))
        upper = tiled[:, 1, :, d_head // 2 :]
        scalar_copy(upper, upper, -1.0)
        sources = [tiled[:, 0].flatten_dims(1, 2), tiled[:, 1].flatten_dims(1, 2)]
        identity = None
        if is_gen2() and tokens > 1:
            identity = isolating_identity(tiled.flatten_dims(1, 3))
        dst = features.cos_sin[:, :, index * TILE : index * TILE + tokens]
        tensor_transpose(dst, sources, 1.0, identity)


def _rotate(dst: nl.NkiTensor, heads: nl.NkiTensor, cos_sin: nl.NkiTensor, d_head: int) -> None:
    count = heads.shape[1]
    half = d_head // 2
    sines = sbuf(heads.shape, nl.float32)
    for start in range(0, TILE, half):
        # The product lands in the head's other half: only a result may change partitions.
        other = start + half if start % d_head == 0 else start - half
        nisa.tensor_tensor(
            dst=sines[other : other + half],
            data1=heads[start : start + half],
            data2=repeat(cos_sin[start : start + half, 1, :], 1, count),
            op=nl.multiply,
        )
    cosines = sbuf(heads.shape, nl.float32)
    cos = repeat(cos_sin[:, 0, :], 1, count)
    nisa.tensor_tensor(dst=cosines, data1=heads, data2=cos, op=nl.multiply)
    nisa.tensor_tensor(dst=dst, data1=cosines, data2=sines, op=nl.add)


def _exchange_panel(panel: Panel, _: int) -> None:
    if panel.features.is_split:
        panel.received = from_other_core(panel.sums)


def _finish_panel(panel: Panel, _: int) -> None:
    features = panel.features
    shape = features.shape
    width, tiles, _ = panel.sums.shape
    own = slice(features.wanted[0], features.wanted[1])
    # An operand in PSUM doubles the Vector engine's rate, here and in RoPE's products.
    sums = psum((width, tiles, features.wanted[1] - features.wanted[0]))
    nisa.tensor_copy(dst=sums, src=panel.sums[:, :, own], engine=nisa.engine.vector)
    if panel.received != None:
        nisa.tensor_tensor(dst=sums, data1=sums, data2=panel.received[:, :, own], op=nl.add)
    result = features.heads[:width, panel.first_tile : panel.first_tile + tiles, own]
    first_value = (shape.q_heads + shape.kv_heads) * shape.d_head - panel.first_tile * TILE
    rotated = min(tiles, max(0, ceil_div(first_value, TILE)))
    if rotated > 0:
        _rotate(
            result[:, :rotated, :], sums[:, :rotated, :], features.cos_sin[:, :, own], shape.d_head
        )
    if rotated < tiles:
        scalar_copy(result[:, rotated:, :], sums[:, rotated:, :])
    if first_value > 0 and first_value < rotated * TILE:
        # The first head of V shares a tile with the last of K.
        scalar_copy(result[TILE // 2 :, rotated - 1, :], sums[TILE // 2 :, rotated - 1, :])


def _panel_steps(
    features: Features, layer: Layer, rows: tuple[int, int], start: int, stop: int
) -> list[Step]:
    tokens = features.heads.shape[2]
    width = min(TILE, stop - start)
    sums = sbuf((width, (stop - start) // width, tokens), nl.float32)
    panel = Panel(features, start // TILE, sums, [])
    steps: list[Step] = []
    used = 0
    # The last piece is short, as everything waits for its matmuls.
    last = max(rows[0], (rows[1] - 1) // TILE * TILE)
    for span in piece_bounds(rows[0], last, SLICES_PER_LOAD) + [(last, rows[1])]:
        piece = weight_piece(layer.qkv_weight, span[0], span[1], [(start, stop)])
        terms = []
        for weights in piece.slices:
            terms.append((weights, features.inputs[: weights.shape[0], used, :]))
            used += 1
        opening: list[Task] = []
        if len(steps) == 0 and layer.qkv_bias != None and rows[0] == 0:
            # The bias is one more input feature, which is always 1.
            bias = weight_piece(layer.qkv_bias, 0, 1, [(start, stop)])
            ones = sbuf((1, tokens), nl.bfloat16)
            terms.append((bias.slices[0], ones))
            piece.loads.extend(bias.loads)
            opening.append(fill_task(ones, 1.0))
        panel.terms.append(terms)
        steps.append(
            (as_bulk(piece.loads) + opening, [(len(terms), _add_piece, panel, len(steps))])
        )
    if start == 0:
        steps[0][1].append((0, _transpose_tables, features, 0))
    steps[-1][1].extend([(1, _exchange_panel, panel, 0), (1, _finish_panel, panel, 0)])
    return steps


def plan_features(
    shape: Geometry, layer: Layer, wanted: tuple[int, int]
) -> tuple[Features, list[Step]]:
    """The features, and the steps to them. The very last task waits for the other core."""
    tokens = shape.batch * shape.tokens
    columns = layer.qkv_weight.shape[1]
    is_split = core_count() > 1 and shape.hidden >= 2 * TILE
    rows = own_range(shape.hidden, TILE) if is_split else (0, shape.hidden)
    pitch = ceil_div(tokens, _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT
    inputs = sbuf((TILE, ceil_div(rows[1] - rows[0], TILE), pitch), nl.bfloat16)[:, :, :tokens]
    heads = sbuf((TILE, ceil_div(columns, TILE), tokens), nl.bfloat16)
    features = Features(shape, heads, inputs, [], is_split, wanted)

    hidden = layer.hidden_states.flatten_dims(0, 1)
    loads: list[Task] = []
    transposes: list[Task] = []
    table_loads: list[Task] = []
    for start in range(0, tokens, TILE):
        stop = min(tokens, start + TILE)
        arrival, work = load_transposed_tasks(
            inputs[:, :, start:stop], hidden[start:stop, rows[0] : rows[1]], True
        )
        if start == 0:
            loads = arrival
            transposes = work
        else:
            transposes.extend(arrival + work)
        table = sbuf((stop - start, 2, shape.d_head), nl.bfloat16)
        table_loads.append(dma_task(table[:, 0, :], layer.cos.flatten_dims(0, 1)[start:stop, :]))
        table_loads.append(dma_task(table[:, 1, :], layer.sin.flatten_dims(0, 1)[start:stop, :]))
        features.tables.append(table)

    steps: list[Step] = []
    for span in piece_bounds(0, columns, max(1, min(_PANEL_TILES, _PANEL_ELEMENTS // tokens))):
        steps.extend(_panel_steps(features, layer, rows, span[0], span[1]))
    steps[0] = (steps[0][0][:1] + loads + steps[0][0][1:] + table_loads, transposes + steps[0][1])
    return features, steps


def head_runs(
    tiles: nl.NkiTensor, d_head: int, first: int, count: int
) -> list[tuple[nl.NkiTensor, int]]:
    """View `count` heads of [128, tiles, tokens] as one [d, tokens, heads] per half of the array.

    With each view comes its first head, counted from `first`; the others follow 128 / d apart.
    """
    per_tile = TILE // d_head
    runs = []
    for offset in range(min(per_tile, count)):
        tile, half = divmod(first + offset, per_tile)
        stop = tile + ceil_div(count - offset, per_tile)
        view = tiles[half * d_head : (half + 1) * d_head, tile:stop, :]
        runs.append((view.permute((0, 2, 1)), offset))
    return runs


def stacked_heads(features: Features, first: int, count: int) -> nl.NkiTensor:
    """One or two heads as [count * d, wanted tokens], from partition 0."""
    heads = features.heads[:, :, features.wanted[0] : features.wanted[1]]
    d_head = features.shape.d_head
    tile, half = divmod(first, TILE // d_head)
    if half == 0:
        return heads[: count * d_head, tile, :]
    result = sbuf((count * d_head, heads.shape[2]), nl.bfloat16)
    for run in head_runs(heads, d_head, first, count):
        scalar_copy(result[run[1] * d_head : (run[1] + 1) * d_head, :], run[0][:, :, 0])
    return result
