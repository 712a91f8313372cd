"""Rewrites the README's table of speeds from the tables in docs/benchmarks.md."""

from pathlib import Path

from nkilib.bench import page
from validation.bench import AS_SHIPPED, SBUF_LEFT_FREE

ROOT = Path(__file__).parents[1]
README, BENCHMARKS = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"

_CHIPS = {"trn1": "trn1, one core", "inf2": "inf2, one core", "trn2 x2": "trn2, two cores"}
_LINES = (  # the README's words, and the table and row behind them
    ("Prefill of 4096 tokens, window 128", "prefill", "headline"),
    ("Prefill of 4096 tokens, full attention", "prefill", "full attention"),
    ("Decode, window 128, batch 1", "decode", "batch 1"),
    ("Decode, window 128, batch 64", "decode", "batch 64"),
    ("Decode, full attention, 8 x 8192 tokens", "decode", "full attention, 8 x 8192"),
)


def _speed(row: dict[str, str], with_efficiency: bool) -> str:
    text = f"{float(row['time us']):.0f} µs"
    if not with_efficiency:
        return text
    sustained, peak = (float(row[name].rstrip("%")) for name in ("efficiency", "of peak"))
    return f"{text}, {sustained:.0f}%" + (f" ({peak:.0f}%)" if peak != sustained else "")


def _ratio(benchmarks: Path, chip: str) -> str:
    """Our headline against the faster of the two figures for AWS's kernel."""
    peer = page.read_table(benchmarks, "fused_peer")
    times = [peer.get((name, chip), {}).get("time us") for name in (AS_SHIPPED, SBUF_LEFT_FREE)]
    if not any(times):
        return "AWS's does not run"
    ours_us = float(page.read_table(benchmarks, "prefill")["headline", chip]["time us"])
    return f"**{min(float(us) for us in times if us) / ours_us:.1f}x** as fast"


def table(benchmarks: Path = BENCHMARKS) -> str:
    lines = [
        ["", *_CHIPS.values()],
        ["---"] * (1 + len(_CHIPS)),
        ["Prefill against AWS's `swa_fused_cte`", *(_ratio(benchmarks, chip) for chip in _CHIPS)],
    ]
    for words, key, name in _LINES:
        rows = page.read_table(benchmarks, key)
        lines.append([words, *(_speed(rows[name, chip], key == "prefill") for chip in _CHIPS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    page.require_markers(README, ["headline"])
    page.refresh(README, {"headline": table()})
