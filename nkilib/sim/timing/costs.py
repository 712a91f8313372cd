"""What one instruction costs on a compute engine, and which ports it holds meanwhile."""

from collections.abc import Hashable
from functools import lru_cache
from math import prod

from nkilib.sim.timing.banks import banks_of
from nkilib.sim.timing.chips import Chip
from nkilib.sim.timing.steps import Cost
from nkilib.sim.trace import Access, Instruction

ARRAY_SIZE = 128
MIN_INTERVAL_CYCLES = 64
_PE_BLOCK = 32
_FULL_SPEED_STRIDE_BYTES = 16
_HALF_FLOATS = ("bfloat16", "float16")
_COPY_LIKE = ("tensor_copy", "tensor_scalar")
_ACTIVATIONS = ("activation", "activation_reduce", "activate2")
# Piecewise linear or quadratic functions, which take next to no room in a table.
_IN_EVERY_TABLE = (None, "copy", "identity", "relu", "prelu", "square", "abs", "sign")
_VECTOR_CYCLES_PER_ELEMENT = {
    "reciprocal": 8,
    "tensor_tensor_scan": 2,
    "bn_aggr": 13 / 3,
    "exponential": 1 / 4,
    "quantize_mx": 1 / 4,
}
_ANY_TILE = "PE array"
_GPSIMD_PORT = "SBUF port shared by Vector and GpSimd"
_PSUM_PORT = "PSUM port shared by Vector and Scalar"


@lru_cache(maxsize=4096)
def _count(pattern: tuple[tuple[int, int], ...]) -> int:
    return prod(count for _, count in pattern)


def elements(access: Access) -> int:
    """Elements per partition; off chip, all of them."""
    return _count(access.pattern)


@lru_cache(maxsize=4096)
def _inner_stride(pattern: tuple[tuple[int, int], ...]) -> int:
    return next((abs(stride) for stride, count in reversed(pattern) if count > 1), 1)


def _is_contiguous(tiles: list[Access]) -> bool:
    return all(_inner_stride(tile.pattern) == 1 for tile in tiles)


def _stride_penalty(tiles: list[Access]) -> int:
    for tile in tiles:
        if _inner_stride(tile.pattern) * tile.itemsize > _FULL_SPEED_STRIDE_BYTES:
            return 2
    return 1


def _fp32_passes(instruction: Instruction, is_transpose: bool, chip: Chip) -> int:
    if instruction.reads[0].dtype != "float32":
        return 1
    detail = instruction.detail
    has_hint = detail.get("is_stationary_onezero") or detail.get("is_moving_onezero")
    return 2 if has_hint or (is_transpose and chip.target.generation >= 3) else 4


def tensor_cost(instruction: Instruction, chip: Chip) -> Cost:
    """A matmul or transpose costs its initiation interval: the array is a deep pipeline."""
    detail, stationary = instruction.detail, instruction.reads[0]
    columns = elements(stationary)
    if instruction.name == "nc_transpose":
        moving = stationary.partitions
    else:
        moving = elements(instruction.reads[1]) * _stride_penalty([instruction.reads[1]])
    if detail.get("perf_mode") == "double_row":
        columns, moving = columns // 2, moving // 2
    is_transpose = instruction.name == "nc_transpose" or bool(detail.get("is_transpose"))
    floor = MIN_INTERVAL_CYCLES
    if chip.target.generation >= 3:
        floor = min(floor, columns)
    multiply = max(floor, moving) * _fp32_passes(instruction, is_transpose, chip)
    load = chip.stationary_load_cycles * columns / ARRAY_SIZE
    busy_ns = max(multiply + chip.matmul_extra_cycles, load) / chip.tensor_ghz
    cost = Cost("tensor", busy_ns, busy_ns, chip.tensor_result_ns + chip.semaphore_ns)

    # An instruction that shares the array frees the sequencer once its stationary is loaded.
    fastest_load_ns = min(busy_ns, columns / 4 / chip.tensor_ghz)
    size = tuple(detail.get("tile_size") or (ARRAY_SIZE, ARRAY_SIZE))
    if size != (ARRAY_SIZE, ARRAY_SIZE):
        cost.needs = _array_blocks(tuple(detail.get("tile_position") or (0, 0)), size)
        cost.holds = (*cost.needs, _ANY_TILE)
        cost.issue_ns = fastest_load_ns
    elif is_transpose and chip.target.generation >= 4:
        cost.needs = cost.holds = ("background transpose",)
        cost.issue_ns = fastest_load_ns
    else:
        cost.needs = (_ANY_TILE,)
    return cost


@lru_cache(maxsize=256)
def _array_blocks(position: tuple[int, int], size: tuple[int, int]) -> tuple[Hashable, ...]:
    return tuple(
        f"PE tile at ({row}, {column})"
        for row in range(position[0], position[0] + size[0], _PE_BLOCK)
        for column in range(position[1], position[1] + size[1], _PE_BLOCK)
    )


