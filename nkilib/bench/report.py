"""The benchmark's results as text, as Markdown and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from nkilib import __version__
from nkilib.bench.results import Result
from nkilib.bench.simulation import TORCH_FACTOR_LIMIT, SimulationCost

FORMAT_VERSION = 1

_VERDICTS = {True: "met", False: "MISSED", None: ""}
_FIGURES = ("time us", "in order us", "roofline us", "efficiency", "in order", "of peak")
_COLUMNS = ("", "chip", *_FIGURES, "goal", "outcome")


def _cells(result: Result) -> tuple[str, ...]:
    row, timing = result.row, result.timing
    times = (timing.time_us, timing.in_order_us, timing.roofline_us) if timing else (None,) * 3
    shares = (result.efficiency, result.in_order_efficiency, result.peak_efficiency)
    chip = f"{row.target} x{row.cores}" if row.target and row.cores != 1 else row.target
    return (
        row.name,
        chip or "host",
        *("" if us is None else f"{us:.1f}" for us in times),
        *("" if share is None else f"{share:.1%}" for share in shares),
        row.goal.text if row.goal else "",
        ": ".join(filter(None, (_VERDICTS[result.met], result.reached))),
    )


def _columns(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """Each column that holds anything, its heading first."""
    return [
        column for column in zip(_COLUMNS, *map(_cells, results), strict=True) if any(column[1:])
    ]


def as_text(results: Sequence[Result]) -> str:
    padded = [
        [
            (str.rjust if column[0] in _FIGURES else str.ljust)(cell, max(map(len, column)))
            for cell in column
        ]
        for column in _columns(results)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def as_markdown(results: Sequence[Result]) -> str:
    columns = [
        (heading, "--:" if heading in _FIGURES else "---", *cells)
        for heading, *cells in _columns(results)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def simulation_text(cost: SimulationCost) -> str:
    memory = "" if cost.peak_bytes is None else f" and {cost.peak_bytes / 1e9:.2f} GB"
    text = (
        f"Simulating the headline for {cost.target}, arithmetic included, took "
        f"{cost.wall_s:.1f} s{memory} on {cost.machine}."
    )
    if cost.torch_s is None:
        return f"{text}\nInstall torch to compare that with the same layer in fp32 PyTorch."
    return (
        f"{text}\nThat is {cost.wall_s / cost.torch_s:.1f}x the {cost.torch_s:.2f} s of the same "
        f"layer in fp32 PyTorch (goal {TORCH_FACTOR_LIMIT}x: {_VERDICTS[cost.met]})."
    )


def as_json(
    results: Mapping[str, Sequence[Result]],
    simulation: SimulationCost | None,
    cache_bytes: Mapping[str, int] | None,
) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "package_version": __version__,
        "rows": [
            {
                "section": key,
                "name": result.row.name,
                "target": result.row.target,
                "cores": result.row.cores,
                **(asdict(result.timing) if result.timing else {"time_us": None}),
                "efficiency": result.efficiency,
                "peak_efficiency": result.peak_efficiency,
                "goal": (result.row.goal.text or None) if result.row.goal else None,
                "limit_us": result.limit_us,
                "met": result.met,
                "reached": result.reached,
            }
            for key, section in results.items()
            for result in section
        ],
        "simulation": {**asdict(simulation), "met": simulation.met} if simulation else None,
        "gpt_oss_cache_bytes": cache_bytes,
    }
