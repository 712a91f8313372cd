"""Moving elements within a tile by index: shuffles and gathers."""

from typing import Any

import numpy as np

from nkilib.sim.context import current_core
from nkilib.sim.core import NkiInstruction
from nkilib.sim.errors import violation
from nkilib.sim.indirect import snake_order
from nkilib.sim.isa import checks
from nkilib.sim.operand import Operand

QUADRANT = 32
GPSIMD_PARTITIONS = 16  # each of the eight GpSimd cores reaches this many
_KEEP = 255


def nc_stream_shuffle(
    dst: Any, src: Any, shuffle_mask: Any, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result, source = checks.tile(core, dst, "dst", "I19"), checks.tile(core, src, "src", "I19")
    checks.typed(result, (source.dtype,), "dst", "I19")
    checks.sized(result, result.partitions, source.free, "dst", "I19")
    for role, operand in (("dst", result), ("src", source)):
        checks.check_start(operand, max(result.partitions, source.partitions), role)
    if len(shuffle_mask) != QUADRANT or any(
        entry != _KEEP and entry not in range(QUADRANT) for entry in shuffle_mask
    ):
        raise violation("I19", "shuffle_mask must be 32 integers, each from 0 to 31, or 255")
    partitions = np.arange(result.partitions)
    picks = np.array(shuffle_mask)[partitions % QUADRANT]
    moved, origins = picks != _KEEP, partitions - partitions % QUADRANT + picks
    if (origins[moved] >= source.partitions).any():
        raise violation("I19", f"shuffle_mask reads past the {source.partitions} partitions of src")
    result = result.only_partitions(moved)
    source = source.only_partitions(np.bincount(origins[moved], minlength=source.partitions) > 0)
    step = core.issue("nc_stream_shuffle", "vector", (result,), (source,), None, name)
    if step.computes:
        result.bits()[moved] = source.load_bits()[origins[moved]].reshape(-1, *result.shape[1:])
    return step


def _take(data: Operand, indices: np.ndarray) -> np.ndarray:
    if indices.max() >= data.free:
        raise violation(
            "M9", f"index {indices.max()} is outside the {data.free} elements of {data}"
        )
    return np.take_along_axis(data.load_bits(), indices, axis=1)


def nc_n_gather(dst: Any, data: Any, indices: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    source = checks.sbuf_tile(core, data, "data", "I23")
    result = checks.typed(checks.sbuf_tile(core, dst, "dst", "I23"), (source.dtype,), "dst", "I23")
    index = checks.sbuf_tile(core, indices, "indices", "I23")
    checks.typed(index, ("uint32",), "indices", "I23")
    checks.same_size(
        "I23", result, checks.sized(index, source.partitions, index.free, "indices", "I23")
    )
    if not core.is_written(result):
        core.report("R4", "a result placed over a dead input has been corrupt; memset dst first")
    step = core.issue("nc_n_gather", "gpsimd", (result,), (source, index), None, name)
    if step.computes:
        result.store_bits(_take(source, index.load_integers()))
    return step


def local_gather(
    dst: Any,
    src_buffer: Any,
    index: Any,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    source = checks.sbuf_tile(core, src_buffer, "src_buffer", "I23")
    result = checks.typed(checks.sbuf_tile(core, dst, "dst", "I23"), (source.dtype,), "dst", "I23")
    offsets = checks.typed(
        checks.sbuf_tile(core, index, "index", "I23"), ("uint16",), "index", "I23"
    )
    available = GPSIMD_PARTITIONS * offsets.free
    count = available if num_valid_indices is None else num_valid_indices
    if offsets.partitions != source.partitions or source.partitions % GPSIMD_PARTITIONS:
        raise violation("I23", "src_buffer and index need the same multiple of 16 partitions")
    if num_elem_per_idx not in (1, 2, 4, 8, 16, 32) or not 0 < count <= min(available, 4096):
        raise violation(
            "I23",
            f"cannot gather {count} runs of {num_elem_per_idx}: the limits are "
            f"{min(available, 4096)} runs, and a power of two up to 32",
        )
    checks.sized(result, source.partitions, count * num_elem_per_idx, "dst", "I23")
    step = core.issue("local_gather", "gpsimd", (result,), (source, offsets), None, name)
    if step.computes:
        starts = snake_order(offsets.load_integers())[:, :count].repeat(GPSIMD_PARTITIONS, axis=0)
        runs = starts[:, :, None] + np.arange(num_elem_per_idx)
        result.store_bits(_take(source, runs.reshape(source.partitions, -1)))
    return step
