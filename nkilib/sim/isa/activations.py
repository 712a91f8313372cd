"""Activation functions, on the Scalar engine and (exp, from trn3) on the Vector engine."""

from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.accumulator import Reduction
from nkilib.sim.isa.elementwise import in_and_out
from nkilib.sim.operand import Operand
from nkilib.sim.operators import OPERATORS, Operator, as_operator

_IDLE = constants.reduce_cmd.idle
_MULTIPLY = OPERATORS["multiply"]
_BIAS_TYPES = frozenset(dtypes.NUMPY_TYPES) - {"tfloat32"}
_ACTIVATE2_PAIRS = {
    ("multiply", "add"),
    ("multiply", "subtract"),
    *((first, "bypass") for first in ("multiply", "add", "subtract", "bypass")),
}


def _function(op: Any) -> Operator:
    operator = as_operator(op)
    if not operator.is_activation:
        raise violation("I10", f"{operator} is not an activation function")
    return operator


def _check_reciprocal(core: Core, operator: Operator) -> None:
    if operator.name == "reciprocal":
        core.report("R7", "the Scalar engine's reciprocal has been wrong; use nisa.reciprocal")


def _evaluate(core: Core, operator: Operator, values: np.ndarray) -> np.ndarray:
    """The function, or NaN where the engine's approximation is documented as invalid."""
    results = operator.apply(values)
    if operator.domain is None:
        return results
    low, high = operator.domain
    inputs = np.abs(values) if operator.name == "reciprocal" else values
    outside = (inputs < np.float32(low)) | (inputs > np.float32(high))
    if not outside.any():
        return results
    if core.strict:
        raise strict_violation(
            "I10", f"{operator} is valid from {low:.3g} to {high:.3g}, not at {values[outside][0]}"
        )
    return np.where(outside & (values != 0) & np.isfinite(values), np.float32("nan"), results)


def _scalar_reduction(
    core: Core, command: Any, op: Any, result: Any, data: Operand, allowed: tuple[str, ...]
) -> Reduction:
    operator = None if op is None else as_operator(op)
    if operator is not None and operator.name not in allowed:
        raise violation("I10", f"reduce_op must be {' or '.join(allowed)}, not {operator}")
    if command is constants.reduce_cmd.load_reduce:
        raise violation("I10", "the Scalar engine has no reduce_cmd.load_reduce")
    return Reduction(core, "scalar", command, operator, result, data, "I10")


def _check_bias(core: Core, operator: Operator, bias: Any) -> None:
    if not isinstance(bias, Operand) and operator.name != "copy":
        core.require_generation(3, "a constant bias (pass a (P, 1) tile)")
    risky = ("copy", "log", "reciprocal") if core.generation == 2 else ("reciprocal",)
    if operator.name in risky:
        core.report("T2", f"{operator} mishandles a bias; add it with tensor_scalar")


def activation(
    dst: Any,
    op: Any,
    data: Any,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, data, "I10")
    operator = _function(op)
    scale = checks.scalar(core, scale, source, "scale", "I10")
    if bias is not None:
        bias = checks.scalar(core, bias, source, "bias", "I10", _BIAS_TYPES)
        _check_bias(core, operator, bias)
    _check_reciprocal(core, operator)
    reduction = _scalar_reduction(core, reduce_cmd, reduce_op, reduce_res, source, ("add",))
    detail = {"op": operator.name, "reduce_cmd": reduction.command}
    detail["scale"] = "tile" if isinstance(scale, Operand) else "constant"
    reads = (source, bias, scale)
    step = core.issue("activation", "scalar", reduction.writes(result), reads, detail, name)
    checks.note_product(result, _MULTIPLY, scale)
    values = None
    if step.computes:
        values = source.load()
        if isinstance(scale, Operand) or scale != 1:
            values = values * checks.value_of(scale)
        if bias is not None:
            values = values + checks.value_of(bias)
        values = _evaluate(core, operator, values)
        result.store(values)
    return reduction.finish(step, values)


def activation_reduce(
    dst: Any,
    op: Any,
    data: Any,
    reduce_op: Any,
    reduce_res: Any,
    bias: Any = None,
    scale: Any = 1.0,
    name: str | None = None,
) -> NkiInstruction:
    command = constants.reduce_cmd.reset_reduce
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, command, name)


def activate2(
    dst: Any,
    op: Any,
    data: Any,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    core.require_generation(4, "activate2")
    result, source = in_and_out(core, dst, data, "I10")
    operator, first, second = _function(op), as_operator(op0), as_operator(op1)
    if (first.name, second.name) not in _ACTIVATE2_PAIRS:
        raise violation("I10", f"activate2 cannot apply {first} then {second}")
    if (reverse0 and first.inputs == 1) or (reverse1 and second.inputs == 1):
        raise violation("I10", "nl.bypass has no operands to reverse")
    a, b, slope = (
        checks.scalar(core, value, source, role, "I10", dtypes.FLOATS)
        for role, value in (("imm0", imm0), ("imm1", imm1), ("relu_param", relu_param))
    )
    if isinstance(a, Operand) and isinstance(b, Operand):
        checks.typed(b, (a.dtype,), "imm1", "I10")
    _check_reciprocal(core, operator)
    reducers = ("add", "maximum", "minimum", "abs_max", "abs_min")
    reduction = _scalar_reduction(core, reduce_cmd, reduce_op, reduce_res, source, reducers)
    detail = {"op": operator.name, "reduce_cmd": reduction.command}
    reads = (source, a, b, slope)
    step = core.issue("activate2", "scalar", reduction.writes(result), reads, detail, name)
    values = None
    if step.computes:
        inputs = first.apply(source.load(), checks.value_of(a), reverse0)
        inputs = second.apply(inputs, checks.value_of(b), reverse1)
        values = _evaluate(core, operator, inputs)
        if operator.name == "prelu":
            values = np.where(inputs < 0, inputs * checks.value_of(slope), inputs)
        result.store(values)
    return reduction.finish(step, values)


def exponential(
    dst: Any,
    src: Any,
    max_value: Any = 0.0,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    reduce_init: Any = 0.0,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    core.require_generation(4, "exponential")
    result, source = in_and_out(core, dst, src, "I10")
    peak = checks.scalar(core, max_value, source, "max_value", "I10")
    initial = checks.scalar(core, reduce_init, source, "reduce_init", "I10")
    reduction = Reduction(core, "vector", reduce_cmd, OPERATORS["add"], reduce_res, source, "I10")
    if reduction.command != "load_reduce" and initial != 0:
        raise violation("I10", "reduce_init is only for reduce_cmd.load_reduce")
    detail = {"reduce_cmd": reduction.command}
    reads = (source, peak, initial)
    step = core.issue("exponential", "vector", reduction.writes(result), reads, detail, name)
    values = None
    if step.computes:
        values = np.exp(source.load() - checks.value_of(peak))
        result.store(values)
    return reduction.finish(step, values, initial)
