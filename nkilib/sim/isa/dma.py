"""The DMA engines: copies, gathers, scatters, transposes and sums."""

from math import prod
from typing import Any

import numpy as np

from nkilib._backend.nki_versions import NKI_06
from nkilib.sim import constants, indirect
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.indirect import Rows
from nkilib.sim.isa import checks
from nkilib.sim.operand import Operand, static_operand
from nkilib.sim.operators import as_operator
from nkilib.sim.tensor import NkiTensor

_TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_MAX_COMPUTE_SOURCES = 16


def _kind(view: NkiTensor) -> str:
    return view._indirection.kind if view._indirection else "static"


def _operand(core: Core, view: Any, role: str, skip: bool) -> Operand:
    if checks.tensor(view, role).buffer is constants.PSUM:
        raise violation("D1", f"{role} is in PSUM, which no DMA reaches; copy it to SBUF first")
    if view._indirection is None:
        operand = static_operand(view)
    elif view._indirection.kind == "columns":
        raise violation("G4", f"{role} of a DMA cannot be an .indirect() view")
    else:
        operand = indirect.resolve(core, view, skip=skip)
    if view._on_chip:
        checks.check_free_dims(core, operand, role)
    return operand


def _options(core: Core, priority: Any, oob_mode: Any, dge_mode: Any) -> tuple[bool, str]:
    if priority is not None:
        core.require_generation(4, "a DMA priority")
        if priority not in range(4):
            raise violation("D2", f"priority must be 0 to 3, not {priority!r}")
    mode = checks.member(dge_mode, constants.dge_mode, "dge_mode")
    if mode == "hwdge":
        core.require_generation(3, "dge_mode.hwdge")
    return checks.member(oob_mode, constants.oob_mode, "oob_mode") == "skip", mode


def _check_sizes(core: Core, dst: Operand, src: Operand) -> None:
    if dst.shape == src.shape:
        return
    if prod(dst.shape) != prod(src.shape):
        raise violation("D1", f"dst ({dst}) and src ({src}) differ in their number of elements")
    if core.strict:
        raise strict_violation("D1", f"dst ({dst}) and src ({src}) differ in shape; reshape one")


def _check_partitions(core: Core, count: int) -> None:
    if count > 1 and count % 16:
        core.report(
            "R12", f"an indirect DMA must cover 1 or a multiple of 16 partitions, not {count}"
        )


def _check_within_row(core: Core, src: NkiTensor, source: Operand) -> None:
    assert src._indirection is not None
    row, layout = src._indirection.stride, source.layout
    if row and not -layout.low <= src.offset < row - layout.high:
        core.report(
            "R5",
            f"on trn1 a gather reads within one row of its source, here {row} elements; "
            "reshape the source so that a row holds all that one index reads",
        )


def _check_indirect(core: Core, view: NkiTensor, operand: Operand, other: Operand) -> None:
    if _kind(view) == "scalar":
        _check_partitions(core, max(operand.partitions, other.partitions))
        return
    index, count = operand.index, view.shape[0]
    if index.free != 1 or (core.strict and index.partitions != count):
        raise violation("D4", f"vector_offset must have shape ({count}, 1), not {index.shape}")
    if core.strict and other.space != "sbuf":
        raise strict_violation("D4", "the other side of a gather or scatter must be in SBUF")
    _check_partitions(core, count)


def _check_unique(rows: Operand, rule_broken: Any) -> None:
    if rows.rows is not None and len(set(rows.rows.tolist())) < len(rows.rows):
        raise rule_broken("D4", "a scatter names one row twice, so the outcome is undefined")


def _read(src: Operand, valid: np.ndarray | None) -> np.ndarray:
    """The bit patterns of `src`, or of the rows of it that are marked valid."""
    if isinstance(src, Rows):
        assert valid is not None
        return src.gather()[valid[src.valid]]
    return src.bits() if valid is None else src.bits().reshape(len(valid), -1)[valid]


def _write(core: Core, dst: Operand, bits: np.ndarray, valid: np.ndarray | None) -> None:
    core.note_stored(dst, bits)
    if isinstance(dst, Rows):
        dst.scatter(bits)
    elif valid is None or valid.all():
        dst.store_bits(bits)
    else:
        merged = dst.bits().reshape(len(valid), -1).copy()
        merged[valid] = bits.reshape(-1, merged.shape[1])
        dst.store_bits(merged)


