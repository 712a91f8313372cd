"""The per-partition reduction registers of the Vector and Scalar engines."""

from typing import Any

import numpy as np

from nkilib.sim.constants import PARTITIONS, reduce_cmd
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import violation
from nkilib.sim.isa import checks
from nkilib.sim.operand import Operand
from nkilib.sim.operators import Operator


class Reduction:
    """One instruction's use of its engine's registers."""

    __slots__ = ("_core", "_engine", "_lanes", "command", "operator", "result")

    def __init__(
        self,
        core: Core,
        engine: str,
        command: Any,
        operator: Operator | None,
        result: Any,
        data: Operand,
        rule: str,
    ) -> None:
        self._core, self._engine, self._lanes = core, engine, data.partitions
        self.command = checks.member(command, reduce_cmd, "reduce_cmd")
        self.operator = operator
        self.result = (
            None if result is None else checks.column(core, result, data, "reduce_res", rule)
        )
        if operator is None and self.command not in ("idle", "reset"):
            raise violation(rule, f"reduce_cmd.{self.command} needs a reduce_op")
        if self.command == "idle" and engine == "vector":
            core.accumulators.pop(engine, None)  # an idle Vector instruction may overwrite them
        continues = self.command == "reduce" or (self.command == "idle" and result is not None)
        if continues and engine not in core.accumulators:
            raise violation(
                rule,
                f"the {engine} engine's reduction registers hold no defined value; "
                "start with reduce_cmd.reset_reduce",
            )

    def writes(self, dst: Operand) -> tuple[Operand, ...]:
        return (dst,) if self.result is None else (dst, self.result)

    def start(self, initial: Any = None) -> np.ndarray | None:
        """The registers as the instruction finds or sets them; None if never computed."""
        if self.command in ("idle", "reduce"):
            held = self._core.accumulators.get(self._engine)
            return None if held is None else held[: self._lanes]
        if self.command == "load_reduce":
            first = checks.value_of(initial)
        else:
            first = (self.operator and self.operator.identity) or 0.0
        return np.full((self._lanes, 1), first, np.float32)

    def keep(self, registers: np.ndarray | None, negate: bool = False) -> None:
        if self.command != "idle":
            held = None
            if registers is not None:
                held = np.full((PARTITIONS, 1), np.nan, np.float32)
                held[: self._lanes] = registers
            self._core.accumulators[self._engine] = held
        if self.result is not None and registers is not None:
            self.result.store(-registers if negate else registers)
        elif self.result is not None:
            self.result.storage.skipped = True

    def finish(
        self, step: NkiInstruction, values: Any, initial: Any = None, negate: bool = False
    ) -> NkiInstruction:
        """Fold in the float32 results, before any rounding to dst, and read the registers out."""
        if self.command == "idle" and self.result is None:
            return step
        registers = self.start(initial) if step.computes else None
        if registers is not None and self.command not in ("idle", "reset"):
            assert self.operator is not None
            registers = self.operator.apply(registers, self.operator.reduce(values))
        self.keep(registers, negate)
        return step
