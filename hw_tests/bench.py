"""``make bench-hw``: latency on the device beside the modelled time, as a table and as JSON."""

import argparse
import json
import statistics
import sys
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

import nkilib
from hw_tests.catalog import CALLS, Call
from nkilib._backend import sdk
from nkilib._host.files import require_writable, write_file
from nkilib.errors import ConfigError, NkilibError
from nkilib.launch import Launcher, resolve
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay

FORMAT_VERSION = 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make bench-hw", description=__doc__)
    parser.add_argument("--nrtpy-python", required=True, help="an interpreter that has nrtpy")
    parser.add_argument("--output", type=Path, default=Path("bench-hw.json"))
    parser.add_argument("--only", default="", help="time the calls whose names contain this")
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--iterations", type=int, default=200)
    try:
        return _run(parser.parse_args(argv))
    except (NkilibError, OSError) as error:
        print(f"bench-hw: error: {error}", file=sys.stderr)
        return 1


def _run(args: argparse.Namespace) -> int:
    launcher = resolve("device")
    timed = [call for call in CALLS if call.timed and launcher.target.sdk_name in call.targets]
    calls = [call for call in timed if args.only in call.name]
    if not calls:
        raise ConfigError(f"--only matches none of {', '.join(call.name for call in timed)}")
    if args.warmup < 0 or args.iterations < 1:
        raise ConfigError("--warmup must be at least 0 and --iterations at least 1")

    rows: list[dict[str, Any]] = []
    report = {
        "version": FORMAT_VERSION,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "instance_type": sdk.instance_type(),
        "target": launcher.target.name,
        "cores": launcher.cores,
        "packages": {"swa-fused-nki": nkilib.__version__, **sdk.versions()},
        "warmup": args.warmup,
        "iterations": args.iterations,
        "results": rows,
    }
    require_writable(args.output)  # before any compiling
    folder = Path(tempfile.mkdtemp(prefix="bench-hw-"))
    print(f"{'call':<24}{'median us':>12}{'p99 us':>12}{'modelled us':>14}{'ratio':>8}")
    for call in calls:
        row: dict[str, Any] = {"name": call.name, "kernel": call.kernel}
        try:
            row |= _measure(call, launcher, args, folder)
            print(
                f"{call.name:<24}{row['median_us']:>12.1f}{row['p99_us']:>12.1f}"
                f"{row['modelled_us']:>14.1f}{row['median_us'] / row['modelled_us']:>8.2f}"
            )
        except (NkilibError, AssertionError) as error:  # the other calls are still worth running
            row["error"] = str(error)
            print(f"{call.name:<24}failed: {error}")
        rows.append(row)
        write_file(args.output, json.dumps(report, indent=2) + "\n")
    print(f"Wrote {args.output}; NEFFs and logs are in {folder}")
    return int(any("error" in row for row in rows))


def _measure(
    call: Call, launcher: Launcher, args: argparse.Namespace, folder: Path
) -> dict[str, float]:
    arguments, chip = call.arguments(), (launcher.target, launcher.cores)
    neff = sdk.compile_kernel(call.kernel, arguments, *chip, folder / call.name)
    times = sdk.time_neff(
        neff,
        arguments,
        *chip,
        python=args.nrtpy_python,
        warmup=args.warmup,
        iterations=args.iterations,
    )
    kernel = call.load_kernel()[launcher.cores]
    _, trace = trace_kernel(kernel, (), arguments, target=launcher.target, compute=False)
    return {
        "median_us": statistics.median(times),
        "p99_us": float(np.percentile(times, 99)),
        "min_us": min(times),
        "modelled_us": replay(trace).time_us,
    }


if __name__ == "__main__":
    sys.exit(main())
