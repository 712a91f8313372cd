"""Registers, the target's version, and what the two cores of a launch do together."""

from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.context import current_core, running
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import kernel_line, violation
from nkilib.sim.isa import checks
from nkilib.sim.operand import Operand, static_operand
from nkilib.sim.registers import VirtualRegister
from nkilib.sim.trace import Instruction
from nkilib.targets import get_target

_GPSIMD_DMA_ELEMENTS = 256


def get_nc_version() -> constants.nc_version:
    core = running.get()
    return constants.nc_version((core.target if core else get_target()).generation)


def get_nc_sub_version() -> int:
    return 0


def _register(value: Any, role: str) -> VirtualRegister:
    if not isinstance(value, VirtualRegister):
        raise violation("I21", f"{role} must come from register_alloc, not be {value!r}")
    return value


def _element(view: Any, role: str) -> Operand:
    if checks.tensor(view, role).size != 1 or view.buffer is constants.PSUM or view.is_indirect():
        raise violation("I21", f"{role} must be one fixed element of SBUF or HBM, not {view}")
    return checks.typed(static_operand(view), dtypes.INTEGERS, role, "I21")


def _assign(core: Core, name: str, dst: VirtualRegister, value: int, src: Any) -> NkiInstruction:
    dst._value = value
    if isinstance(src, Operand):
        dst._from_fraction = src.storage.from_fraction
    else:
        dst._from_fraction = isinstance(src, VirtualRegister) and src._from_fraction
    step = core.issue(name, "sync", (), (src,))
    core.instructions[-1].writes = (dst._access,)
    return step


def register_alloc(x: int | None = None) -> VirtualRegister:
    register = VirtualRegister()
    if x is not None:
        register_move(register, checks.integer(x, "x", "I21"))
    return register


def register_move(dst: Any, src: Any) -> NkiInstruction:
    value = src._read() if isinstance(src, VirtualRegister) else checks.integer(src, "src", "I21")
    return _assign(current_core(), "register_move", _register(dst, "dst"), value, src)


def register_load(dst: Any, src: Any) -> NkiInstruction:
    core = current_core()
    source = _element(src, "src")
    value = int(core.values_of(source)[0, 0])
    return _assign(core, "register_load", _register(dst, "dst"), value, source)


def register_store(dst: Any, src: Any) -> NkiInstruction:
    result, value = _element(dst, "dst"), _register(src, "src")._read()
    step = current_core().issue("register_store", "sync", (result,), (src,))
    if step.computes:
        result.store_integers(np.array([value]))
    return step


def _require_two_cores(core: Core, what: str) -> None:
    core.require_generation(3, what)
    if core.launch.cores != 2:
        raise violation("I20", f"{what} needs a launch on two cores, kernel[2]")


def core_barrier(
    data: Any, cores: Any, engine: Any = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    _require_two_cores(core, "core_barrier")
    if checks.tensor(data, "data").buffer is not constants.MemoryRegion.shared_hbm:
        raise violation("I20", f"data must be in nl.shared_hbm, not {data}")
    if not isinstance(cores, tuple | list) or tuple(cores) != (0, 1):
        raise violation("I20", f"cores must be (0, 1), not {cores!r}")
    unit = checks.pick_engine(engine, ("gpsimd", "sync", "vector", "scalar", "tensor"), "I20")
    storage, launch = data._storage, core.launch
    access = (Operand(data._derive(data.shape, data.strides, data.offset), data.offset).access,)
    core.instructions.append(
        Instruction("core_barrier", "sync", access, access, kernel_line(), {"engine": unit})
    )
    if name:
        core.claim_name(name)
    arrives_last = bool(launch.mailboxes[core.rank, "barrier"])
    position = len(core.instructions) - 1
    launch.send(1 - core.rank, "barrier", (storage, position))
    other, partner = launch.receive(core.rank, "barrier", "core_barrier")
    core.program.partners[position] = partner
    if other is not storage:
        raise violation("I20", f"the cores meet on {storage.label} and on {other.label}")
    if arrives_last:
        launch.order(storage)
    return NkiInstruction(core.scope, position=position)


def sendrecv(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: Any = constants.dma_engine.dma,
    name: str | None = None,
) -> NkiInstruction:
    core = current_core()
    _require_two_cores(core, "sendrecv")
    for role, view in (("src", src), ("dst", dst)):
        if checks.tensor(view, role).buffer is not constants.SBUF or view.is_indirect():
            raise violation("I20", f"{role} must be an SBUF tile at a fixed address, not {view}")
    source, result = static_operand(src), static_operand(dst)
    checks.same_size("I20", source, checks.typed(result, (source.dtype,), "dst", "I20"))
    if send_to_rank not in (0, 1) or recv_from_rank not in (0, 1):
        raise violation("I20", f"ranks are 0 and 1, not {send_to_rank} and {recv_from_rank}")
    via = checks.member(dma_engine, constants.dma_engine, "dma_engine")
    if via == "gpsimd_dma" and source.free > _GPSIMD_DMA_ELEMENTS:
        raise violation("I20", f"gpsimd_dma moves at most 256 elements per partition: {source}")
    if via == "gpsimd_dma":
        core.report("R7", "sendrecv on GpSimd's DMA has hung; leave dma_engine at its default")
    detail = {
        "send_to_rank": send_to_rank,
        "recv_from_rank": recv_from_rank,
        "pipe_id": checks.integer(pipe_id, "pipe_id", "I20"),
        "dma_engine": via,
    }
    step = core.issue("sendrecv", "dma", (result,), (source,), detail, name)
    sent = (source.dtype, source.partitions, source.free)
    bits = source.bits().copy() if step.computes else None
    core.launch.send(send_to_rank, (core.rank, pipe_id), (sent, bits, step._position))
    received, bits, partner = core.launch.receive(core.rank, (recv_from_rank, pipe_id), "sendrecv")
    core.launch.has_exchanged = True
    if recv_from_rank != core.rank:
        core.program.partners[step._position] = partner
    if received != sent:
        raise violation("I20", f"dst is {result}, but the other core sends {received}")
    if bits is None:
        result.storage.skipped = True
    else:
        result.store_bits(bits)
    return step
