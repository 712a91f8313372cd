"""What a DMA costs: descriptor generation on its trigger, then bytes on the DMA engines."""

from functools import lru_cache
from math import ceil

from nkilib.sim.timing.chips import Chip
from nkilib.sim.timing.costs import MIN_INTERVAL_CYCLES, elements
from nkilib.sim.timing.steps import Cost, Transfer
from nkilib.sim.trace import Access, Instruction

DMA_ENGINES = 16
_PARTITIONS_PER_ENGINE = 8
_ALL_ENGINES = slice(0, DMA_ENGINES)


@lru_cache(maxsize=4096)
def _run_length(pattern: tuple[tuple[int, int], ...]) -> int:
    """Elements that lie side by side in the order of the transfer: one descriptor's worth."""
    run = 1
    for stride, count in reversed(pattern):
        if count == 1:
            continue
        if stride != run:
            break
        run *= count
    return run


def _total(access: Access) -> int:
    return access.partitions * elements(access)


def _engine_ns(count: float, run: int, itemsize: int, chip: Chip) -> float:
    bytes_per_ns = chip.dma_gb_per_s / DMA_ENGINES
    return ceil(count / run) * chip.descriptor_ns + count * itemsize / bytes_per_ns


def _copy(src: Access, dst: Access, chip: Chip) -> tuple[slice, float]:
    """Return the engines that a copy uses and its time on the busiest of them."""
    run = min(_run_length(src.pattern), _run_length(dst.pattern))
    itemsize = max(src.itemsize, dst.itemsize)
    tiles = [access for access in (dst, src) if access.buffer.space != "hbm"]
    if not tiles:
        return _ALL_ENGINES, _engine_ns(_total(dst) / DMA_ENGINES, run, itemsize, chip)
    tile = min(tiles, key=lambda access: access.partitions)
    first = tile.first_partition + (tile.buffer.address or (0, 0))[0]
    last = first + tile.partitions - 1
    engines = slice(first // _PARTITIONS_PER_ENGINE, last // _PARTITIONS_PER_ENGINE + 1)
    count = min(tile.partitions, _PARTITIONS_PER_ENGINE) * elements(tile)
    return engines, _engine_ns(count, run, itemsize, chip)


def _transpose_ns(src: Access, dst: Access, is_gather: bool, chip: Chip) -> float:
    """All engines work together, at a share of the rate at which they would copy the source."""
    share = chip.hbm_transpose_share if src.buffer.space == "hbm" else chip.sbuf_transpose_share
    count = _total(dst) / DMA_ENGINES
    run = _run_length(src.pattern[1:] if is_gather else src.pattern)
    return _engine_ns(count, run, dst.itemsize, chip) / share


def _index_count(instruction: Instruction) -> int:
    """Indices that GpSimd turns into descriptors. They follow the sources in `reads`."""
    if not any(access.indirect for access in instruction.reads + instruction.writes):
        return 0
    return _total(instruction.reads[-1])


def _fits_generator(transpose: Instruction) -> bool:
    """The limits that the ISA reference gives for `dma_transpose` with `hwdge`."""
    shape = transpose.detail["src_shape"]
    rows = shape[0] * (shape[-2] if len(shape) > 2 else 1)
    is_narrow = shape[0] in (1, 2, 4, 8, 16) and rows % 16 == 0
    return is_narrow and shape[-1] <= 128 and transpose.reads[0].itemsize == 2


def _dge_mode(instruction: Instruction, indices: int, chip: Chip) -> str:
    mode: str = instruction.detail.get("dge_mode") or "unknown"
    if mode != "unknown":
        return mode
    # Traces of default copies show GpSimd generating the descriptors, on trn2 too, and so do
    # those of transposes that the hardware generator cannot take. gen2 has no such generator.
    is_direct_transpose = instruction.name == "dma_transpose" and indices <= 1
    if is_direct_transpose and chip.target.generation >= 3 and _fits_generator(instruction):
        return "hwdge"
    return "swdge"


def _trigger_cost(instruction: Instruction, chip: Chip) -> tuple[Cost, str]:
    """Return the cost of making the descriptors, and the DMA queue that they go to."""
    indices = _index_count(instruction)
    mode = _dge_mode(instruction, indices, chip)
    if mode == "swdge":
        busy_ns = chip.dma_issue_ns + indices * chip.index_ns
        return Cost("gpsimd", busy_ns, busy_ns), mode
    if mode == "none":
        return Cost("sync", chip.dma_issue_ns, chip.dma_issue_ns), mode
    if instruction.detail.get("engine") == "scalar":
        unit = "Scalar's descriptor generator"
        issue_ns = MIN_INTERVAL_CYCLES / chip.scalar_ghz
        return Cost("scalar", chip.hwdge_issue_ns, issue_ns, needs=(unit,), holds=(unit,)), unit
    return Cost("sync", chip.hwdge_issue_ns, chip.hwdge_issue_ns), mode


def dma_cost(instruction: Instruction, chip: Chip) -> Cost:
    """Cost `dma_copy`, `dma_transpose`, `dma_compute` and `sendrecv`."""
    dst = instruction.writes[0]
    sources = [instruction.reads[0]]
    if instruction.name == "dma_compute":
        sources += [src for src in instruction.reads[1:] if _total(src) == _total(dst)]
    engines, engine_ns = _ALL_ENGINES, 0.0
    if instruction.name == "dma_transpose":
        engine_ns = _transpose_ns(sources[0], dst, _index_count(instruction) > 1, chip)
    else:
        for src in sources:
            engines, src_ns = _copy(src, dst, chip)
            engine_ns += src_ns
    off_chip = [access for access in (*sources, dst) if access.buffer.space == "hbm"]
    hbm_bytes = sum(_total(access) * access.itemsize for access in off_chip)
    tail_ns = chip.exchange_ns if instruction.name == "sendrecv" else chip.dma_tail_ns
    cost, queue = _trigger_cost(instruction, chip)
    cost.transfer = Transfer(queue, engines, engine_ns, hbm_bytes, tail_ns)
    return cost
