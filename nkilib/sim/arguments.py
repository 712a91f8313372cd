"""The boundary of a launch: the caller's arrays become HBM tensors, and results arrays again."""

import copy
import warnings
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from nkilib._host.arrays import is_array, is_torch, to_numpy, to_torch
from nkilib.errors import ConfigError
from nkilib.sim import dtypes
from nkilib.sim.constants import MemoryRegion, NKIObject
from nkilib.sim.core import SMALL_ELEMENTS
from nkilib.sim.errors import Source, strict_violation, violation
from nkilib.sim.hbm import History
from nkilib.sim.launch import LaunchState
from nkilib.sim.operand import Operand
from nkilib.sim.reports import SimulationWarning
from nkilib.sim.storage import Storage
from nkilib.sim.tensor import NkiTensor
from nkilib.sim.trace import Buffer

GEN2_HBM_TENSOR_BYTES = 2**31


def hbm_storage(
    launch: LaunchState, size: int, dtype: str, name: str, source: Source | None = None
) -> Storage:
    if launch.target.generation == 2 and size > GEN2_HBM_TENSOR_BYTES:
        launch.report("M8", f"an HBM tensor of {size:,} bytes exceeds trn1's 2 GB", source)
    storage = Storage(Buffer("hbm", 1, size, None, name), dtype)
    storage.history = History(size)
    return storage


def wrap_array(
    launch: LaunchState, array: np.ndarray, name: str, source: Source | None
) -> NkiTensor:
    """A shared HBM tensor over the memory of `array`."""
    dtype = dtypes.name_of(array.dtype)
    if dtype is None:
        raise ConfigError(
            f"{name} has dtype {array.dtype}, which NeuronCores lack; "
            "convert it to a type of at most 32 bits, such as float32 or int32"
        )
    if array.size == 0:
        raise ConfigError(f"{name} has shape {array.shape}; a kernel cannot take an empty tensor")
    storage = hbm_storage(launch, array.nbytes, dtype, name, source)
    storage.argument, storage.complete = array, True
    bulk = array.size > SMALL_ELEMENTS and dtype not in dtypes.INT32
    storage.skipped = bulk and not launch.compute
    launch.shared_storages.append(storage)
    return NkiTensor(array.shape or (1,), dtype, storage, MemoryRegion.shared_hbm)


