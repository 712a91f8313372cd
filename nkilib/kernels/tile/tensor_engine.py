"""Single matmuls, in the forms that every chip compiles."""

import nki.isa as nisa

from nkilib.kernels.tile.elementwise import full
from nkilib.kernels.tile.hardware import HALF_TILE, TILE, is_gen2
from nkilib.kernels.tile.types import Tensor


def _full_height(tile: Tensor) -> Tensor:
    padded = full((TILE,) + tuple(tile.shape[1:]), 0.0, tile.dtype)
    nisa.tensor_copy(dst=padded[: tile.shape[0]], src=tile, engine=nisa.engine.vector)
    return padded


def least_columns(depth: int) -> int:
    """How wide a stationary operand of this depth must be for `matmul` not to copy it."""
    return HALF_TILE if is_gen2() and depth <= HALF_TILE else 0


def matmul(dst: Tensor, stationary: Tensor, moving: Tensor) -> None:
    """dst += stationary.T @ moving, where a fresh `dst` counts as 0 (rule R1).

    trn1 cannot compile a stationary that is small both ways (rule R18), so rows of zeros are added.
    """
    depth = stationary.shape[0]
    if stationary.size < depth * least_columns(depth):
        stationary = _full_height(stationary)
        moving = _full_height(moving)
    nisa.nc_matmul(dst=dst, stationary=stationary, moving=moving)


def double_row_matmul(dst: Tensor, stationary: Tensor, moving: Tensor) -> None:
    """As `matmul`, for two slices of FP8 at once, each [depth, 2, n]. From trn2 on."""
    mode = nisa.matmul_perf_mode.double_row
    nisa.nc_matmul(dst=dst, stationary=stationary, moving=moving, perf_mode=mode)


def half_array_matmul(dst: Tensor, stationary: Tensor, moving: Tensor, first: int) -> None:
    """As `matmul`, in the 64 rows of the array from `first` on. The two halves run at once.

    Both operands start at that partition, and the stationary is 128 wide (rule R10).
    """
    nisa.nc_matmul(
        dst=dst,
        stationary=stationary,
        moving=moving,
        tile_position=(first, 0),
        tile_size=(HALF_TILE, TILE),
    )
