"""Models each published row, and judges the errors."""

from dataclasses import dataclass
from itertools import product
from statistics import median

from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import get_chip, replay
from nkilib.sim.timing.accuracy import BOUNDS, Bound
from nkilib.sim.timing.chips import CONSTANTS, TARGETS
from validation.default_mode import default_mode
from validation.timing.rows import Row

TENSOR_BOUND_LIMIT = 0.10  # on trn2
MEDIAN_LIMIT = 0.15  # on trn2
MISS_LIMIT = 0.25  # any row past it is a miss; a compute-bound one on trn1 fails the check

TABLE_HEAD = (
    "| Row | Kernel | Chip | Bound | Source | Use | Measured | Modelled | Error | In order |\n"
    "|---|---|---|---|---|---|--:|--:|--:|--:|"
)


@dataclass(frozen=True)
class Result:
    """A row as modelled, with reordering and without."""

    row: Row
    modelled: float
    in_order: float

    @property
    def error(self) -> float:
        return self.modelled / self.row.measured - 1

    @property
    def limit(self) -> float:
        is_tensor_bound_trn2 = (self.row.target, self.row.bound) == ("trn2", "tensor")
        return TENSOR_BOUND_LIMIT if is_tensor_bound_trn2 else MISS_LIMIT

    @property
    def is_miss(self) -> bool:
        return abs(self.error) > self.limit

    def __str__(self) -> str:
        row = self.row
        use = "fitted" if row.fitted else "held out"
        digits = 1 if row.measured < 1000 else 0
        cells = [
            *(row.name, row.what, row.target, row.bound, row.source, use),
            *(f"{value:,.{digits}f} {row.unit}" for value in (row.measured, self.modelled)),
            f"{self.error:+.0%}{' **miss**' if self.is_miss else ''}",
            f"{self.in_order / row.measured - 1:+.0%}",
        ]
        return f"| {' | '.join(cells)} |"


def model(row: Row, *, quick: bool = False) -> Result:
    """Model one row. `quick` runs a part of a long outer loop and scales the time up."""
    shrink = row.shrink if quick else 1
    kernel, args = row.launch(shrink=shrink) if shrink > 1 else row.launch()
    chip = get_chip(row.target)
    with default_mode():
        trace = trace_kernel(kernel, args, {}, target=chip.target, compute=False)[1]
    figures = [row.figure(replay(trace, variant)) for variant in (chip, chip.in_order())]
    repeated_launches_us = (shrink - 1) * chip.launch_ns / 1000
    return Result(row, *(shrink * figure - repeated_launches_us for figure in figures))


def _median_error(results: list[Result]) -> float:
    return median(abs(result.error) for result in results)


def by_kind(results: list[Result]) -> dict[tuple[str, Bound], list[Result]]:
    """The whole kernels among the results, by chip and by what bounds them."""
    names = [target.name for target in TARGETS]
    kinds: dict[tuple[str, Bound], list[Result]] = {kind: [] for kind in product(names, BOUNDS)}
    for result in results:
        if result.row.is_whole_kernel:
            kinds[result.row.target, result.row.bound].append(result)
    return {kind: rows for kind, rows in kinds.items() if rows}


def error_range(results: list[Result]) -> tuple[float, float]:
    errors = [round(result.error, 2) + 0.0 for result in results]  # + 0.0 drops the sign of -0.0
    return min(errors), max(errors)


def summary(results: list[Result]) -> list[str]:
    """A Markdown table of the error for each chip and kind of kernel."""
    lines = [
        "| Chip | Bound by | Kernels | Of them held out | Median error | Range |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for (target, bound), rows in by_kind(results).items():
        held_out, (low, high) = sum(not result.row.fitted for result in rows), error_range(rows)
        lines.append(
            f"| {target} | {BOUNDS[bound]} | {len(rows)} | {held_out} | {_median_error(rows):.0%} "
            f"| {low:+.0%} to {high:+.0%} |"
        )
    return lines


def failures(results: list[Result]) -> list[str]:
    """The requirements on the model that these results break."""
    broken = []
    for result in results:
        row = result.row
        is_required = row.bound == "tensor" or (row.target == "trn1" and row.bound != "dma")
        if result.is_miss and is_required and row.gated:
            broken.append(f"row {row.name} is off by {result.error:+.0%}; limit {result.limit:.0%}")
    trn2 = [result for result in results if result.row.target == "trn2"]
    if trn2 and _median_error(trn2) > MEDIAN_LIMIT:
        broken.append(f"trn2's median error is {_median_error(trn2):.0%}; limit {MEDIAN_LIMIT:.0%}")
    return broken


def constants_table() -> str:
    """Every constant with its basis, in Markdown."""
    names = " | ".join(target.name for target in TARGETS)
    lines = [f"| Constant | {names} | Meaning and rows |", f"|---|{'--:|' * len(TARGETS)}---|"]
    for name, constant in CONSTANTS.items():
        pairs = zip(constant.values, constant.bases, strict=True)
        cells = " | ".join(f"{round(value, 3):g} {basis[0].upper()}" for value, basis in pairs)
        lines.append(
            f"| `{name}`{' †' if constant.is_latency else ''} | {cells} | {constant.note} |"
        )
    return "\n".join(lines)
