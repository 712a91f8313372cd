"""Operand and option checks that several instructions share."""

from collections.abc import Collection
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np

from nkilib.sim import dtypes, indirect
from nkilib.sim.constants import engine as Engines
from nkilib.sim.context import current_core
from nkilib.sim.core import Core
from nkilib.sim.errors import strict_violation, violation
from nkilib.sim.operand import Operand, static_operand
from nkilib.sim.operators import Operator, as_operator
from nkilib.sim.tensor import NkiTensor

Scalar = Operand | float  # a constant, or one value per partition


def tensor(value: Any, role: str) -> NkiTensor:
    if not isinstance(value, NkiTensor):
        raise violation("S1", f"{role} must be a tensor, not {type(value).__name__}")
    return value


def tile(core: Core, view: Any, role: str, rule: str, *, group: int = 0) -> Operand:
    """An operand of a compute engine. `group` is nonzero where `.indirect()` is allowed."""
    if type(view) is not NkiTensor or not view._on_chip:
        raise violation(rule, f"{role} must be in SBUF or PSUM, not {tensor(view, role)}")
    if view._indirection is None:
        operand = view._operand or static_operand(view)
        if operand.fit_to_compute:
            return operand
    else:
        if core.generation == 2:
            core.report("T1", f"on trn1 only a DMA takes a run-time offset, not {role}")
        if view._indirection.kind == "columns" and not group:
            raise violation("G4", f"{role} cannot be an .indirect() view")
        operand = indirect.resolve(core, view, group=group)
    if operand.start or operand.access.buffer.address:
        check_start(operand, operand.partitions, role)
    if len(operand.shape) > 4:
        check_free_dims(core, operand, role)
    if not operand.layout.fits_fields:
        raise violation(
            "M5", f"{role} has pattern {view.get_pattern()}; counts are uint16 and strides int16"
        )
    if operand.space == "psum" and operand.offset * operand.access.itemsize % 4:
        core.report("T8", f"{role} starts off a 4-byte boundary of PSUM")
    operand.fit_to_compute = True
    return operand


def start_partition(operand: Operand) -> int:
    address = operand.access.buffer.address
    return operand.start + address[0] if address else operand.start


def check_start(operand: Operand, partitions: int, role: str) -> None:
    step = 32 if partitions <= 32 else 64 if partitions <= 64 else 128
    if start_partition(operand) % step:
        raise violation(
            "M3",
            f"{role} starts at partition {start_partition(operand)}; {partitions} partitions "
            f"must start at {' or '.join(map(str, range(0, 128, step)))}",
        )


def check_free_dims(core: Core, operand: Operand, role: str) -> None:
    count = len(operand.layout.merged)
    if count > 4:
        raise violation("M5", f"{role} has {count} free dimensions; the hardware has 4")
    if count > 3 and core.strict:
        raise strict_violation("M5", f"{role} has 4 free dimensions; most instructions take 3")


def sbuf_tile(core: Core, view: Any, role: str, rule: str, *, group: int = 0) -> Operand:
    operand = tile(core, view, role, rule, group=group)
    if operand.space != "sbuf":
        raise violation(rule, f"{role} must be in SBUF, not PSUM")
    return operand


def same_size(rule: str, first: Operand, *others: Operand) -> None:
    for other in others:
        if other.partitions != first.partitions or other.free != first.free:
            raise violation(
                rule,
                f"{first} and {other} must have the same partitions and elements per partition",
            )


def sized(operand: Operand, partitions: int, free: int, role: str, rule: str) -> Operand:
    if operand.partitions != partitions or operand.free != free:
        raise violation(
            rule, f"{role} must be {partitions} partitions of {free} elements, not {operand}"
        )
    return operand


def typed(operand: Operand, allowed: Collection[str], role: str, rule: str) -> Operand:
    if operand.dtype not in allowed:
        raise violation(rule, f"{role} is {operand.dtype}; use {', '.join(sorted(allowed))}")
    return operand


