"""The projection kernel's rows: 4096 tokens and one token through a 4096 x 4096 layer."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nkilib._backend.own_kernels import linear
from nkilib.bench.attention import CHIPS
from nkilib.bench.modelled import model
from nkilib.bench.results import Goal, Row, Timing, efficiency_of, faster_than, roofline_times
from nkilib.targets import Target
from nkilib.workload.roofline import Roofline

_FEATURES = 4096
_BF16 = np.dtype(ml_dtypes.bfloat16)


def linear_arguments(
    tokens: int, features: int, weight: str = "bfloat16", layout: str = "packed", w8a8: bool = False
) -> dict[str, Any]:
    """Seeded arguments of `linear` for a square layer with a bias. `weight` names its dtype."""
    rng = np.random.default_rng(0)

    def random(rows: int, dtype: Any) -> np.ndarray:
        return rng.integers(-8, 9, (rows, features), np.int8).astype(dtype)

    is_e4m3 = weight == "e4m3"
    values = random(features, ml_dtypes.float8_e4m3 if is_e4m3 else np.dtype(weight))
    arguments: dict[str, Any] = {
        "x": random(tokens, _BF16),
        "weight": values.view(np.uint8) if is_e4m3 else values,
        "bias": random(1, _BF16),
        "layout": layout,
    }
    if values.itemsize == 1:
        arguments["weight_scale"] = np.full((1, features), 2.0**-8, np.float32)
    if w8a8:
        for name in ("input_scale", "output_scale"):
            arguments[name] = np.full((1, 1), 0.125, np.float32)
    return arguments


def _roofline(arguments: dict[str, Any], target: Target) -> Roofline:
    """The products, and each byte moved once."""
    x = arguments["x"]
    is_w8a8 = "input_scale" in arguments
    speedup = 2 if is_w8a8 and target.generation > 2 else 1
    moved = sum(value.nbytes for value in arguments.values() if isinstance(value, np.ndarray))
    moved += x.size if is_w8a8 else x.nbytes  # the result
    flops = 2 * len(x) * arguments["weight"].size
    return Roofline.of(flops, moved, target, target.max_cores, speedup)


def _row(name: str, target: Target, tokens: int, goal: Goal | None = None, **form: Any) -> Row:
    @cache  # another row's goal may ask for it again
    def measure() -> Timing:
        arguments = linear_arguments(tokens, _FEATURES, **form)
        calls = [(linear, arguments)]
        return model(target, target.max_cores, calls, _roofline(arguments, target))

    return Row(f"linear, {name}", target.name, target.max_cores, measure, goal)


def _after_launch(factor: float, other: Row, name: str) -> Goal:
    """Without its launch, at most `factor` of the time that another row takes without its own."""

    def others_us() -> float:
        return other.measure().time_us - other.measure().launch_us

    return Goal(
        f"{factor:g}x {name} after launch",
        lambda timing: factor * others_us() + timing.launch_us,
        lambda timing: f"{(timing.time_us - timing.launch_us) / others_us():.2f}x",
    )


def _rows(target: Target) -> list[Row]:
    many = _row("4096 tokens", target, 4096, efficiency_of(85))
    one = _row("1 token", target, 1, roofline_times(1.3))
    w8a8_goal = faster_than(many, 1.6 if target.generation > 2 else None)
    return [
        many,
        _row("4096 tokens, borrowed", target, 4096, layout="out_in"),
        _row("4096 tokens, W8A8", target, 4096, w8a8_goal, weight="e4m3", w8a8=True),
        one,
        _row("1 token, borrowed", target, 1, layout="out_in"),
        _row("1 token, FP8 weight", target, 1, _after_launch(0.7, one, "bf16"), weight="e4m3"),
        _row("1 token, int8 weight", target, 1, weight="int8"),
    ]


ROWS: list[Row] = [row for target in CHIPS for row in _rows(target)]
