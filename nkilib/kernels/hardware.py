"""Sizes of the NeuronCore, and the tile allocators that every stage uses."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

TILE = 128  # partitions, and the side of the Tensor engine's array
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


def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one of `parts` runs that split `count` items, longest first."""
    return ceil_div(count * part, parts), ceil_div(count * (part + 1), parts)


def sbuf(shape: tuple[int, ...], dtype: Any) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def psum(shape: tuple[int, ...]) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=nl.float32, buffer=nl.psum)
