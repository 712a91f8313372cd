"""Making tensors."""

import os
from math import prod
from typing import Any

import numpy as np

from nkilib.sim import dtypes, isa
from nkilib.sim.arguments import hbm_storage, wrap_array
from nkilib.sim.constants import PARTITIONS, PSUM, PSUM_BANK_BYTES, PSUM_BANKS, SBUF, MemoryRegion
from nkilib.sim.context import current_core
from nkilib.sim.core import Core
from nkilib.sim.errors import kernel_line, strict_violation, violation
from nkilib.sim.layout import Dims
from nkilib.sim.storage import NAN_BYTE, Storage
from nkilib.sim.tensor import NkiTensor, as_shape
from nkilib.sim.trace import Buffer, Space


def ndarray(
    shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "", address: Any = None
) -> NkiTensor:
    core = current_core()
    dims, dtype, name = as_shape(shape), dtypes.resolve(dtype), name or ""
    if name:
        core.claim_name(name)
    if buffer is SBUF or buffer is PSUM:
        return _tile(core, dims, dtype, buffer, name, address)
    if not isinstance(buffer, MemoryRegion):
        raise violation("P5", f"buffer must be nl.sbuf, nl.psum or an HBM kind, not {buffer!r}")
    if address is not None:
        raise violation("M6", "address= is only for SBUF and PSUM")
    launch, size = core.launch, prod(dims) * dtypes.ITEMSIZE[dtype]
    if buffer is MemoryRegion.private_hbm:
        return NkiTensor(dims, dtype, hbm_storage(launch, size, dtype, name), buffer)
    key = _shared_key(core, (name, dims, dtype))
    if key not in launch.shared_tensors:
        storage = hbm_storage(launch, size, dtype, name)
        launch.shared_storages.append(storage)
        launch.allocated_at[storage] = kernel_line()
        launch.shared_tensors[key] = NkiTensor(dims, dtype, storage, buffer)
    return launch.shared_tensors[key]


def _shared_key(core: Core, description: object) -> object:
    """The nth shared tensor of one description is the same tensor on both cores."""
    count = core.shared_allocations[description] = core.shared_allocations.get(description, 0) + 1
    return description, count


def _tile(core: Core, dims: Dims, dtype: str, region: Any, name: str, address: Any) -> NkiTensor:
    if len(dims) < 2:
        raise violation("M4", f"an on-chip tile needs partitions and a free dimension, not {dims}")
    if dims[0] > PARTITIONS:
        raise violation("M1", f"shape {dims} has {dims[0]} partitions; there are {PARTITIONS}")
    space: Space = "sbuf" if region is SBUF else "psum"
    capacity = core.target.sbuf_usable_bytes if region is SBUF else PSUM_BANKS * PSUM_BANK_BYTES
    size = prod(dims[1:]) * dtypes.ITEMSIZE[dtype]
    partition, byte = 0, 0
    if address is not None:
        if core.strict:
            raise strict_violation("M6", "leave address= out; sources disagree on its unit")
        partition, byte = address = tuple(address)
    if byte < 0 or byte + size > capacity or not 0 <= partition <= PARTITIONS - dims[0]:
        raise violation(
            "M1" if region is SBUF else "M2",
            f"{dtype} {list(dims)}{f' at {address}' if address else ''} needs {byte + size:,} "
            f"bytes per partition; {space.upper()} has {PARTITIONS} partitions of {capacity:,}",
        )
    if dtype == "float8_e4m3fn" and core.generation < 4:
        core.report("R9", "before trn3 a float8_e4m3fn tile does not compile; use nl.float8_e4m3")
    storage = Storage(Buffer(space, dims[0], size, address, name), dtype, core.scope)
    if address is not None:
        if space not in core.placed_memory:
            core.placed_memory[space] = np.full((PARTITIONS, capacity), NAN_BYTE, np.uint8)
        storage.place(core.placed_memory[space], partition, byte)
    return NkiTensor(dims, dtype, storage, region)


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    result = ndarray(shape, dtype, buffer, name)
    if result._on_chip:
        isa.memset(result, fill_value)
        return result
    if buffer is MemoryRegion.shared_hbm:
        current_core().report("T18", "this fails for nl.shared_hbm; fill a tile and dma_copy it")
    rows = result.reshape((-1, result.shape[-1]))
    source = full((min(PARTITIONS, rows.shape[0]), rows.shape[1]), fill_value, dtype)
    if current_core().rank == 0 or buffer is MemoryRegion.private_hbm:
        for start in range(0, rows.shape[0], PARTITIONS):
            count = min(PARTITIONS, rows.shape[0] - start)
            isa.dma_copy(rows[start : start + count], source[:count])
    if current_core().launch.cores > 1 and buffer is MemoryRegion.shared_hbm:
        isa.core_barrier(result, (0, 1))
    return result


def zeros(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def empty_like(x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    return ndarray(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def shared_constant(constant: Any) -> NkiTensor:
    array = np.load(constant) if isinstance(constant, str | os.PathLike) else np.array(constant)
    array.flags.writeable = False
    return wrap_array(current_core().launch, array, "a shared constant", None)


def shared_identity_matrix(n: int, dtype: Any = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    result = ndarray((n, n), dtype) if dst is None else dst
    identity = np.eye(n, dtype=dtypes.NUMPY_TYPES[result.dtype])
    isa.dma_copy(result, shared_constant(identity).view(result.dtype))
    return result
