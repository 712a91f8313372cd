"""Copies, fills and element-wise arithmetic."""

from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.isa import checks
from nkilib.sim.operand import Operand
from nkilib.sim.operators import Operator
from nkilib.sim.registers import VirtualRegister

_ANY = constants.engine.unknown
_SCALAR_ENGINE_PAIRS = (("multiply", "add"), ("multiply", None), ("add", None))


def in_and_out(core: Core, dst: Any, data: Any, rule: str) -> tuple[Operand, Operand]:
    """The two like-sized tiles of an element-wise instruction."""
    result = checks.tile(core, dst, "dst", rule, group=16)
    source = checks.tile(core, data, "the input", rule, group=16)
    checks.same_size(rule, result, source)
    return result, source


def _check_survives_float32(source: Operand) -> None:
    if (source.encode(source.load()) != source.load_bits()).any():
        raise strict_violation(
            "I16", "the compiler may copy through float32 and round these integers; name Vector"
        )


def tensor_copy(dst: Any, src: Any, engine: Any = _ANY, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, src, "I16")
    unit = checks.pick_engine(engine, ("vector", "scalar", "gpsimd"), "I16", result, source)
    if unit == "scalar":
        core.require_generation(3, "tensor_copy on the Scalar engine (use activation with nl.copy)")
    if isinstance(result.index, VirtualRegister):
        core.report("T16", "dst cannot take its offset from a register; use a uint32 SBUF tile")
    step = core.issue("tensor_copy", unit, (result,), (source,), None, name)
    if step.computes and unit == "scalar":
        result.store(source.load())
    elif step.computes:
        if core.strict and engine is _ANY and source.dtype == result.dtype in dtypes.INT32:
            _check_survives_float32(source)
        result.store_bits(result.converted(source, source.bits()))
    return step


def fill_bits(dst: Operand, value: Any, rule: str) -> np.ndarray:
    """A constant as one element of `dst`."""
    checks.constant(value, "the value", rule)
    if dst.dtype in dtypes.PACKED and value != 0:
        raise violation(rule, f"{dst.dtype} can only be filled with 0")
    if dst.dtype in dtypes.INTEGERS or dst.dtype in dtypes.PACKED:
        number = checks.integer(value, f"the value for a tile of {dst.dtype}", rule)
        return np.array([number]).astype(dtypes.BITS[dst.access.itemsize])
    return dst.encode([value])


