"""`nki.language`'s experimental functions, each of which returns a new tile.

AWS does not document how they are lowered. Each is traced as the nearest `nki.isa` instruction.
"""

import builtins
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import prod as product
from typing import Any

import numpy as np

from nkilib._backend.nki_versions import STABLE_SINCE
from nkilib.sim import dtypes, isa
from nkilib.sim.constants import PSUM, PSUM_BANK_BYTES, SBUF, engine
from nkilib.sim.context import current_core
from nkilib.sim.core import Core
from nkilib.sim.errors import strict_violation, unsupported, violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.random import fill_uniform
from nkilib.sim.isa.reduce import reduced_axes
from nkilib.sim.language.allocation import full, ndarray
from nkilib.sim.operand import Operand
from nkilib.sim.operators import OPERATORS, Operator
from nkilib.sim.tensor import NkiTensor, as_shape

_BANK_ELEMENTS = PSUM_BANK_BYTES // 4


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OperatorFunction(Operator):
    """`nl.add` and its like: a token for instructions, and a function on tiles when called."""

    operator: Operator

    @classmethod
    def of(cls, operator: Operator) -> "OperatorFunction":
        return cls(**vars(operator), operator=operator)

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        inputs = [inspect.Parameter(name, kind) for name in ("x", "y")[: self.inputs]]
        return inspect.Signature([*inputs, inspect.Parameter("dtype", kind, default=None)])

    def __call__(self, *args: Any, **kwargs: Any) -> NkiTensor:
        if self.inputs == 2:
            return _binary(self.operator, *args, **kwargs)
        return _unary(self.operator, *args, **kwargs)


def _experimental() -> Core:
    core = current_core()
    if core.strict:
        raise strict_violation("P8", "nki.language's maths is experimental; use nki.isa")
    return core


def _evaluate(
    instruction: str, function: Callable[..., Any], shape: Any, dtype: Any, *inputs: Any
) -> NkiTensor:
    """A new SBUF tile holding `function` of the inputs, which it gets as float32 in their shape."""
    core = _experimental()
    operands = [
        checks.tile(core, x, "an input", "P8")
        if isinstance(x, NkiTensor)
        else checks.constant(x, "an input", "P8")
        for x in inputs
    ]
    tiles = [operand for operand in operands if isinstance(operand, Operand)]
    result = ndarray(shape, dtype or tiles[0].dtype)
    target = checks.tile(core, result, "the result", "P8")
    unit: Any = "scalar" if instruction == "activation" else "vector"
    if core.issue(instruction, unit, (target,), tiles).computes:
        values = [
            o.load().reshape(o.shape) if isinstance(o, Operand) else np.float32(o) for o in operands
        ]
        target.store(np.broadcast_to(function(*values), result.shape))
    return result


