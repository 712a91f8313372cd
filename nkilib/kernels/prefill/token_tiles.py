"""The two ends of prefill for one tile: getting its Q, K and V, and storing its result."""

from dataclasses import dataclass
from typing import Any

import nki.language as nl

from nkilib.kernels.geometry import Geometry, Heads
from nkilib.kernels.hardware import BANK, TILE, is_gen2, sbuf
from nkilib.kernels.moves import (
    dma_task,
    feature_stack,
    fill_task,
    load_transposed_tasks,
    transpose_tasks,
)
from nkilib.kernels.prefill.plan import Pass
from nkilib.kernels.projection import (
    Columns,
    Product,
    bank_by_bank,
    evict_with_bias,
    plan_affine_weights,
    products,
    slice_by_slice,
)
from nkilib.kernels.rotary import Rotation, evict_rotated, finishing_tasks
from nkilib.kernels.tasks import Step, Task, between, interleave, run

OPENING_TILES = 2  # projected together while the weights arrive
_OPENING_BANKS = 6  # of PSUM's 8: the rest serve transposes
_COLUMNS_PER_STORE = 2 * BANK  # 2 KiB per partition, where DMA nears its peak rate


@dataclass
class Source(nl.NKIObject):
    """Where Q, K and V come from: a projection of hidden states, or tensors that hold them."""

    hidden: Any = None  # HBM [batch, tokens, hidden size]
    weights: Any = None  # Weights: the Q, K and V columns of one pass
    cos: Any = None  # HBM [batch, tokens, d]
    sin: Any = None
    given: Any = None  # HBM Q, K and V, each [batch, tokens, heads, d]
    isolates: bool = False  # a token that is not finite must not spoil the others' projections


@dataclass
class TokenTile(nl.NKIObject):
    heads: Heads
    sequence: int
    index: int
    count: int  # of real tokens
    features: nl.NkiTensor  # SBUF [128 (token), heads of Q then K then V, d] bf16
    hidden: Any = None  # SBUF [128 (feature), slices, tokens]
    rotation: Any = None


def new_tile(shape: Geometry, heads: Heads, sequence: int, index: int, with_q: bool) -> TokenTile:
    count = (heads.q_count if with_q else 0) + 2 * heads.kv_count
    features = sbuf((TILE, count, shape.d_head), nl.bfloat16)
    return TokenTile(heads, sequence, index, min(TILE, shape.tokens - index * TILE), features)


def qkv_columns(shape: Geometry, heads: Heads) -> Columns:
    """The columns of `qkv_weight` that some heads use."""
    d_head = shape.d_head
    if heads.q_count == shape.q_heads:
        return [(0, (shape.q_heads + 2 * shape.kv_heads) * d_head)]
    columns = [(heads.first_q * d_head, (heads.first_q + heads.q_count) * d_head)]
    for start in (shape.q_heads + heads.first_kv, shape.q_heads + shape.kv_heads + heads.first_kv):
        columns.append((start * d_head, (start + heads.kv_count) * d_head))
    return columns


def projected_source(
    shape: Geometry, heads: Heads, hidden: Any, weight: Any, bias: Any, cos: Any, sin: Any
) -> Source:
    return Source(hidden, plan_affine_weights(weight, bias, qkv_columns(shape, heads)), cos, sin)


def tile_rows(tensor: nl.NkiTensor, tile: TokenTile) -> nl.NkiTensor:
    """A tile's part of an HBM tensor [batch, tokens, ...]."""
    return tensor[tile.sequence, tile.index * TILE : tile.index * TILE + tile.count]


