"""``nkilib selftest``: run the probes and the kernels on a back end, and write a report."""

import argparse
import json
import platform
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from nkilib import __version__
from nkilib._backend import sdk
from nkilib._host.files import require_writable, write_file
from nkilib.cli import options
from nkilib.errors import BackendError, ConfigError
from nkilib.launch import BACKENDS, Launcher, resolve
from nkilib.selftest.checks import Outcome, checks_for, run_check

REPORT_VERSION = 1
_SHOWN = 300  # characters of a message; the report has more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=BACKENDS, default="device", help="where to run (default: device)"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the checks whose line contains this"
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("selftest.json"),
        metavar="PATH",
        help="where to write the report (default: selftest.json)",
    )
    options.add_chip_options(parser)


def run(args: argparse.Namespace) -> int:
    try:
        launcher = resolve(args.backend, target=args.target, cores=args.cores)
    except BackendError as error:
        raise BackendError(f"{error}. To try the checks here, pass --backend simulator") from None
    checks = [c for c in checks_for(launcher.target) if args.only in f"{c.kind} {c.name}"]
    if not checks:
        raise ConfigError(f"no check matches --only {args.only!r}")
    require_writable(args.json)

    print(f"{len(checks)} checks on the {launcher.backend}: {options.describe_chip(launcher)}")
    outcomes: list[Outcome] = []
    try:
        for number, check in enumerate(checks, 1):
            # The name comes first, so that a hang or a crash shows what was running.
            print(f"[{number}/{len(checks)}] {check.kind} {check.name} ... ", end="", flush=True)
            outcomes.append(run_check(check, launcher))
            print(outcomes[-1].status, flush=True)
    finally:
        write_file(args.json, _report(launcher, outcomes, len(outcomes) == len(checks)))
    _summarize(outcomes)
    print(f"The report is in {args.json}.")
    return int(any(outcome.failed and outcome.kernels != [] for outcome in outcomes))


def _report(launcher: Launcher, outcomes: list[Outcome], is_complete: bool) -> str:
    document = {
        "version": REPORT_VERSION,
        "backend": launcher.backend,
        "target": launcher.target.name,
        "cores": launcher.cores,
        "instance_type": sdk.instance_type() if launcher.backend == "device" else None,
        "python": platform.python_version(),
        "packages": {"swa-fused-nki": __version__, **sdk.versions()},
        "complete": is_complete,
        "checks": [asdict(outcome) for outcome in outcomes],
    }
    return json.dumps(document, indent=2) + "\n"


def _summarize(outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.status != "passed":
            print(f"\n{outcome.status.upper()}: {outcome.name}")
            print(f"  {textwrap.shorten(outcome.message, _SHOWN)}")
        if outcome.failed and outcome.kernels is None:
            print("  could not tell which kernels this affects")
        elif outcome.failed:
            print(f"  affects {', '.join(outcome.kernels or ['none of our kernels'])}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}.", end=" ")
