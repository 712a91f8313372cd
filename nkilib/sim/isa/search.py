"""Finding values within each partition: largest, matching, nonzero, and segment bounds."""

from typing import Any

import numpy as np

from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import unsupported, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.gather import GPSIMD_PARTITIONS
from nkilib.sim.operand import Operand

_INDEX_TYPES = ("uint16", "uint32")
_WORDS = ("float32", "int32")


def _searched(core: Core, view: Any, role: str) -> Operand:
    data = checks.tile(core, view, role, "I23")
    if not 8 <= data.free <= 16_384:
        raise violation("I23", f"{role} must have 8 to 16,384 elements per partition: {data}")
    return data


def _eight(core: Core, view: Any, data: Operand, role: str) -> Operand:
    return checks.sized(checks.tile(core, view, role, "I23"), data.partitions, 8, role, "I23")


def _match(data: np.ndarray, wanted: np.ndarray, order: range) -> np.ndarray:
    """For each wanted value, taken in `order`, its first position not yet taken, or -1."""
    partitions = np.arange(len(data))
    free = np.ones(data.shape, bool)
    positions = np.empty(wanted.shape, np.int64)
    for slot in order:
        hits = free & (data == wanted[:, slot, None])
        first, found = hits.argmax(axis=1), hits.any(axis=1)
        positions[:, slot] = np.where(found, first, -1)
        free[partitions[found], first[found]] = False
    return positions


def max8(dst: Any, src: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    source = _searched(core, src, "src")
    result = _eight(core, dst, source, "dst")
    step = core.issue("max8", "vector", (result,), (source,), None, name)
    if step.computes:
        result.store(-np.sort(-source.load(), axis=1)[:, :8])
    return step


def nc_find_index8(dst: Any, data: Any, vals: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    source = _searched(core, data, "data")
    wanted = _eight(core, vals, source, "vals")
    result = checks.typed(_eight(core, dst, source, "dst"), _INDEX_TYPES, "dst", "I23")
    step = core.issue("nc_find_index8", "vector", (result,), (source, wanted), None, name)
    if step.computes:
        result.store_integers(_match(source.load(), wanted.load(), range(8)))
    return step


def nc_match_replace8(
    dst: Any, data: Any, vals: Any, imm: float, dst_idx: Any = None, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    source = _searched(core, data, "data")
    wanted = _eight(core, vals, source, "vals")
    writes = [checks.tile(core, dst, "dst", "I23")]
    checks.same_size("I23", writes[0], source)
    checks.constant(imm, "imm", "I23")
    if dst_idx is not None:
        indices = _eight(core, dst_idx, source, "dst_idx")
        writes.append(checks.typed(indices, _INDEX_TYPES, "dst_idx", "I23"))
    step = core.issue("nc_match_replace8", "vector", writes, (source, wanted), None, name)
    if step.computes:
        values = source.load().copy()
        positions = _match(values, wanted.load(), range(7, -1, -1))
        values[np.nonzero(positions >= 0)[0], positions[positions >= 0]] = imm
        writes[0].store(values)
        if dst_idx is not None:
            writes[1].store_integers(positions)
    return step


def nonzero_with_count(
    dst: Any, src: Any, index_offset: int = 0, padding_val: int = -1, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    core.require_generation(3, "nonzero_with_count")
    source = checks.typed(checks.sbuf_tile(core, src, "src", "I23"), _WORDS, "src", "I23")
    result = checks.typed(checks.sbuf_tile(core, dst, "dst", "I23"), ("int32",), "dst", "I23")
    checks.sized(result, source.partitions, source.free + 1, "dst", "I23")
    checks.integer(index_offset, "index_offset", "I23")
    checks.integer(padding_val, "padding_val", "I23")
    used = np.arange(source.partitions) % GPSIMD_PARTITIONS == 0
    result, source = result.only_partitions(used), source.only_partitions(used)
    step = core.issue("nonzero_with_count", "gpsimd", (result,), (source,), None, name)
    if step.computes:
        rows, values = result.load_integers(), source.load()
        for partition in np.flatnonzero(used):
            found = np.flatnonzero(values[partition]) + index_offset
            rows[partition] = [*found, *[padding_val] * (source.free - len(found)), len(found)]
        result.store_integers(rows)
    return step


def sequence_bounds(dst: Any, segment_ids: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    source = checks.sbuf_tile(core, segment_ids, "segment_ids", "I23")
    checks.typed(
        checks.sized(source, 1, source.free, "segment_ids", "I23"), _WORDS, "segment_ids", "I23"
    )
    result = checks.typed(checks.sbuf_tile(core, dst, "dst", "I23"), _WORDS, "dst", "I23")
    checks.sized(result, 1, 2 * source.free, "dst", "I23")
    step = core.issue("sequence_bounds", "gpsimd", (result,), (source,), None, name)
    if step.computes:
        ids, length = source.load()[0], source.free
        edges = np.concatenate([[0], np.flatnonzero(np.diff(ids)) + 1, [length]])
        bounds = np.stack([edges[:-1], edges[1:]]).repeat(np.diff(edges), axis=1)
        result.store_integers(np.where(ids == 0, [[length], [-1]], bounds))
    return step


def topk(val_dst: Any, idx_dst: Any, src: Any, n: int, name: str | None = None) -> NkiInstruction:
    # The manual says both that partitions are independent and that 16 of them form one input.
    raise unsupported("nki.isa.topk, whose output layout the manual leaves open,")
