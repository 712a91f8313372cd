"""How far the model was from published device measurements, by chip and kind of kernel."""

from collections.abc import Mapping
from typing import Literal

from nkilib.targets import Target

Bound = Literal["tensor", "vector", "dma"]
BOUNDS: dict[Bound, str] = {"tensor": "Tensor", "vector": "Vector or Scalar", "dma": "DMA"}

# The least and greatest of modelled / measured - 1, over the whole kernels of
# docs/timing-model.md. inf2 has only the row that set its rate, so trn1's stand for it.
ERRORS: dict[str, dict[Bound, tuple[float, float]]] = {
    "trn1": {"tensor": (-0.09, 0.04), "vector": (-0.25, 0.65), "dma": (-0.51, 0.3)},
    "trn2": {"tensor": (0.0, 0.02), "vector": (-0.04, 0.03), "dma": (-0.08, 0.24)},
}

_BOUND_OF: dict[str, Bound] = {"tensor": "tensor", "dma": "dma"}


def error_range(target: Target, busy_us: Mapping[str, float]) -> tuple[float, float] | None:
    """The errors seen on kernels that load the engines like this one. None without measurements.

    A kernel counts as bound by every engine that is at least half as busy as its busiest.
    """
    errors = ERRORS.get(target.sdk_name)
    if errors is None:
        return None
    busy = [engine for engine, us in busy_us.items() if us >= max(busy_us.values()) / 2]
    lows, highs = zip(*(errors[_BOUND_OF.get(engine, "vector")] for engine in busy), strict=True)
    return min(lows), max(highs)