def feature_moves(tile: TokenTile, tensors: Any) -> list[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """Pair a tile's Q, K and V with their places in three HBM tensors."""
    heads = tile.heads
    pairs = []
    placed = 0
    for index in range(3):
        first = heads.first_q if index == 0 else heads.first_kv
        count = heads.q_count if index == 0 else heads.kv_count
        stored = tile_rows(tensors[index], tile)[:, first : first + count, :]
        pairs.append((tile.features[: tile.count, placed : placed + count, :], stored))
        placed += count
    return pairs


def load_tasks(source: Source, tile: TokenTile) -> tuple[list[Task], list[Task]]:
    """Returns the DMAs of a tile's hidden states and RoPE tables, and the work that follows."""
    if source.hidden == None:
        return [], []
    depth = source.hidden.shape[2]
    slices = source.weights.slices
    tile.hidden = feature_stack(len(slices) * TILE)[:, :, : tile.count]
    loads, transposes = load_transposed_tasks(
        tile.hidden, tile_rows(source.hidden, tile), source.isolates
    )
    rows = (len(slices) - 1) * TILE + slices[-1].shape[0]
    if rows > depth:
        # The feature that the bias row multiplies.
        row = depth % TILE
        transposes.append(fill_task(tile.hidden[row : row + 1, depth // TILE, :], 1.0))
    if source.cos != None:
        tables = []
        for table in (source.cos, source.sin):
            rows = tile_rows(table, tile)
            tables.append(sbuf(rows.shape, rows.dtype))
            loads.append(dma_task(tables[-1], rows))
        first_value = slices[0].shape[1] - tile.heads.kv_count * tile.features.shape[2]
        tile.rotation = Rotation(tables[0], tables[1], first_value, [])
    return loads, transposes


def _products(source: Source, tile: TokenTile) -> list[Product]:
    result = tile.features[: tile.count].flatten_dims(1, 2)
    skip = source.weights.slices[0].shape[1] - result.shape[1]
    epilogue = evict_with_bias if tile.rotation == None else evict_rotated
    return products(result, tile.hidden, source.weights, skip, epilogue, tile.rotation)


def _padding_tasks(tile: TokenTile) -> list[Task]:
    return [fill_task(tile.features, 0.0)] if tile.count < TILE else []


def project_tasks(source: Source, tile: TokenTile) -> Step:
    """Fill `tile.features`. Returns the matmuls, and short tasks that must follow them."""
    tasks = _padding_tasks(tile)
    owed: list[Task] = []
    if source.hidden == None:
        for pair in feature_moves(tile, source.given):
            tasks.append(dma_task(pair[0], pair[1]))
        return tasks, owed
    for product in _products(source, tile):
        matmuls = bank_by_bank([product])
        tasks.extend(interleave(matmuls[:-1], owed) + matmuls[-1:])
        owed = finishing_tasks(tile.rotation)
    return tasks, owed


@dataclass
class Opening(nl.NKIObject):
    """The start of a pass, whose first tiles are projected while the weights arrive."""

    loads: list[Task]
    shared: list[Task]  # the matmuls that the tiles go through together
    endings: list[list[Task]]  # and each tile's last ones, so that the first is done early


def plan_opening(source: Source, tiles: list[TokenTile]) -> Opening:
    opening = Opening([], [], [])
    if source.hidden == None:
        for tile in tiles:
            opening.loads.extend(project_tasks(source, tile)[0])
            opening.endings.append([])
        return opening
    weights = source.weights
    slices = len(weights.slices)
    together = slices * 3 // 4
    open_banks: list[Product] = []
    for index in range(len(tiles)):
        arrival, transposes = load_tasks(source, tiles[index])
        opening.loads.extend(between(weights.loads, index, index + 1) + arrival)
        opening.shared.extend(transposes + _padding_tasks(tiles[index]))
        banks = _products(source, tiles[index])
        banks = banks[-1:] + banks[:-1]  # every query waits for the keys
        early = between(banks, 0, _OPENING_BANKS - len(open_banks))
        open_banks.extend(early)
        ending = slice_by_slice(early, together, slices - 1)
        for bank in range(len(banks)):
            ending.extend(
                slice_by_slice([banks[bank]], slices - 1 if bank < len(early) else 0, slices)
            )
            ending.extend(finishing_tasks(tiles[index].rotation))
        opening.endings.append(ending)
    opening.loads.extend(between(weights.loads, len(tiles), len(weights.loads)))
    opening.shared.extend(slice_by_slice(open_banks, 0, together))
    return opening


def finish_tasks(
    tile: TokenTile, attended: nl.NkiTensor, weights: Any, output: nl.NkiTensor
) -> tuple[list[Task], list[Task]]:
    """Project a tile's attention, if there are weights, and store it. Returns two phases."""
    flat = attended[: tile.count].flatten_dims(1, 2)
    rows = tile_rows(output, tile)
    if weights == None:
        first = tile.heads.first_q * attended.shape[2]
        return [dma_task(rows[:, first : first + flat.shape[1]], flat)], []
    stack = feature_stack(flat.shape[1])[:, :, : tile.count]
    tasks: list[Task] = []
    for start in range(0, rows.shape[1], _COLUMNS_PER_STORE):
        stop = min(rows.shape[1], start + _COLUMNS_PER_STORE)
        result = sbuf((tile.count, stop - start), output.dtype)
        tasks.extend(bank_by_bank(products(result, stack, weights, start, evict_with_bias)))
        tasks.append(dma_task(rows[:, start:stop], result))
    return transpose_tasks(stack, flat, not is_gen2()), tasks


def project_and_store(shape: Geometry, source: Source, plan: Pass, outputs: Any) -> None:
    """One pass of the projection alone, into HBM Q, K and V."""
    tiles = []
    for span in plan.spans:
        for index in range(span.first, span.stop):
            tiles.append(new_tile(shape, plan.heads, span.sequence, index, True))
    opening = plan_opening(source, between(tiles, 0, OPENING_TILES))
    run(opening.loads + opening.shared)
    for index in range(len(tiles)):
        if index < OPENING_TILES:
            work = opening.endings[index]
        else:
            work, owed = project_tasks(source, tiles[index])
            work.extend(owed)
        if index + 1 >= OPENING_TILES and index + 1 < len(tiles):
            arrival, transposes = load_tasks(source, tiles[index + 1])
            half = len(work) // 2
            work = arrival + work[:half] + interleave(work[half:], transposes)
        for pair in feature_moves(tiles[index], outputs):
            work.append(dma_task(pair[1], pair[0]))
        run(work)
