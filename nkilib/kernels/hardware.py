"""Sizes of the NeuronCore, and the tile allocators that every stage uses."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

TILE = 128  # partitions, and the side of the Tensor engine's array
HALF_TILE = TILE // 2
BANK = 512  # fp32 elements per partition in one PSUM bank
MAX_INSTRUCTIONS = 5000000  # the compiler's limit for one graph
TRANSPOSE_IDENTITY_BYTES = 520  # the compiler keeps this tile in SBUF for nc_transpose


def is_gen2() -> bool:
    """Whether the target is trn1 or inf2."""
    return nisa.get_nc_version() == nisa.nc_version.gen2


def is_gen4() -> bool:
    """Whether the target is trn3."""
    return nisa.get_nc_version() == nisa.nc_version.gen4


def sbuf_budget() -> int:
    """Bytes per partition that a kernel's tiles may take."""
    return nl.tile_size.sbuf_fmax_bytes - TRANSPOSE_IDENTITY_BYTES


def core_count() -> int:
    return nl.num_programs(0) if nl.program_ndim() > 0 else 1


def core_index() -> int:
    return nl.program_id(0) if nl.program_ndim() > 0 else 0


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def index_dtype() -> Any:
    """The type of a gather's or scatter's indices that is known to have run on this chip."""
    return nl.int32 if is_gen2() else nl.uint32


def indexed_rows(count: int) -> int:
    """The partitions that a gather or scatter of `count` rows covers: 1 or sixteens (rule R12)."""
    return 1 if count == 1 else ceil_div(count, 16) * 16


def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one of `parts` runs that split `count` items, longest first."""
    return ceil_div(count * part, parts), ceil_div(count * (part + 1), parts)


def sbuf(shape: tuple[int, ...], dtype: Any) -> nl.NkiTensor:
    """A tile at partition 0. The compiler could put a half-height one anywhere (rule R8)."""
    if shape[0] > HALF_TILE:
        return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)
    return nl.ndarray((TILE,) + tuple(shape[1:]), dtype=dtype, buffer=nl.sbuf)[: shape[0]]


def _full_height(tile: nl.NkiTensor) -> nl.NkiTensor:
    padded = sbuf((TILE,) + tuple(tile.shape[1:]), tile.dtype)
    nisa.memset(dst=padded, value=0.0, engine=nisa.engine.vector)
    nisa.tensor_copy(dst=padded[: tile.shape[0]], src=tile, engine=nisa.engine.vector)
    return padded


def matmul(dst: nl.NkiTensor, stationary: nl.NkiTensor, moving: nl.NkiTensor) -> None:
    """dst += stationary.T @ moving, where a fresh `dst` counts as 0.

    trn1 cannot compile a stationary that is small both ways, so rows of zeros are added.
    """
    depth = stationary.shape[0]
    if is_gen2() and depth <= HALF_TILE and stationary.size < depth * HALF_TILE:
        stationary = _full_height(stationary)
        moving = _full_height(moving)
    nisa.nc_matmul(dst=dst, stationary=stationary, moving=moving)


def psum(shape: tuple[int, ...], dtype: Any = nl.float32) -> nl.NkiTensor:
    """A tile in whole banks of its own.

    It holds one accumulation group, or the results of single matmuls, and is not reused (rule R1).
    """
    size = 1
    for count in shape[1:]:
        size *= count
    per_bank = 2 * BANK if dtype in (nl.bfloat16, nl.float16) else BANK
    banks = nl.ndarray((TILE, ceil_div(size, per_bank) * per_bank), dtype=dtype, buffer=nl.psum)
    tile = banks[: shape[0], :size]
    return tile if len(shape) == 2 else tile.reshape_dim(1, tuple(shape[1:]))
