"""`nki.language`."""

from types import FunctionType
from typing import Any

from nkilib.sim import dtypes
from nkilib.sim.constants import MemoryRegion, NKIObject
from nkilib.sim.language import allocation, maths, program
from nkilib.sim.operators import OPERATORS
from nkilib.sim.tensor import NkiTensor


def exports() -> dict[str, Any]:
    """The module's contents. Many of its names are Python built-ins, so they are not globals."""
    functions = {
        name: value
        for module in (allocation, maths, program)
        for name, value in vars(module).items()
        if isinstance(value, FunctionType)
        and value.__module__ == module.__name__
        and name[0] != "_"
    }
    return {
        **functions,
        **{name: maths.OperatorFunction.of(operator) for name, operator in OPERATORS.items()},
        **{"bool_" if name == "bool" else name: name for name in dtypes.NUMPY_TYPES},
        **MemoryRegion.__members__,
        "hbm": MemoryRegion.private_hbm,
        "affine_range": program.static_range,
        "sequential_range": program.static_range,
        "tile_size": program.tile_size,
        "DType": str,
        "MemoryRegion": MemoryRegion,
        "NKIObject": NKIObject,
        "NkiTensor": NkiTensor,
    }
