"""``nkilib bench``: modelled times beside the roofline, and the cost of simulating."""

import argparse
import json
from pathlib import Path

from nkilib.bench import report
from nkilib.bench.results import Row
from nkilib.bench.rows import ROWS
from nkilib.bench.simulation import measure_simulation
from nkilib.cli.options import describe_workload
from nkilib.errors import ConfigError
from nkilib.launch import resolve
from nkilib.targets import get_target
from nkilib.workload import HEADLINE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose names contain this")
    parser.add_argument("--target", help="rows of this chip (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--no-simulation", action="store_true", help="do not time a full simulation of the headline"
    )
    parser.add_argument(
        "--require-goals", action="store_true", help="exit with status 1 if a goal is missed"
    )


def run(args: argparse.Namespace) -> int:
    rows = _select(args.only, args.target)
    if args.json:
        args.json.open("a").close()  # refuse a path that cannot be written before the long part
    print(f"Headline: {describe_workload(HEADLINE)}")
    simulation = None
    if not args.no_simulation:
        launcher = resolve("simulator", target=args.target or "trn1")
        simulation = measure_simulation(launcher, HEADLINE)
        print(report.simulation_line(simulation))

    table, results = report.Table(rows), []
    print(f"\n{table.header()}", flush=True)
    for row in rows:
        results.append(row.run())
        print(table.line(results[-1]), flush=True)
    print("\nModelled times include the launch. None was measured on a device.")
    if args.json:
        args.json.write_text(json.dumps(report.as_json(results, simulation), indent=2) + "\n")
    missed = any(outcome and outcome.met is False for outcome in (*results, simulation))
    return int(missed and args.require_goals)


def _select(text: str, target: str | None) -> list[Row]:
    on_chip = [row for row in ROWS if not target or row.target == get_target(target).name]
    rows = [row for row in on_chip if text in row.name]
    if not rows:
        names = "; ".join(dict.fromkeys(row.name for row in on_chip))
        raise ConfigError(f"--only {text!r} matches no row; the rows are: {names}")
    return rows