def _valid_rows(*operands: Operand) -> np.ndarray | None:
    """Which rows move, or None if no operand picks rows."""
    masks = [operand.valid for operand in operands if isinstance(operand, Rows)]
    return min(masks, key=np.count_nonzero) if masks else None


def dma_copy(
    dst: Any,
    src: Any,
    priority: int | None = None,
    oob_mode: Any = constants.oob_mode.error,
    dge_mode: Any = constants.dge_mode.unknown,
    engine: Any = constants.engine.unknown,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    skip, mode = _options(core, priority, oob_mode, dge_mode)
    target, source = _operand(core, dst, "dst", skip), _operand(core, src, "src", skip)
    _check_sizes(core, target, source)
    detail = {"dge_mode": mode}
    if engine is not constants.engine.unknown:
        detail["engine"] = checks.pick_engine(engine, ("sync", "scalar"), "D2")
        if mode != "hwdge":
            raise violation("D2", "engine= is only for dge_mode.hwdge")
    if mode == "hwdge" and not target.same_format(source):
        raise violation("D2", f"hwdge cannot cast {source.dtype} to {target.dtype}")
    valid = None
    if target.index is not None or source.index is not None:
        kinds = [_kind(dst), _kind(src)]
        detail["offset"] = "vector_offset" if "vector" in kinds else "scalar_offset"
        detail["oob_mode"] = "skip" if skip else "error"
        if mode == "none" or (mode == "hwdge" and "vector" in kinds):
            raise violation("D2", f"dge_mode.{mode} cannot follow this run-time offset; use swdge")
        if "vector" in kinds and "static" not in kinds:
            raise violation("D4", "the other side of a gather or scatter must have a fixed address")
        for view, operand, other in ((dst, target, source), (src, source, target)):
            if operand.index is not None:
                _check_indirect(core, view, operand, other)
        if kinds[1] == "vector" and core.generation == 2:
            _check_within_row(core, src, source)
        if core.strict:
            _check_unique(target, strict_violation)
        valid = _valid_rows(target, source)
        if valid is not None and target.space == "sbuf" and len(valid) == target.partitions:
            target = target.only_partitions(valid)
    elif skip:
        raise violation("D6", "oob_mode.skip needs a scalar_offset or vector_offset")
    step = core.issue("dma_copy", "dma", (target,), (source,), detail, name)
    if step.computes and (valid is None or valid.any()):
        _write(core, target, target.converted(source, _read(source, valid)), valid)
    return step


def _check_transpose_mode(core: Core, src: NkiTensor, source: Operand, mode: str) -> None:
    shape, itemsize = src.shape, source.access.itemsize
    gathers = _kind(src) == "vector"
    if gathers:
        core.require_generation(3, "a dma_transpose that gathers")
    elif core.strict and core.generation == 2:
        raise strict_violation("G3", "the manual has no dma_transpose on trn1; use nc_transpose")
    if mode not in ("unknown", "swdge" if gathers else "hwdge"):
        raise violation("D7", f"this transpose cannot use dge_mode.{mode}")
    if (gathers or mode == "hwdge") and (itemsize != 2 or shape[-1] > 128):
        raise violation("D7", f"src must have a 2-byte dtype and rows of at most 128, not {source}")
    if itemsize == 1:
        raise violation("D7", f"a DMA cannot transpose {src.dtype}; view pairs as a 2-byte type")
    if itemsize == 4 and core.strict:
        raise strict_violation("D7", f"only 2-byte types are known to transpose, not {src.dtype}")
    if mode == "hwdge":
        rows = shape[0] if len(shape) == 2 else shape[0] * shape[-2]
        if shape[0] not in (1, 2, 4, 8, 16) or rows % 16:
            raise violation("D7", f"hwdge transposes 16 rows at a time, which {shape} is not")
        if core.strict and core.launch.version < NKI_06 and (shape[0], shape[-1]) != (16, 128):
            raise strict_violation("P9", f"NKI 0.5's hwdge transposes 16 rows of 128, not {shape}")
    if gathers:
        index = checks.typed(source.index, ("uint32",), "vector_offset", "D7")
        if shape[0] % 16 or index.partitions % 16 or (index.free > 1 and index.partitions < 128):
            raise violation(
                "D7",
                f"{shape[0]} rows by indices {index.shape}: both must come in multiples of 16, "
                "and several columns of indices need 128 partitions",
            )
        if len(shape) == 4 and 1 not in shape[1:3]:
            raise violation("D7", f"one middle dimension of {shape} must be 1")


def dma_transpose(
    dst: Any,
    src: Any,
    axes: Any = None,
    priority: int | None = None,
    dge_mode: Any = constants.dge_mode.unknown,
    oob_mode: Any = constants.oob_mode.error,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    skip, mode = _options(core, priority, oob_mode, dge_mode)
    target, source = _operand(core, dst, "dst", False), _operand(core, src, "src", skip)
    order = _TRANSPOSE_AXES.get(src.ndim)
    if order is None or (axes is not None and tuple(axes) != order):
        raise violation("D7", f"axes {axes} for {source}: use (1, 0), (2, 1, 0) or (3, 1, 2, 0)")
    expected = tuple(src.shape[axis] for axis in order)
    if target.space != "sbuf" or target.dtype != source.dtype or target.shape != expected:
        raise violation("D7", f"dst must be {source.dtype} {list(expected)} in SBUF, not {target}")
    _check_transpose_mode(core, src, source, mode)
    if skip and source.index is None:
        raise violation("D6", "oob_mode.skip needs a scalar_offset or vector_offset")
    if skip:
        core.report("T5", "a skipped index in dma_transpose can hang the chip")
    address = target.access.buffer.address
    steps = [stride for stride, count in target.layout.pattern[:-1] if count > 1]
    start = (address[1] if address else 0) + target.offset * target.access.itemsize
    if start % 32 or any(step * target.access.itemsize % 32 for step in steps):
        raise violation("D7", "dst and each of its rows must start on a 32-byte boundary")
    detail = {"dge_mode": mode, "axes": order, "src_shape": tuple(src.shape)}
    step = core.issue("dma_transpose", "dma", (target,), (source,), detail, name)
    if step.computes and isinstance(source, Rows):
        target.bits()[..., source.valid] = source.gather().transpose(order)
    elif step.computes:
        target.store_bits(source.bits().transpose(order))
    return step


def dma_compute(
    dst: Any,
    srcs: Any,
    reduce_op: Any,
    scales: Any = None,
    unique_indices: bool = True,
    oob_mode: Any = constants.oob_mode.error,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    skip = checks.member(oob_mode, constants.oob_mode, "oob_mode") == "skip"
    if not isinstance(srcs, list | tuple) or not 1 <= len(srcs) <= _MAX_COMPUTE_SOURCES:
        raise violation("D8", f"srcs must be a list of 1 to {_MAX_COMPUTE_SOURCES} tensors")
    if as_operator(reduce_op).name != "add":
        raise violation("D8", f"reduce_op must be nl.add, not {reduce_op}")
    if scales is not None and list(scales) != [1.0] * len(srcs):
        raise violation("D8", f"scales must be 1.0 for each source, not {scales}")
    target = _operand(core, dst, "dst", skip)
    sources = [_operand(core, src, "a source", skip) for src in srcs]
    for source in sources:
        _check_sizes(core, target, source)
    kinds = {_kind(view) for view in (dst, *srcs)}
    if "scalar" in kinds:
        raise violation("D8", "scalar_offset is not supported")
    if "vector" in kinds:
        if (
            len(srcs) != 2
            or not unique_indices
            or target.storage not in [s.storage for s in sources]
        ):
            raise violation(
                "D8", "with vector_offset, give two sources, one of them dst, and unique indices"
            )
        _check_unique(target, violation)
    valid = _valid_rows(target, *sources)
    detail = {"dge_mode": "swdge" if "vector" in kinds else "none"}
    step = core.issue("dma_compute", "dma", (target,), sources, detail, name)
    if step.computes:
        terms = [source.decode(_read(source, valid)).reshape(-1) for source in sources]
        _write(core, target, target.encode(sum(terms[1:], terms[0])), valid)
    return step
