"""The benchmark's results as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from nkilib import __version__
from nkilib.bench.results import Result, Row
from nkilib.bench.simulation import MEMORY_LIMIT_BYTES, WALL_LIMIT_S, SimulationCost

FORMAT_VERSION = 1

_VERDICTS = {True: "met", False: "MISSED", None: ""}


class Table:
    """Knows its column widths beforehand, so that each line can be printed when it is ready."""

    def __init__(self, rows: Sequence[Row]) -> None:
        name = max(len(row.name) for row in rows)
        goal = max(len(row.goal.text if row.goal else "goal") for row in rows)
        self._formats = (f"<{name}", "<6", ">5", ">11", ">11", ">10", f">{max(goal, 4)}", "")

    def header(self) -> str:
        return self._join(
            "", "target", "cores", "modelled us", "roofline us", "efficiency", "goal", ""
        )

    def line(self, result: Result) -> str:
        row, timing = result.row, result.timing
        return self._join(
            row.name,
            row.target or "host",
            str(row.cores or ""),
            f"{timing.time_us:.1f}{'' if timing.modelled else ' wall'}",
            "" if timing.roofline_us is None else f"{timing.roofline_us:.1f}",
            "" if result.efficiency is None else f"{result.efficiency:.1%}",
            row.goal.text if row.goal else "",
            _VERDICTS[result.met],
        )

    def _join(self, *cells: str) -> str:
        return "  ".join(map(format, cells, self._formats)).rstrip()


def simulation_line(cost: SimulationCost) -> str:
    memory = "" if cost.peak_bytes is None else f" and {cost.peak_bytes / 1e9:.2f} GB"
    return (
        f"Simulating the headline shape for {cost.target} took {cost.wall_s:.1f} s{memory} here "
        f"(goal {WALL_LIMIT_S} s and {MEMORY_LIMIT_BYTES / 1e9:.0f} GB: {_VERDICTS[cost.met]})."
    )


def as_json(results: Sequence[Result], simulation: SimulationCost | None) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "package_version": __version__,
        "rows": [
            {
                "name": result.row.name,
                "target": result.row.target,
                "cores": result.row.cores,
                **asdict(result.timing),
                "efficiency": result.efficiency,
                "goal": result.row.goal.text if result.row.goal else None,
                "limit_us": result.limit_us,
                "met": result.met,
            }
            for result in results
        ],
        "simulation": {**asdict(simulation), "met": simulation.met} if simulation else None,
    }
