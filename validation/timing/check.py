"""Models each published row, and judges the errors."""

from dataclasses import dataclass
from statistics import median

from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import get_chip, replay
from nkilib.sim.timing.chips import CONSTANTS, TARGETS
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
    trace = trace_kernel(kernel, args, {}, target=chip.target, compute=False)[1]
    figures = [row.figure(replay(trace, variant)) for variant in (chip, chip.in_order())]
    repeated_launches_us = (shrink - 1) * chip.launch_ns / 1000
    return Result(row, *(shrink * figure - repeated_launches_us for figure in figures))


def _median_error(results: list[Result]) -> float:
    return median(abs(result.error) for result in results)


def summary(results: list[Result]) -> list[str]:
    """Median errors per chip, of all rows and of those that nothing was fitted to."""
    lines = []
    for target in sorted({result.row.target for result in results}):
        rows = [result for result in results if result.row.target == target]
        line = f"{target}: median error {_median_error(rows):.0%} over {len(rows)} rows"
        if unfitted := [result for result in rows if not result.row.fitted]:
            line += f", {_median_error(unfitted):.0%} over the {len(unfitted)} not fitted to"
        lines.append(f"{line}; {sum(result.is_miss for result in rows)} missed")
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
