"""The MX instructions of trn3, which can be imported but not run."""

from typing import Any, NoReturn

from nkilib.sim.context import current_core
from nkilib.sim.errors import unsupported


def _refuse(instruction: str) -> NoReturn:
    current_core().require_generation(4, instruction)
    raise unsupported(instruction)


def nc_matmul_mx(
    dst: Any,
    stationary: Any,
    moving: Any,
    stationary_scale: Any,
    moving_scale: Any,
    tile_position: Any = None,
    tile_size: Any = None,
    accumulate: bool | None = None,
    name: str | None = None,
) -> NoReturn:
    _refuse("nc_matmul_mx")


def quantize_mx(dst: Any, src: Any, dst_scale: Any, name: str | None = None) -> NoReturn:
    _refuse("quantize_mx")
