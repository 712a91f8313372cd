"""Index patterns and selection by predicate."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.accumulator import Reduction
from nkilib.sim.isa.elementwise import fill_bits, in_and_out
from nkilib.sim.layout import Pattern
from nkilib.sim.operand import Operand
from nkilib.sim.operators import OPERATORS, Operator, as_operator
from nkilib.sim.registers import VirtualRegister
from nkilib.sim.tensor import NkiTensor

_ORDERINGS = ("equal", "less", "less_equal", "greater", "greater_equal")
_MAXIMUM = OPERATORS["maximum"]


def _pattern(pattern: Any, dst: Operand, rule: str) -> Pattern:
    try:
        pairs = tuple((int(step), int(count)) for step, count in pattern)
    except (TypeError, ValueError):
        raise violation(rule, f"pattern must list [step, count] pairs, not {pattern!r}") from None
    if not 1 <= len(pairs) <= 4 or prod(count for _, count in pairs) != dst.free:
        raise violation(
            rule, f"pattern {pattern} must be 1 to 4 pairs that cover dst's {dst.free} elements"
        )
    return pairs


@lru_cache(maxsize=64)
def _steps(pattern: Pattern) -> np.ndarray:
    values = np.zeros(1, np.int64)
    for step, count in pattern:
        values = (values[:, None] + step * np.arange(count)).reshape(-1)
    return values.astype(np.int32)


def _affine(pattern: Pattern, offset: Any, multiplier: int, partitions: int) -> np.ndarray:
    first = offset._read() if isinstance(offset, VirtualRegister) else offset
    starts = (first + multiplier * np.arange(partitions)).astype(np.int32)
    return starts[:, None] + _steps(pattern)


def _offset(core: Core, offset: Any, rule: str) -> Any:
    if not isinstance(offset, VirtualRegister):
        return checks.integer(offset, "offset", rule)
    if core.strict:
        raise strict_violation(rule, "offset must be known at compile time")
    return offset


def _comparison(op: Any, allowed: tuple[str, ...], rule: str) -> Operator:
    operator = as_operator(op)
    if operator.name not in allowed:
        raise violation(rule, f"{operator} is not one of {', '.join(allowed)}")
    return operator


def iota(
    dst: Any, pattern: Any, offset: int = 0, channel_multiplier: int = 0, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result = checks.sbuf_tile(core, dst, "dst", "I12")
    pairs, offset = _pattern(pattern, result, "I12"), _offset(core, offset, "I12")
    multiplier = checks.integer(channel_multiplier, "channel_multiplier", "I12")
    step = core.issue("iota", "gpsimd", (result,), (offset,), None, name)
    if step.computes:
        result.store_integers(_affine(pairs, offset, multiplier, result.partitions))
    return step


def affine_select(
    dst: Any,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = OPERATORS["equal"],
    offset: int = 0,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result = checks.sbuf_tile(core, dst, "dst", "I13")
    source = checks.sbuf_tile(core, on_true_tile, "on_true_tile", "I13")
    checks.same_size("I13", result, source)
    pairs, offset = _pattern(pattern, result, "I13"), _offset(core, offset, "I13")
    multiplier = checks.integer(channel_multiplier, "channel_multiplier", "I13")
    fill = checks.constant(on_false_value, "on_false_value", "I13")
    compare = _comparison(cmp_op, (*_ORDERINGS, "not_equal"), "I13")
    detail = {"cmp_op": compare.name}
    step = core.issue("affine_select", "gpsimd", (result,), (source, offset), detail, name)
    if step.computes:
        keep = compare.function(_affine(pairs, offset, multiplier, result.partitions), 0)
        kept = result.converted(source, source.load_bits())
        result.store_bits(np.where(keep, kept, result.encode([fill])))
    return step


def _max_reduction(
    core: Core, command: Any, op: Any, result: Any, data: Operand, rule: str
) -> Reduction:
    if as_operator(op) is not _MAXIMUM or command is constants.reduce_cmd.load_reduce:
        raise violation(rule, "the only reduction is nl.maximum, without load_reduce")
    reduction = Reduction(core, "vector", command, _MAXIMUM, result, data, rule)
    if reduction.result is not None:
        checks.typed(reduction.result, dtypes.FLOATS, "reduce_res", rule)
    return reduction


def range_select(
    dst: Any,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: Any = constants.reduce_cmd.reset_reduce,
    reduce_res: Any = None,
    reduce_op: Any = _MAXIMUM,
    range_start: int = 0,
    on_false_value: Any = dtypes.FP32_MIN,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    core.require_generation(3, "range_select")
    result, source = in_and_out(core, dst, on_true_tile, "I14")
    checks.typed(source, dtypes.FLOATS, "on_true_tile", "I14")
    first, second = (_comparison(op, _ORDERINGS, "I14") for op in (comp_op0, comp_op1))
    a, b = (
        checks.typed(checks.column(core, bound, source, role, "I14"), ("float32",), role, "I14")
        for role, bound in (("bound0", bound0), ("bound1", bound1))
    )
    start = checks.integer(range_start, "range_start", "I14")
    if abs(start) + source.free > 2**24:
        raise violation("I14", f"indices from {start} on are not exact in float32")
    fill = np.float32(dtypes.FP32_MIN)
    if np.float32(checks.constant(on_false_value, "on_false_value", "I14")) != fill:
        raise violation("I14", f"on_false_value must be float32's minimum, not {on_false_value}")
    reduction = _max_reduction(core, reduce_cmd, reduce_op, reduce_res, source, "I14")
    detail = {"comp_op0": first.name, "comp_op1": second.name, "reduce_cmd": reduction.command}
    writes = reduction.writes(result)
    step = core.issue("range_select", "vector", writes, (source, a, b), detail, name)
    values = None
    if step.computes:
        indices = np.arange(start, start + source.free, dtype=np.float32)
        keep = first.function(indices, a.load()) & second.function(indices, b.load())
        values = np.where(keep, source.load(), fill)
        result.store(values)
    return reduction.finish(step, values)


def select_reduce(
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: Any = constants.reduce_cmd.idle,
    reduce_op: Any = _MAXIMUM,
    reverse_pred: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    if core.strict and core.generation == 2:
        raise strict_violation("I15", "nothing shows that select_reduce works on trn1")
    result, source = in_and_out(core, dst, on_true, "I15")
    mask = checks.tile(core, predicate, "predicate", "I15")
    checks.same_size("I15", source, mask)
    checks.not_both_psum("I15", source, mask, "on_true and predicate")
    checks.predicate(core, mask, dtypes.INTEGERS - dtypes.INT32, "I15")
    if source.dtype in dtypes.INT32 or source.dtype == "tfloat32":
        raise violation("I15", f"on_true cannot be {source.dtype}")
    fill = checks.scalar(core, on_false, source, "on_false", "I15", dtypes.NUMPY_TYPES)
    reduction = _max_reduction(core, reduce_cmd, reduce_op, reduce_res, source, "I15")
    detail = {"reduce_cmd": reduction.command}
    writes = reduction.writes(result)
    step = core.issue("select_reduce", "vector", writes, (mask, source, fill), detail, name)
    values = None
    if step.computes:
        keep = (mask.load_bits() != 0) != bool(reverse_pred)
        values = np.where(keep, source.load(), checks.value_of(fill))
        result.store(values)
    return reduction.finish(step, values)


def tensor_copy_predicated(
    dst: Any, src: Any, predicate: Any, reverse_pred: bool = False, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result, mask = in_and_out(core, dst, predicate, "I17")
    checks.predicate(core, mask, ("uint8", "uint16", "uint32", "bool"), "I17")
    source = None
    if isinstance(src, NkiTensor):
        source = checks.typed(checks.tile(core, src, "src", "I17"), (result.dtype,), "src", "I17")
        checks.same_size("I17", result, source)
        checks.not_both_psum("I17", source, mask, "src and predicate")
        if reverse_pred and core.strict_07:
            raise strict_violation("P9", "NKI 0.7 takes reverse_pred only with a constant src")
    else:
        fill = fill_bits(result, src, "I17")
    stale = result.storage.skipped
    step = core.issue("tensor_copy_predicated", "vector", (result,), (source, mask), None, name)
    if stale:
        result.storage.skipped = True
    elif step.computes:
        take = (mask.load_bits() != 0) != bool(reverse_pred)
        new = fill if source is None else source.load_bits()
        result.store_bits(np.where(take, new, result.load_bits()))
    return step
