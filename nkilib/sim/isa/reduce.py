"""Reductions, scans and batch-norm statistics."""

from math import prod
from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import unsupported, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.accumulator import Reduction
from nkilib.sim.isa.elementwise import in_and_out, scalar_stage
from nkilib.sim.operand import Operand
from nkilib.sim.operators import Operator, as_operator

BN_STATS_FMAX = 512
_RESET_REDUCE = constants.reduce_cmd.reset_reduce
_ACCUMULATING = ("add", "multiply", "maximum", "minimum")


def _one_of(op: Any, names: tuple[str, ...], role: str, rule: str) -> Operator:
    operator = as_operator(op)
    if operator.name not in names:
        raise violation(rule, f"{role} must be one of {', '.join(names)}, not {operator}")
    return operator


def reduced_axes(shape: tuple[int, ...], axis: Any) -> int:
    """The first of the trailing axes that `axis` names."""
    axes = sorted(axis) if isinstance(axis, list | tuple) else [axis]
    if not axes or axes[0] < 1 or axes != list(range(axes[0], len(shape))):
        raise violation("I9", f"axis={axis} must name the last free axes of a tile shaped {shape}")
    return axes[0]


def tensor_reduce(
    dst: Any,
    op: Any,
    data: Any,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result = checks.tile(core, dst, "dst", "I9", group=16)
    source = checks.tile(core, data, "data", "I9", group=16)
    operator = checks.alu_operator(core, op, "I9", bitwise=True)
    if operator.identity is None and operator.generation < 4:
        raise violation("I9", f"{operator} cannot reduce")
    kept = prod(source.shape[1 : reduced_axes(source.shape, axis)])
    checks.sized(result, source.partitions, kept, "dst", "I9")
    if operator.kind == "bitwise":
        checks.integers_only("I9", result, source)
        if negate:
            raise violation("I9", "negate is only for arithmetic operators")
    step = core.issue("tensor_reduce", "vector", (result,), (source,), {"op": operator.name}, name)
    grouped = (source.partitions, kept, -1)
    if step.computes and operator.kind == "bitwise":
        result.store_integers(operator.reduce(source.load_bits().reshape(grouped)))
    elif step.computes:
        values = operator.reduce(source.load().reshape(grouped)).astype(np.float32, copy=False)
        result.store(-values if negate else values)
    return step


def tensor_partition_reduce(
    dst: Any, op: Any, data: Any, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result = checks.sbuf_tile(core, dst, "dst", "I23")
    source = checks.sbuf_tile(core, data, "data", "I23")
    operator = _one_of(op, ("add", "average", "maximum", "bitwise_or", "bitwise_and"), "op", "I23")
    checks.sized(result, 1, source.free, "dst", "I23")
    if operator.kind == "bitwise":
        checks.integers_only("I23", result, source)
    if operator.name == "average":
        core.require_api("nki.language.average")
    detail = {"op": operator.name}
    step = core.issue("tensor_partition_reduce", "gpsimd", (result,), (source,), detail, name)
    if step.computes and operator.kind == "bitwise":
        result.store_integers(operator.reduce(source.load_bits(), 0))
    elif step.computes:
        values = source.load()
        result.store(values.mean(0) if operator.name == "average" else operator.reduce(values, 0))
    return step


def _initial(core: Core, reduction: Reduction, value: Any, data: Operand, role: str) -> Any:
    if (reduction.command == "load_reduce") != (value is not None):
        raise violation("I7", f"{role} is needed with reduce_cmd.load_reduce, and only then")
    if reduction.command in ("idle", "reset"):
        raise violation("I7", f"this instruction has no reduce_cmd.{reduction.command}")
    return None if value is None else checks.scalar(core, value, data, role, "I7")


def tensor_scalar_reduce(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any = None,
    reverse0: bool = False,
    reduce_cmd: Any = _RESET_REDUCE,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    given = {"reduce_res": reduce_res is not None, "reduce_res_negate": reduce_res_negate}
    core.require_api("nki.isa.tensor_scalar_reduce", [name for name in given if given[name]])
    result, source = in_and_out(core, dst, data, "I7")
    operator, operand = scalar_stage(core, op0, operand0, source, "operand0", "I7")
    if reverse0:
        raise violation("I7", "NKI 0.6 does not support reverse0 in tensor_scalar_reduce")
    reducer = _one_of(reduce_op, _ACCUMULATING, "reduce_op", "I7")
    reduction = Reduction(core, "vector", reduce_cmd, reducer, reduce_res, source, "I7")
    if any(
        tile is not None and tile.dtype in dtypes.INTEGERS for tile in (source, reduction.result)
    ):
        core.report("T14", "data and reduce_res must be floats; convert them")
    initial = _initial(core, reduction, reduce_init, source, "reduce_init")
    detail = {"op0": operator.name, "reduce_op": reducer.name, "reduce_cmd": reduction.command}
    writes, reads = reduction.writes(result), (source, operand, initial)
    step = core.issue("tensor_scalar_reduce", "vector", writes, reads, detail, name)
    values = None
    if step.computes:
        values = operator.apply(source.load(), checks.value_of(operand))
        result.store(values)
    return reduction.finish(step, values, initial, reduce_res_negate)


def tensor_scalar_cumulative(
    dst: Any,
    src: Any,
    op0: Any,
    op1: Any,
    imm0: Any,
    imm1: Any = None,
    reduce_cmd: Any = _RESET_REDUCE,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, src, "I7")
    if result.dtype in dtypes.INT32 or source.dtype in dtypes.INT32:
        raise violation("I7", "tensor_scalar_cumulative takes no 32-bit integers")
    operator, operand = scalar_stage(core, op0, imm0, source, "imm0", "I7")
    reducer = _one_of(op1, (*_ACCUMULATING, "subtract"), "op1", "I7")
    reduction = Reduction(core, "vector", reduce_cmd, reducer, None, source, "I7")
    initial = _initial(core, reduction, imm1, source, "imm1")
    reads = (source, operand, initial)
    step = core.issue("tensor_scalar_cumulative", "vector", (result,), reads, None, name)
    running = reduction.start(initial) if step.computes else None
    if running is None:
        result.storage.skipped = True
    else:
        values = operator.apply(source.load(), checks.value_of(operand)).copy()
        for n in range(source.free):
            running = values[:, n : n + 1] = reducer.apply(values[:, n : n + 1], running)
        result.store(values)
    reduction.keep(running)
    return step


def tensor_tensor_scan(
    dst: Any,
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result, left = in_and_out(core, dst, data0, "I23")
    right = checks.tile(core, data1, "data1", "I23")
    checks.same_size("I23", left, right)
    checks.not_both_psum("I23", left, right, "data0 and data1")
    start = checks.scalar(core, initial, left, "initial", "I23", dtypes.NUMPY_TYPES)
    first, second = checks.alu_operator(core, op0, "I23"), checks.alu_operator(core, op1, "I23")
    step = core.issue("tensor_tensor_scan", "vector", (result,), (left, right, start), None, name)
    if step.computes:
        values = np.empty((left.free, left.partitions), np.float32)
        running = np.reshape(checks.value_of(start), -1)
        for n, (a, b) in enumerate(zip(left.load().T, right.load().T, strict=True)):
            running = values[n] = second.apply(first.apply(a, running, reverse0), b, reverse1)
        result.store(values.T)
    return step


def bn_stats(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result, source = checks.tile(core, dst, "dst", "I23"), checks.tile(core, data, "data", "I23")
    if source.free > BN_STATS_FMAX:
        raise violation("I23", f"data has {source.free} elements per partition; the limit is 512")
    if result.free > 6 and result.free % 6 == 0:
        raise unsupported("bn_stats of several groups at once")
    checks.sized(result, source.partitions, 6, "dst", "I23")
    step = core.issue("bn_stats", "vector", (result,), (source,), None, name)
    if step.computes:
        stats = np.zeros((source.partitions, 2, 3), np.float32)  # (count, mean, count x variance)
        for parity in range(min(2, source.free)):
            values = source.load()[:, parity::2]
            count = values.shape[1]
            stats[:, parity, 0] = count
            stats[:, parity, 1] = values.mean(1)
            stats[:, parity, 2] = values.var(1) * count
        result.store(stats)
    return step


def bn_aggr(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result, source = checks.tile(core, dst, "dst", "I23"), checks.tile(core, data, "data", "I23")
    if source.free % 3:
        raise violation("I23", f"data must hold triples from bn_stats, not {source.free} elements")
    checks.sized(result, source.partitions, 2, "dst", "I23")
    step = core.issue("bn_aggr", "vector", (result,), (source,), None, name)
    if step.computes:
        counts, means, squares = (source.load()[:, n::3] for n in range(3))
        total = counts.sum(1, keepdims=True)
        mean = (counts * means).sum(1, keepdims=True) / total
        variance = (squares + counts * (means - mean) ** 2).sum(1, keepdims=True) / total
        result.store(np.hstack([mean, variance]))
    return step