def _copy(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_copy(result, x, engine.vector)
    return result


def _unary(operator: Operator, x: Any, dtype: Any = None) -> NkiTensor:
    if operator.name in ("average", "bypass", "prelu"):
        raise violation("S1", f"{operator} is only an `op` of nki.isa instructions")
    shape, version = checks.tensor(x, "x").shape, current_core().launch.version
    if operator.name == "copy":
        if version < STABLE_SINCE["nki.language.copy"]:
            core = _experimental()
            if x.buffer is PSUM or x.dtype in dtypes.INT32:
                core.report("R15", f"NKI {version}'s nl.copy rounds integers and cannot read PSUM")
        return _copy(x, dtype)
    core = _experimental()
    if operator.name == "rsqrt" and x.buffer is PSUM:
        core.report("R15", "nl.rsqrt cannot read PSUM; use nisa.activation")
    if operator.kind == "bitwise":
        result = ndarray(shape, dtype or x.dtype)
        isa.tensor_scalar(result, x, operator, None)
        return result
    return _evaluate("activation", operator.apply, shape, dtype, x)


def _binary(operator: Operator, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    checks.not_division(operator)
    core = _experimental()
    core.require_generation(operator.generation, repr(operator))
    if operator.name == "power" and not isinstance(y, NkiTensor):
        core.report("R15", "nl.power needs a tile for its exponent")
    tiles = sorted((t for t in (x, y) if isinstance(t, NkiTensor)), key=lambda t: -t.size)
    if not tiles:
        raise violation("P8", f"{operator} needs at least one tile")
    wide, narrow = tiles[0], tiles[-1]
    if narrow.shape not in (wide.shape, (wide.shape[0], *[1] * (wide.ndim - 1))):
        raise violation("P8", f"{operator} does not broadcast {narrow.shape} to {wide.shape}")
    if narrow.shape != wide.shape and operator.name not in ("abs_max", "abs_min"):
        core.report("R15", f"{operator} does not broadcast; use nisa.tensor_scalar")
    both = len(tiles) == 2 and narrow.shape == wide.shape
    exact = both and operator.kind and {x.dtype, y.dtype} <= dtypes.INT32
    if operator.kind == "bitwise" or exact:
        result = ndarray(wide.shape, dtype or wide.dtype)
        if both:
            isa.tensor_tensor(result, x, y, operator)
        else:
            isa.tensor_scalar(result, wide, operator, y if wide is x else x, wide is not x)
        return result
    instruction = "tensor_tensor" if both else "tensor_scalar"
    return _evaluate(instruction, operator.apply, wide.shape, dtype or wide.dtype, x, y)


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    rank = checks.tensor(x, "x").ndim
    named = [n % rank for n in axis] if isinstance(axis, list | tuple) else [axis % rank]
    return tuple(range(reduced_axes(x.shape, named), rank))


def _reduce(function: Any, x: Any, axis: Any, dtype: Any, keepdims: bool) -> NkiTensor:
    axes = _axes(x, axis)
    kept = x.shape[: axes[0]]
    shape = kept + (1,) * (len(axes) if keepdims else len(kept) == 1)
    return _evaluate("tensor_reduce", lambda v: function(v, axes).reshape(shape), shape, dtype, x)


def _reducer(name: str, operator: str | None = None) -> Callable[..., NkiTensor]:
    def _reduction(x: Any, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
        return _reduce(getattr(np, name), x, axis, dtype, keepdims or name == "var")

    _reduction.__name__ = name
    vars(_reduction)["operator"] = OPERATORS.get(operator or "")  # lets it serve as an `op`
    return _reduction


sum = _reducer("sum", "add")
prod = _reducer("prod", "multiply")
max = _reducer("max", "maximum")
min = _reducer("min", "minimum")
mean = _reducer("mean")
var = _reducer("var")


def all(x: Any, axis: Any, dtype: Any = None) -> NkiTensor:
    return _reduce(np.all, x, axis, dtype, False)


def softmax(x: Any, axis: Any = -1, dtype: Any = None) -> NkiTensor:
    axes = _axes(x, axis)

    def function(values: np.ndarray) -> np.ndarray:
        weights = np.exp(values - values.max(axes, keepdims=True))
        return weights / weights.sum(axes, keepdims=True)

    return _evaluate("activation", function, x.shape, dtype, x)


def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: int,
    epsilon: float = 1e-06,
    dtype: Any = None,
    compute_dtype: Any = None,
) -> NkiTensor:
    axes = _axes(x, axis)
    if compute_dtype not in (None, "float32"):
        raise unsupported(f"compute_dtype={compute_dtype}")

    def function(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return values * weights / np.sqrt((values**2).sum(axes, keepdims=True) / n + epsilon)

    return _evaluate("tensor_tensor", function, x.shape, dtype, x, w)


def where(condition: Any, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    tiles = [t for t in (x, y, checks.tensor(condition, "condition")) if isinstance(t, NkiTensor)]
    if not builtins.all(t.shape == condition.shape for t in tiles):
        raise violation("P8", "condition, x and y must have one shape")
    dtype = dtype or tiles[0].dtype
    return _evaluate("tensor_copy_predicated", np.where, condition.shape, dtype, condition, x, y)


def broadcast_to(x: Any, shape: Any, dtype: Any = None) -> NkiTensor:
    old, new = checks.tensor(x, "x").shape, as_shape(shape)
    if len(old) != len(new) or any(a not in (1, b) for a, b in zip(old, new, strict=True)):
        raise violation("P8", f"{old} cannot be broadcast to {new}")
    if old == new and dtype in (None, x.dtype):
        return x
    if old[0] == new[0] or x.dtype not in dtypes.FLOATS - {"float8_e4m3fn"}:
        return _evaluate("tensor_copy", np.asarray, new, dtype, x)
    # As AWS's Mamba tutorial describes, the Tensor engine spreads a row over partitions.
    _experimental()
    row = broadcast_to(x, (1, *new[1:]))
    if row.buffer is not SBUF or not row.is_contiguous() or row.offset >= row.strides[0]:
        row = _copy(row)
    result, ones = ndarray(new, dtype or x.dtype), full((1, new[0]), 1, x.dtype)
    source, target = row.reshape((1, -1)), result.reshape((new[0], -1))
    for start in range(0, row.size, _BANK_ELEMENTS):
        columns = slice(start, builtins.min(start + _BANK_ELEMENTS, row.size))
        spread = ndarray(target[:, columns].shape, "float32", PSUM)
        isa.nc_matmul(spread, ones, source[:, columns], True)
        isa.activation(target[:, columns], OPERATORS["copy"], spread)
    return result


def expand_dims(x: Any, axis: int) -> NkiTensor:
    return checks.tensor(x, "x").expand_dim(axis)


def _converted(x: NkiTensor, dtype: Any) -> NkiTensor:
    return x if dtype in (None, x.dtype) else _copy(x, dtype)


def transpose(x: Any, dtype: Any = None) -> NkiTensor:
    core, produced = _experimental(), checks.tensor(x, "x").dtype
    if core.generation == 2 and produced != "float32":
        core.report("R15", f"its PSUM tile would be {produced}, and trn1 writes only float32")
        produced = "float32"
    result = ndarray((product(x.shape[1:]), x.shape[0]), produced, PSUM)
    isa.nc_transpose(result, x)
    return _converted(result, dtype or x.dtype)


def matmul(x: Any, y: Any, transpose_x: bool = False) -> NkiTensor:
    core = _experimental()
    if checks.tensor(x, "x").dtype != "float32" and core.generation < 4:
        core.report("R15", f"its PSUM tile would be {x.dtype}, not float32; use nisa.nc_matmul")
    if not transpose_x:
        core.report("R15", "nl.matmul needs transpose_x=True")
        x = _copy(transpose(x))
    result = ndarray((product(x.shape[1:]), *y.shape[1:]), "float32", PSUM)
    isa.nc_matmul(result, x, y)
    return result


def gather_flattened(data: Any, indices: Any, axis: int = 0, dtype: Any = None) -> NkiTensor:
    _experimental()
    if axis != 0:
        raise unsupported(f"axis={axis}")
    result = ndarray(indices.shape, data.dtype)
    isa.nc_n_gather(result, data, indices)
    return _converted(result, dtype)


def dropout(x: Any, rate: Any, dtype: Any = None) -> NkiTensor:
    _experimental()
    result = ndarray(x.shape, x.dtype)
    isa.dropout(result, x, rate)
    return _converted(result, dtype)


def rand(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    result = ndarray(shape, dtype, buffer, name)
    fill_uniform(_experimental(), result, 0.0, 1.0, None)
    return result


def random_seed(seed: Any) -> None:
    isa.set_rng_seed(seed)
    core = current_core()
    if core.generation < 4:
        core.report("R15", "before trn3 this may have no effect on nl.rand")


def load(src: Any, dtype: Any = None) -> NkiTensor:
    if checks.tensor(src, "src")._on_chip:
        raise violation("D1", f"src must be in HBM, not {src}")
    rows = src if src.ndim > 1 else src.expand_dim(1)
    result = ndarray(rows.shape, dtype or src.dtype)
    isa.dma_copy(result, rows)
    return result


def load_transpose2d(src: Any, dtype: Any = None) -> NkiTensor:
    core = current_core()
    if core.generation == 2 and checks.tensor(src, "src")._storage.argument is None:
        core.report("T9", "on trn1 this has failed for tensors that the kernel made")
    return load(checks.tensor(src, "src").permute((1, 0)), dtype)


def store(dst: Any, value: Any) -> None:
    if checks.tensor(dst, "dst")._on_chip:
        raise violation("D1", f"dst must be in HBM, not {dst}")
    isa.dma_copy(dst, value)


def _assign(dst: NkiTensor, value: Any) -> None:
    """`tensor[key] = value`."""
    if not isinstance(value, NkiTensor):
        if dst._on_chip:
            isa.memset(dst, value)
            return
        value = full((dst.shape[0], product(dst.shape[1:])), value, dst.dtype)
    (isa.tensor_copy if dst._on_chip and value._on_chip else isa.dma_copy)(dst, value)
