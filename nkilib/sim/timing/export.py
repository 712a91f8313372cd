"""A profile as files: a trace for Perfetto and a picture of each engine's timeline."""

from html import escape
from math import floor, log10
from typing import Any

from nkilib.sim.timing.model import ENGINES, Profile, exclusive_ns
from nkilib.sim.timing.steps import Span
from nkilib.sim.timing.summary import location

TRACE_VERSION = 1
_TRACKS = (*ENGINES, "sync")
_COLOURS = dict(zip(ENGINES, ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00"), strict=True))
_LEFT, _PLOT_WIDTH, _RIGHT, _TOP, _ROW_HEIGHT, _BAR_HEIGHT = 110, 1000, 60, 36, 26, 20


def _threads(spans: list[Span]) -> list[int]:
    """Number sorted spans so that those of one thread never overlap, as Perfetto requires."""
    free_ns: list[float] = []
    threads = []
    for span in spans:
        thread = next((n for n, free in enumerate(free_ns) if free <= span.start_ns), len(free_ns))
        free_ns[thread : thread + 1] = [span.end_ns]
        threads.append(thread)
    return threads


def perfetto_trace(profile: Profile) -> dict[str, Any]:
    """Return the timeline in the Trace Event format: a process per core, threads per engine."""
    events: list[dict[str, Any]] = []

    def name(kind: str, label: str, **ids: int) -> None:
        events.append({"ph": "M", "name": kind, "args": {"name": label}, **ids})

    for core in range(profile.cores):
        name("process_name", f"core {core}", pid=core + 1)
    for (core, engine), spans in profile.timeline.items():
        threads = _threads(spans)
        first_thread = 1000 * (core + 1) + 100 * _TRACKS.index(engine)
        for thread in sorted(set(threads)):
            name("thread_name", engine, pid=core + 1, tid=first_thread + thread)
        for span, thread in zip(spans, threads, strict=True):
            start_ns, end_ns = round(span.start_ns), round(span.end_ns)
            events.append(
                {
                    "ph": "X",
                    "name": span.step.instruction.name,
                    "cat": engine,
                    "pid": core + 1,
                    "tid": first_thread + thread,
                    "ts": start_ns / 1000,
                    "dur": (end_ns - start_ns) / 1000,
                    "args": {"source": location(span.step.instruction.source)},
                }
            )
    return {
        "traceEvents": events,
        "displayTimeUnit": "ns",
        "version": TRACE_VERSION,
        "otherData": {"target": profile.chip.target.name, "modelled_time_us": profile.time_us},
    }


def _busy_shares(spans: list[Span], column_ns: float) -> list[float]:
    shares = [0.0] * _PLOT_WIDTH
    for span, ns in exclusive_ns(spans):
        start, end = (span.end_ns - ns) / column_ns, span.end_ns / column_ns
        for column in range(int(start), min(int(end) + 1, _PLOT_WIDTH)):
            shares[column] += min(end, column + 1) - max(start, column)
    return shares


def _row(label: str, colour: str, shares: list[float], top: int) -> list[str]:
    """One engine: each pixel column is filled as high as the engine was busy in it."""
    base, busy = top + _BAR_HEIGHT, sum(shares) / _PLOT_WIDTH
    outline, previous = f"M{_LEFT} {base}", 0
    for column, share in enumerate(shares):
        height = max(1, round(share * _BAR_HEIGHT)) if share > 1e-9 else 0
        if height != previous:
            outline, previous = f"{outline}H{_LEFT + column}V{base - height}", height
    return [
        f'<text x="{_LEFT - 8}" y="{base - 5}" text-anchor="end">{label}</text>',
        f'<rect x="{_LEFT}" y="{top}" width="{_PLOT_WIDTH}" height="{_BAR_HEIGHT}" fill="#eee"/>',
        f'<path d="{outline}H{_LEFT + _PLOT_WIDTH}V{base}Z" fill="{colour}"/>',
        f'<text x="{_LEFT + _PLOT_WIDTH + 8}" y="{base - 5}">{busy:.0%}</text>',
    ]


def _axis(time_us: float, top: int) -> list[str]:
    decade = 10.0 ** floor(log10(time_us / 10))
    tick_us = next(decade * n for n in (1, 2, 5, 10) if time_us / (decade * n) <= 10)
    marks = []
    for n in range(int(time_us / tick_us) + 1):
        x = _LEFT + _PLOT_WIDTH * n * tick_us / time_us
        marks.append(f'<path d="M{x:.1f} {top - 4}v6" stroke="#444"/>')
        marks.append(
            f'<text x="{x:.1f}" y="{top + 16}" text-anchor="middle">{n * tick_us:g}</text>'
        )
    return [*marks, f'<text x="{_LEFT - 16}" y="{top + 16}" text-anchor="end">time, us</text>']


def timeline_svg(profile: Profile, title: str = "") -> str:
    """Return an SVG picture with one row for each engine of each core."""
    heading = f"{profile.time_us:,.1f} us modelled on {profile.chip.target.name}"
    heading = escape(f"{title}: {heading}" if title else heading)
    body = [f'<text x="{_LEFT}" y="22" font-weight="bold">{heading}</text>']
    top = _TOP
    for core in range(profile.cores):
        for engine in ENGINES:
            shares = _busy_shares(
                profile.timeline[core, engine], profile.time_us * 1000 / _PLOT_WIDTH
            )
            label = f"core {core} {engine}" if profile.cores > 1 else engine
            body += _row(label, _COLOURS[engine], shares, top)
            top += _ROW_HEIGHT
    width, height = _LEFT + _PLOT_WIDTH + _RIGHT, top + 28
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">',
            f"<title>{heading}</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *body,
            *_axis(profile.time_us, top),
            "</svg>\n",
        ]
    )
