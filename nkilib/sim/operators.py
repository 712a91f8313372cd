"""The operators that instructions take as `op`, with their float32 definitions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkilib.sim.errors import violation

_BOOL = np.dtype(bool)


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """What `nl.add` and its like mean to an instruction."""

    name: str
    function: Callable[..., np.ndarray]
    inputs: int = 1
    kind: str = ""  # "arithmetic" or "bitwise" if the ALUs have it
    is_activation: bool = False
    identity: float | None = None  # set if it can reduce
    generation: int = 2  # the first whose ALUs have it
    domain: tuple[float, float] | None = None  # of the Scalar engine's approximation

    def __repr__(self) -> str:
        return f"nl.{self.name}"

    def apply(self, left: Any, right: Any = None, reverse: bool = False) -> np.ndarray:
        if self.inputs == 1:
            result = self.function(left)
        else:
            result = self.function(right, left) if reverse else self.function(left, right)
        return result.astype(np.float32) if result.dtype is _BOOL else result

    def reduce(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        if isinstance(self.function, np.ufunc):
            return self.function.reduce(values, axis=axis, keepdims=True)
        first, *rest = np.split(values, values.shape[axis], axis)
        for item in rest:
            first = self.function(first, item)
        return first


def _erf(x: np.ndarray) -> np.ndarray:
    return np.frompyfunc(math.erf, 1, 1)(x).astype(np.float32)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, np.float32(0))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + _erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


def _binary(name: str, function: Any, identity: float | None = None, **more: Any) -> Operator:
    return Operator(name, function, 2, more.pop("kind", "arithmetic"), identity=identity, **more)


def _activation(name: str, function: Any, **more: Any) -> Operator:
    return Operator(name, function, is_activation=True, **more)


_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ALL = [
    _binary("add", np.add, 0.0),
    _binary("subtract", np.subtract, 0.0),
    _binary("multiply", np.multiply, 1.0),
    _binary("maximum", np.maximum, -math.inf),
    _binary("minimum", np.minimum, math.inf),
    _binary("power", np.power),
    _binary("abs_max", lambda x, y: np.where(abs(x) > abs(y), x, y), generation=4),
    _binary("abs_min", lambda x, y: np.where(abs(x) < abs(y), x, y), generation=4),
    *(_binary(name, getattr(np, name)) for name in _COMPARISONS),
    _binary("logical_and", np.logical_and, 1.0),
    _binary("logical_or", np.logical_or, 0.0),
    _binary("logical_xor", np.logical_xor, 0.0),
    _binary("bitwise_and", np.bitwise_and, -1, kind="bitwise"),
    _binary("bitwise_or", np.bitwise_or, 0, kind="bitwise"),
    _binary("bitwise_xor", np.bitwise_xor, 0, kind="bitwise"),
    _binary("left_shift", np.left_shift, kind="bitwise"),
    _binary("right_shift", np.right_shift, kind="bitwise"),
    Operator("invert", np.invert, kind="bitwise"),
    Operator("bypass", np.asarray, kind="arithmetic"),
    _activation("abs", np.abs, kind="arithmetic"),
    _activation("square", np.square, kind="arithmetic", generation=4),
    _activation("relu", lambda x: np.maximum(x, 0), kind="arithmetic", generation=4),
    _activation("rsqrt", lambda x: 1 / np.sqrt(x), kind="arithmetic", domain=(2.0**-87, 2.0**97)),
    _activation("reciprocal", np.reciprocal, kind="arithmetic", domain=(2.0**-42, 2.0**42)),
    _activation("copy", np.asarray),
    _activation("exp", np.exp),
    _activation("log", np.log, domain=(2.0**-64, 2.0**64)),
    _activation("sqrt", np.sqrt, domain=(2.0**-116, 2.0**118)),
    _activation("sin", np.sin, domain=(-math.pi, math.pi)),
    _activation("arctan", np.arctan, domain=(-math.pi / 2, math.pi / 2)),
    _activation("sign", np.sign),
    _activation("tanh", np.tanh),
    _activation("sigmoid", _sigmoid),
    _activation("prelu", lambda x: np.maximum(x, 0)),  # activate2 supplies the slope
    _activation("gelu", lambda x: x * _normal_cdf(x)),
    _activation("gelu_dx", lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.tau**0.5),
    _activation("gelu_apprx_tanh", _gelu_tanh),
    _activation("gelu_apprx_sigmoid", lambda x: x * _sigmoid(1.702 * x)),
    _activation("gelu_apprx_sigmoid_dx", lambda x: _silu_dx(1.702 * x)),
    _activation("silu", lambda x: x * _sigmoid(x)),
    _activation("silu_dx", _silu_dx),
    _activation("softplus", _softplus),
    _activation("mish", lambda x: x * np.tanh(_softplus(x))),
    _activation("erf", _erf),
    _activation("erf_dx", lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    # No instruction has the rest; nki.language's experimental maths has all but the first three.
    *(Operator(name, getattr(np, name), 2) for name in ("divide", "mod", "fmod")),
    *(
        Operator(name, getattr(np, name))
        for name in ("cos", "tan", "ceil", "floor", "trunc", "negative", "logical_not")
    ),
    Operator("average", np.mean),
]
OPERATORS = {operator.name: operator for operator in _ALL}


def as_operator(op: Any) -> Operator:
    """The operator meant by `op`; the manual also writes nl.max for nl.maximum, and so on."""
    operator = getattr(op, "operator", op)
    if type(operator) is not Operator:
        raise violation("S1", f"{op!r} is not an NKI operator; pass one such as nl.add")
    return operator