def map_leaves(value: Any, convert: Callable[[Any, str], Any], path: str = "") -> Any:
    """A copy of nested tuples, lists, dicts and NKI records, with `convert` applied to the rest."""
    if isinstance(value, tuple | list):
        items = [map_leaves(item, convert, f"{path}[{n}]") for n, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {
            key: map_leaves(item, convert, f"{path}.{key}" if path else str(key))
            for key, item in value.items()
        }
    if isinstance(value, NKIObject) and hasattr(value, "__dict__") and not isinstance(value, Enum):
        record = copy.copy(value)
        vars(record).update(map_leaves(vars(value), convert, path))
        return record
    return convert(value, path)


class Arguments:
    """One launch's arguments, by parameter name."""

    def __init__(
        self, launch: LaunchState, values: dict[str, Any], source: Source, copies: bool
    ) -> None:
        self._launch = launch
        self._source = source
        self._copies = copies  # work on copies, leaving the caller's arrays alone
        self._tensors: dict[int, tuple[Any, NkiTensor]] = {}  # by id of the caller's object
        for name, value in values.items():
            if launch.strict and isinstance(value, list):
                raise strict_violation("P5", f"argument {name} is a list; pass a tuple", source)
        self._values = map_leaves(values, self._bind)

    def _bind(self, value: Any, path: str) -> Any:
        if not is_array(value):
            return value
        if id(value) in self._tensors:
            tensor = self._tensors[id(value)][1]
            if self._launch.strict:
                raise strict_violation(
                    "O3", f"one tensor is passed as both {tensor.name} and {path}", self._source
                )
            return tensor
        array = to_numpy(value).copy() if self._copies else to_numpy(value)
        tensor = wrap_array(self._launch, array, path, self._source)
        self._tensors[id(value)] = (value, tensor)
        return tensor

    def for_core(self) -> dict[str, Any]:
        """The values, in containers of their own, since a kernel may modify a record."""
        return map_leaves(self._values, lambda value, _: value)

    def results(self, per_core: list[Any]) -> Any:
        """Check what the cores returned, finish in-place updates and convert the result."""
        returned = [_storages_in(result) for result in per_core]
        result = map_leaves(per_core[0], self._result)
        if returned[0] != returned[-1]:
            raise violation("O5", "the two cores return different tensors", self._source)
        if self._launch.target.generation == 2:
            self._check_no_shared_scratch(returned[0])
        for _, tensor in self._tensors.values():
            storage = tensor._storage
            if self._launch.strict and storage.touched and storage not in returned[0]:
                raise strict_violation(
                    "O2", f"{storage.label} is updated in place but not returned", self._source
                )
            if self._launch.compute:
                storage.write_back()
        if self._launch.compute:
            self._explain_nan(returned[0])
        return result

    def _explain_nan(self, returned: list[Storage]) -> None:
        """Name the input that is the likely cause of NaN in a new output."""
        outputs = [t for t in self._launch.shared_tensors.values() if t._storage in returned]
        if not any(t.dtype in dtypes.FLOATS and np.isnan(_array_of(t)).any() for t in outputs):
            return
        for _, tensor in self._tensors.values():
            # What a kernel updates, such as a cache, may hold anything where it is unused.
            if tensor.dtype in dtypes.FLOATS and not tensor._storage.touched:
                values = _array_of(tensor)
                # -inf is an ordinary logit: a mask, or a sink that takes no weight.
                found = np.argwhere(np.isnan(values) | (values == np.inf))
                if len(found):
                    message = (
                        f"the output has NaN, and {tensor.name} is not finite at "
                        f"{found[0].tolist()}; a matmul can spread that to other rows"
                    )
                    warning = SimulationWarning(f"{message} [rule S3]", "S3", self._source)
                    warnings.warn_explicit(warning, None, *self._source)
                    return

    def _check_no_shared_scratch(self, returned: list[Storage]) -> None:
        for storage, line in self._launch.allocated_at.items():
            if storage.touched and storage not in returned:
                self._launch.report(
                    "R17",
                    "on trn1 a tensor in nl.shared_hbm that is not returned does not compile; "
                    "put scratch in nl.private_hbm",
                    line,
                )

    def _result(self, value: Any, _: str) -> Any:
        if not isinstance(value, NkiTensor):
            return value
        storage, strict = value._storage, self._launch.strict
        if value.buffer is not MemoryRegion.shared_hbm or value.is_indirect():
            raise violation(
                "O1", f"the kernel returns {value}; outputs must be in nl.shared_hbm", self._source
            )
        if strict and storage.argument is not None and not storage.touched:
            raise strict_violation("O3", f"{storage.label} is returned unwritten", self._source)
        for original, tensor in self._tensors.values():
            if tensor._storage is storage and _same_view(tensor, value):
                return original
        if strict and not any(value is t for t in self._launch.shared_tensors.values()):
            raise strict_violation("O3", f"a view of {storage.label} is returned", self._source)
        if not self._launch.compute:
            return np.broadcast_to(np.zeros((), _numpy_type(value)), value.shape)
        array = _array_of(value)
        from_torch = any(is_torch(original) for original, _ in self._tensors.values())
        return to_torch(array) if from_torch else array


def _numpy_type(tensor: NkiTensor) -> Any:
    return bool if tensor.dtype == "bool" else dtypes.NUMPY_TYPES[tensor.dtype]


def _array_of(tensor: NkiTensor) -> np.ndarray:
    plain = tensor.view(f"uint{8 * dtypes.ITEMSIZE[tensor.dtype]}")
    return Operand(plain, plain.offset).bits().view(_numpy_type(tensor))


def _same_view(a: NkiTensor, b: NkiTensor) -> bool:
    return (a.shape, a.strides, a.offset, a.dtype) == (b.shape, b.strides, b.offset, b.dtype)


def _storages_in(result: Any) -> list[Storage]:
    leaves: list[Any] = []
    map_leaves(result, lambda value, _: leaves.append(value))
    return [leaf._storage for leaf in leaves if isinstance(leaf, NkiTensor)]