def not_both_psum(rule: str, first: Operand, second: Operand, roles: str) -> None:
    if first.space == "psum" and second.space == "psum":
        raise violation(rule, f"{roles} cannot both be in PSUM; copy one to SBUF")


def predicate(core: Core, mask: Operand, allowed: Collection[str], rule: str) -> None:
    typed(mask, allowed, "predicate", rule)
    if any(stride == 0 for stride, _ in mask.layout.merged):
        core.report("R14", "the predicate is broadcast; copy it out to its full size first")


def note_product(result: Operand, operator: Operator, factor: Any) -> None:
    """Mark a result that was multiplied by a constant fraction, for rule R3."""
    if operator.name == "multiply" and not isinstance(factor, Operand) and factor % 1:
        result.storage.from_fraction = True


def column(core: Core, view: Any, data: Operand, role: str, rule: str) -> Operand:
    """A tile with one element for each partition of `data`."""
    return sized(tile(core, view, role, rule), data.partitions, 1, role, rule)


def constant(value: Any, role: str, rule: str) -> Any:
    if type(value) is not float and type(value) is not int and not isinstance(value, Real):
        raise violation(rule, f"{role} must be a compile-time number, not {value!r}")
    return value


def integer(value: Any, role: str, rule: str) -> int:
    if not isinstance(value, Integral) or not -(2**31) <= int(value) < 2**32:
        raise violation(rule, f"{role} must be a compile-time 32-bit integer, not {value!r}")
    return int(value)


def scalar(
    core: Core,
    value: Any,
    data: Operand,
    role: str,
    rule: str,
    allowed: Collection[str] = ("float32",),
) -> Scalar:
    if type(value) is NkiTensor:
        return typed(column(core, value, data, role, rule), allowed, role, rule)
    return constant(value, role, rule)


def value_of(operand: Any) -> Any:
    """What a `Scalar` contributes to float32 arithmetic."""
    return operand.load() if isinstance(operand, Operand) else np.float32(operand or 0)


def member(value: Any, enumeration: type[Enum], role: str) -> str:
    """The name of an enumeration's member. AWS's kernels also pass a member's bare value."""
    if type(value) is enumeration:
        return value._name_
    problem = f"{role} must be a member of nisa.{enumeration.__name__}, not {value!r}"
    if value not in [item.value for item in enumeration]:
        raise violation("P5", problem)
    if current_core().strict:
        raise strict_violation("P5", problem)
    return enumeration(value).name


def pick_engine(value: Any, allowed: tuple[str, ...], rule: str, *operands: Any) -> Any:
    """The named engine; `unknown` means the first allowed."""
    name = member(value, Engines, "engine")
    if name == "unknown":
        name = allowed[0]
    elif name not in allowed:
        raise violation(rule, f"this runs on the {' or '.join(allowed)} engine, not on {name}")
    if name == "gpsimd" and any(isinstance(o, Operand) and o.space == "psum" for o in operands):
        raise violation(rule, "the GpSimd engine cannot reach PSUM")
    return name


def not_division(operator: Operator) -> None:
    if operator.name in ("divide", "mod", "fmod"):
        raise violation("I11", f"no engine has {operator}; multiply by nisa.reciprocal instead")


def alu_operator(
    core: Core, op: Any, rule: str, *, bitwise: bool = False, unary: bool = False
) -> Operator:
    operator = as_operator(op)
    not_division(operator)
    if (
        not operator.kind
        or (operator.kind == "bitwise" and not bitwise)
        or (operator.inputs == 1 and not unary)
    ):
        raise violation(rule, f"{operator} is not an operator of this instruction")
    if operator.generation > core.generation:
        core.require_generation(operator.generation, f"{operator} on this engine")
    return operator


def integers_only(rule: str, *operands: Operand) -> None:
    for operand in operands:
        typed(operand, dtypes.INTEGERS, "an operand of a bitwise operator", rule)
