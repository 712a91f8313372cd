"""The docs' pictures: efficiency against the prompt's length, and the headline's engines."""

import io
from collections.abc import Sequence
from pathlib import Path

from nkilib._host.extras import require
from nkilib._host.files import write_file
from nkilib.bench.attention import LENGTHS, length_name, prefill
from nkilib.bench.results import Result
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay, timeline_svg
from nkilib.targets import Target
from nkilib.workload import Workload


def require_matplotlib() -> None:
    require("matplotlib", extra="plot", purpose="--plots")


def write_efficiency(path: Path, results: Sequence[Result]) -> None:
    """`results` are those of `attention.LENGTH_ROWS`."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    by_name = {(result.row.target, result.row.name): result for result in results}
    for index, target in enumerate(dict.fromkeys(result.row.target for result in results)):
        line = [by_name[target, length_name(tokens)] for tokens in LENGTHS]
        colour = f"C{index}"
        axes.plot(LENGTHS, [point.efficiency for point in line], f"{colour}o-", label=target)
        in_order = [point.in_order_efficiency for point in line]
        axes.plot(LENGTHS, in_order, f"{colour}.--", label=f"{target}, in order")
    axes.set(xscale="log", xlabel="new tokens", ylim=(0, 1), ylabel="share of the roofline")
    axes.set_title("Sliding prefill, modelled")
    axes.set_xticks(LENGTHS, map(str, LENGTHS))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#ddd")
    axes.legend(loc="lower right")
    picture = io.BytesIO()
    # Text stays text, and the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nkilib"}):
        figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    write_file(path, picture.getvalue())


def write_timeline(path: Path, workload: Workload, target: Target) -> None:
    ((kernel, arguments),) = prefill(workload)
    _, trace = trace_kernel(kernel[target.max_cores], (), arguments, target=target, compute=False)
    write_file(path, timeline_svg(replay(trace), "Headline"))