def _vector_rate(instruction: Instruction, generation: int) -> tuple[float, bool]:
    """Return cycles per element, and whether that takes a fast mode (and so GpSimd's bus)."""
    name, reads, dst = instruction.name, instruction.reads, instruction.writes[0]
    op = instruction.detail.get("op")
    if name in _COPY_LIKE:
        tiles = [reads[0], dst]
        if generation < 3 or any(tile.dtype not in _HALF_FLOATS for tile in tiles):
            return 1, False
        in_psum = sum(tile.buffer.space == "psum" for tile in tiles)
        handicaps = in_psum + (not _is_contiguous(tiles))
        return (1 / 4, 1 / 2, 1, 1)[handicaps], handicaps < 2
    if name in ("tensor_tensor", "scalar_tensor_tensor", "tensor_copy_predicated"):
        if name != "scalar_tensor_tensor" and any(r.buffer.space == "psum" for r in reads[:2]):
            return 1, False
        if name == "tensor_tensor":
            tiles = [*reads[:2], dst]
            if generation >= 3 and all(tile.dtype in _HALF_FLOATS for tile in tiles):
                return 1, True
            is_bf16 = all(tile.dtype == "bfloat16" for tile in tiles)
            if is_bf16 and op in ("add", "subtract", "multiply") and _is_contiguous(tiles):
                return 1, False
        return 2, False
    if name == "tensor_reduce" and generation == 2 and op in ("add", "maximum", "max"):
        return (1 / 2 if reads[0].dtype == dst.dtype == "bfloat16" else 1), False
    if name == "memset" and dst.dtype in _HALF_FLOATS and instruction.detail.get("value") == 0:
        return 1 / 2, False
    return _VECTOR_CYCLES_PER_ELEMENT.get(name, 1), False


def _scalar_rate(instruction: Instruction, generation: int) -> float:
    if generation >= 4 and instruction.name in _COPY_LIKE:
        tiles = (instruction.reads[0], instruction.writes[0])
        if all(tile.dtype in _HALF_FLOATS for tile in tiles):
            return 1 / 2
    return 1


def _tiles(instruction: Instruction) -> list[Access]:
    operands = instruction.reads + instruction.writes
    return [access for access in operands if access.buffer.space in ("sbuf", "psum")]


def lane_cost(instruction: Instruction, chip: Chip) -> Cost:
    """Vector and Scalar stream the longest operand through one lane per partition."""
    engine, generation = instruction.engine, chip.target.generation
    tiles = _tiles(instruction)
    table, is_fast = None, False
    if engine == "vector":
        ghz, readout = chip.vector_ghz, float(MIN_INTERVAL_CYCLES)
        rate, is_fast = _vector_rate(instruction, generation)
    else:
        ghz, readout = chip.scalar_ghz, chip.sum_readout_cycles
        rate = _scalar_rate(instruction, generation)
        if instruction.name in _ACTIVATIONS and instruction.detail.get("op") not in _IN_EVERY_TABLE:
            table = instruction.detail["op"]

    stream = max(map(elements, tiles)) * rate * _stride_penalty(tiles)
    if any(tile.indirect for tile in tiles):
        stream = max(stream, chip.dynamic_offset_cycles)
    if len(instruction.writes) > 1:
        stream += readout
    cycles = max(stream + chip.startup_cycles, MIN_INTERVAL_CYCLES + chip.dependent_cycles)
    # However short a dependent pair is, it cannot start closer than the pipeline is deep.
    dependent = max(cycles, stream + chip.dependent_cycles, chip.result_cycles)

    ports: list[Hashable] = []
    if generation == 2:
        spaces = {tile.buffer.space for tile in tiles}
        if "psum" in spaces:
            ports.append(_PSUM_PORT)
        if "sbuf" in spaces and engine == "vector":
            ports.append(_GPSIMD_PORT)
    else:
        ports += [bank for tile in tiles if tile.buffer.space == "psum" for bank in banks_of(tile)]
        if is_fast:
            ports.append(_GPSIMD_PORT)
    held = tuple(ports)
    busy_ns, result_ns = cycles / ghz, chip.result_cycles / ghz + chip.semaphore_ns
    return Cost(engine, busy_ns, busy_ns, result_ns, (dependent - cycles) / ghz, held, held, table)


def gpsimd_cost(instruction: Instruction, chip: Chip) -> Cost:
    """GpSimd runs each instruction as a small program on its eight processors."""
    rate = 1 if instruction.name in ("iota", "affine_select") else chip.gpsimd_cycles_per_element
    longest = max(map(elements, _tiles(instruction)), default=0)
    busy_ns = (chip.gpsimd_startup_cycles + rate * longest) / chip.gpsimd_ghz
    port = (_GPSIMD_PORT,)
    return Cost("gpsimd", busy_ns, busy_ns, chip.semaphore_ns, needs=port, holds=port)


def control_cost(instruction: Instruction, chip: Chip) -> Cost:
    """A barrier blocks the engine that it names; loop heads and registers are charged to Sync."""
    if instruction.name == "core_barrier":
        engine = instruction.detail.get("engine", "gpsimd")
        return Cost(engine, chip.exchange_ns, chip.exchange_ns, chip.semaphore_ns)
    busy_ns = MIN_INTERVAL_CYCLES / chip.scalar_ghz
    latency_ns = 0.0
    if instruction.name == "loop_iteration":
        busy_ns = chip.loop_sync_ns
    elif any(access.buffer.space == "hbm" for access in instruction.reads + instruction.writes):
        latency_ns = chip.dma_latency_ns
    return Cost("sync", busy_ns, busy_ns, latency_ns + chip.semaphore_ns, latency_ns)
