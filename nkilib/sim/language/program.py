"""Loops, the launch grid, and the sizes of the target."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nkilib.sim import constants, dtypes
from nkilib.sim.constants import PSUM, SBUF, MemoryRegion, NKIObject
from nkilib.sim.context import current_core, running
from nkilib.sim.core import Core
from nkilib.sim.errors import kernel_line, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.reduce import BN_STATS_FMAX
from nkilib.sim.operand import static_operand
from nkilib.sim.registers import VirtualRegister
from nkilib.sim.slicing import DynamicSlice
from nkilib.sim.tensor import NkiTensor
from nkilib.targets import Target, get_target


def is_sbuf(buffer: Any) -> bool:
    return buffer is SBUF


def is_psum(buffer: Any) -> bool:
    return buffer is PSUM


def is_on_chip(buffer: Any) -> bool:
    return buffer is SBUF or buffer is PSUM


def is_hbm(buffer: Any) -> bool:
    return buffer is MemoryRegion.private_hbm or buffer is MemoryRegion.shared_hbm


def ds(start: Any, size: int) -> slice | DynamicSlice:
    if type(start) in (NkiTensor, VirtualRegister):
        return DynamicSlice(start, size)
    if start < 0:
        raise violation("M9", f"nl.ds starts at {start}, before the tensor")
    return slice(start, start + size)


def _check_axis(axis: Any) -> None:
    if axis not in (0, None, (0,), [0]):
        raise violation("O4", f"the launch grid has only axis 0, not {axis!r}")


def program_id(axis: int = 0) -> int:
    _check_axis(axis)
    return current_core().rank


def num_programs(axes: Any = 0) -> int:
    _check_axis(axes)
    return current_core().launch.cores


def program_ndim() -> int:
    return 1


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


def _bound(value: Any) -> int:
    if isinstance(value, VirtualRegister):
        return value._read()
    return checks.integer(value, "a loop bound that is not a register", "I22")


def _iterations(core: Core, more: Callable[[int], bool], reads: list[Any]) -> Iterator[int]:
    """Runs the frame of a dynamic loop for as long as `more(trips so far)` holds."""
    if core.scope is not None:
        raise violation("I22", "dynamic loops cannot be nested")
    if core.in_no_reorder:
        raise violation("I22", "a dynamic loop cannot be inside nl.no_reorder()")
    source, trips = kernel_line(), 0
    try:
        while more(trips):
            core.issue("loop_iteration", "sync", (), reads)
            core.scope = object()
            yield trips
            trips += 1
    finally:
        core.scope = None
    core.trip_counts.append((trips, source))
    if trips < 2 and core.generation == 2:
        core.report("T7", f"on trn1 a dynamic loop of {trips} trips has given NaN")


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    current_core().require_api("nki.language.dynamic_range")
    return _counted([0, start] if stop is None else [start, stop], step)


def _counted(bounds: list[Any], step: int) -> Iterator[VirtualRegister]:
    if not isinstance(step, int) or step < 1:
        raise violation("I22", f"step must be a positive compile-time integer, not {step!r}")
    values = range(_bound(bounds[0]), _bound(bounds[1]), step)
    for trip in _iterations(current_core(), lambda trips: trips < len(values), bounds):
        yield VirtualRegister(values[trip])


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any], Any], step: int = 1) -> None:
    current_core().require_api("nki.language.fori_loop")
    for index in _counted([lower, upper], step):
        if body_fun(index) is not None:
            raise violation("I22", "the body must return nothing; keep state in SBUF or HBM")


def while_loop(init: Any, body_fun: Callable[[Any], Any]) -> None:
    current_core().require_api("nki.language.while_loop")
    condition = [init]

    def holds(_: int) -> bool:
        if not isinstance(condition[0], VirtualRegister):
            raise violation("I22", f"the condition must be a register, not {condition[0]!r}")
        return condition[0]._read() != 0

    for _ in _iterations(current_core(), holds, condition):
        condition[0] = body_fun(VirtualRegister(condition[0]._read()))


@contextmanager
def no_reorder() -> Iterator[None]:
    core = current_core()
    outer, core.in_no_reorder = core.in_no_reorder, True
    try:
        yield
    finally:
        core.in_no_reorder = outer


def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    if checks.tensor(tensor, "tensor").buffer is PSUM or tensor.is_indirect():
        raise violation("S1", f"only SBUF or HBM at a fixed address can be printed, not {tensor}")
    if current_core().launch.compute:
        print(print_prefix, static_operand(tensor).bits().view(dtypes.NUMPY_TYPES[tensor.dtype]))


class _TileSize(NKIObject):
    pmax = gemm_stationary_fmax = constants.PARTITIONS
    psum_bank_fmax_bytes = constants.PSUM_BANK_BYTES
    psum_fmax = psum_bank_fmax = gemm_moving_fmax = constants.PSUM_BANK_BYTES // 4
    psum_num_banks = constants.PSUM_BANKS
    bn_stats_fmax = BN_STATS_FMAX
    psum_min_align = 4
    sbuf_min_align = 1

    @property
    def _target(self) -> Target:
        core = running.get()
        return core.target if core else get_target()

    @property
    def sbuf_size_bytes(self) -> int:
        return self._target.sbuf_bytes * self.pmax

    @property
    def sbuf_fmax_bytes(self) -> int:
        return self._target.sbuf_usable_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    total_available_sbuf_size = sbuf_fmax_bytes


tile_size = _TileSize()