def memset(dst: Any, value: Any, engine: Any = _ANY, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result = checks.tile(core, dst, "dst", "I18")
    unit = checks.pick_engine(engine, ("vector", "gpsimd"), "I18", result)
    bits = fill_bits(result, value, "I18")
    if result.space == "psum" and result.dtype == "bfloat16":
        core.report("T15", "a bfloat16 PSUM tile cannot be filled; use float32")
    step = core.issue("memset", unit, (result,), (), {"value": value}, name)
    if step.computes:
        result.bits()[...] = bits[0]
    return step


def _starts_differ(first: Operand, second: Operand) -> str:
    starts = checks.start_partition(first), checks.start_partition(second)
    if first.space == second.space == "sbuf" and starts[0] != starts[1]:
        return f"two SBUF inputs must start at the same partition, not {starts[0]} and {starts[1]}"
    return ""


def tensor_tensor(
    dst: Any, data1: Any, data2: Any, op: Any, engine: Any = _ANY, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result, left = in_and_out(core, dst, data1, "I6")
    right = checks.tile(core, data2, "data2", "I6")
    checks.same_size("I6", left, right)
    checks.not_both_psum("I6", left, right, "data1 and data2")
    if problem := _starts_differ(left, right):
        raise violation("I6", problem)
    operator = checks.alu_operator(core, op, "I6", bitwise=True)
    operands = (result, left, right)
    integers = left.dtype in dtypes.INT32 and all(
        o.dtype in dtypes.INT32 and o.space == "sbuf" for o in operands
    )
    allowed: tuple[str, ...] = ("gpsimd", "vector") if integers else ("vector", "gpsimd")
    if operator.kind == "bitwise":
        checks.integers_only("I6", *operands)
        allowed = ("vector",)
    elif operator.name == "power":
        allowed, integers = ("gpsimd",), False
    unit = checks.pick_engine(engine, allowed, "I6", *operands)
    floats = left.dtype in dtypes.FLOATS and operator.name != "power"
    if unit == "gpsimd" and core.generation == 2 and floats:
        core.report("T13", "on trn1 GpSimd does not compile this for floats; use the Vector engine")
    step = core.issue("tensor_tensor", unit, (result,), (left, right), {"op": operator.name}, name)
    if not step.computes:
        return step
    if operator.kind == "bitwise":
        result.store_integers(operator.function(_pattern_of(left), _pattern_of(right)))
    elif integers and unit == "gpsimd":
        result.store_integers(operator.function(left.load_integers(), right.load_integers()))
    else:
        result.store(operator.apply(left.load(), right.load()))
    return step


def _pattern_of(operand: Any) -> Any:
    """Zero-extended bits, which makes a right shift logical."""
    if isinstance(operand, Operand):
        return operand.load_bits().astype(np.int64)
    return np.int64((operand or 0) & 0xFFFFFFFF)


def scalar_stage(
    core: Core, op: Any, operand: Any, data: Operand, role: str, rule: str, bitwise: bool = False
) -> tuple[Operator, Any]:
    """One checked `<op> operand` step of a tensor-scalar instruction."""
    operator = checks.alu_operator(core, op, rule, bitwise=bitwise, unary=True)
    if operator.inputs == 1:
        if operand is not None and operand != 0:
            raise violation(rule, f"{role} must be None or 0, because {operator} is unary")
        return operator, None
    if operator.kind == "arithmetic":
        return operator, checks.scalar(core, operand, data, role, rule)
    value = checks.scalar(core, operand, data, role, rule, dtypes.INTEGERS)
    return operator, value if isinstance(value, Operand) else checks.integer(value, role, rule)


def _tensor_scalar_engine(
    core: Core, engine: Any, first: Operator, second: Operator | None, *operands: Any
) -> Any:
    pair = (first.name, second.name if second else None)
    allowed: tuple[str, ...] = ("vector", "scalar") if first.kind == "arithmetic" else ("vector",)
    if pair[0] in ("rsqrt", "power"):
        allowed = ("gpsimd", "scalar")
    unit = checks.pick_engine(engine, allowed, "I7", *operands)
    if unit == "scalar":
        if core.generation < 4 and pair not in _SCALAR_ENGINE_PAIRS and pair != ("rsqrt", None):
            raise violation("I7", "the Scalar engine does only multiply, add, or multiply then add")
        if core.generation == 2 and core.strict:
            raise strict_violation("G3", "on trn1, use activation rather than Scalar tensor_scalar")
    return unit


def tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = _ANY,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, data, "I7")
    first, a = scalar_stage(core, op0, operand0, source, "operand0", "I7", bitwise=True)
    second, b = None, None
    detail = {"op0": first.name, "operand0": "tile" if isinstance(a, Operand) else "constant"}
    if op1 is not None:
        second, b = scalar_stage(core, op1, operand1, source, "operand1", "I7", bitwise=True)
        detail["op1"] = second.name
        if second.kind != first.kind:
            raise violation("I7", f"{first} and {second} must be both arithmetic or both bitwise")
    elif operand1 is not None:
        raise violation("I7", "operand1 is given without op1")
    bitwise = first.kind == "bitwise"
    if bitwise:
        checks.integers_only("I7", result, source)
    unit = _tensor_scalar_engine(core, engine, first, second, result, source, a, b)
    mixed = b is not None and isinstance(a, Operand) != isinstance(b, Operand)
    if mixed and unit == "scalar" and source.space == "psum":
        core.report(
            "R13",
            "reading PSUM, the Scalar engine refuses one constant beside one tile operand; "
            "pass two of a kind",
        )
    # Kernels zero an integer to wait for it (rule R6); timing-only mode then needs no value.
    zeroes = (
        a == 0 and source.dtype in dtypes.INTEGERS and first.name in ("multiply", "bitwise_and")
    )
    ignored = source if zeroes else None
    step = core.issue("tensor_scalar", unit, (result,), (source, a, b), detail, name, ignored)
    checks.note_product(result, first, a)
    if second is not None:
        checks.note_product(result, second, b)
    if step.computes:
        read = _pattern_of if bitwise else checks.value_of
        values = first.apply(read(source), read(a), reverse0)
        if second is not None:
            values = second.apply(values & 0xFFFFFFFF if bitwise else values, read(b), reverse1)
        (result.store_integers if bitwise else result.store)(values)
    return step


def scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, data, "I8")
    other = checks.tile(core, operand1, "operand1", "I8")
    checks.same_size("I8", source, other)
    checks.not_both_psum("I8", source, other, "data and operand1")
    first, second = checks.alu_operator(core, op0, "I8"), checks.alu_operator(core, op1, "I8")
    a = checks.scalar(core, operand0, source, "operand0", "I8", dtypes.NUMPY_TYPES)
    if core.strict:
        if problem := _starts_differ(source, other):
            raise strict_violation("I8", problem)
        if isinstance(a, Operand) and a.dtype != "float32":
            raise strict_violation("I8", f"operand0 must be float32, not {a.dtype}")
    if isinstance(a, Operand) and (problem := _starts_differ(a, other)):
        core.report("R8", problem)
    detail = {"op0": first.name, "op1": second.name}
    step = core.issue("scalar_tensor_tensor", "vector", (result,), (source, other, a), detail, name)
    checks.note_product(result, first, a)
    if step.computes:
        values = first.apply(source.load(), checks.value_of(a), reverse0)
        result.store(second.apply(values, other.load(), reverse1))
    return step


def reciprocal(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, data, "I11")
    step = core.issue("reciprocal", "vector", (result,), (source,), None, name)
    if step.computes:
        result.store(np.reciprocal(source.load()))
    return step
