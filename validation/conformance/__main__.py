"""Run AWS's own NKI kernels on our simulator and compare them with float64 references."""

import argparse
import contextlib
import io
import sys
from pathlib import Path

from nkilib.errors import ConfigError
from validation.conformance import examples, precedent
from validation.conformance.case import Case, Examples, Library
from validation.conformance.run import library_cases, run_case


def _cases(options: argparse.Namespace) -> list[Case]:
    cases: list[Case] = []
    if options.sdk:
        cases += examples.cases(Examples(options.sdk))
    if options.library or Library.is_installed():
        cases += library_cases(Library(options.library))
    if not cases:
        raise ConfigError(
            "found none of AWS's kernels; pass --sdk and --library with checkouts of "
            "aws-neuron/aws-neuron-sdk and aws-neuron/nki-library, or install the Neuron SDK"
        )
    chosen = [case for case in cases if options.only in f"{case.kernel} {case.variant}"]
    if not chosen:
        raise ConfigError(f"no case matches --only {options.only!r}")
    return chosen


def _report(case: Case) -> bool:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the library logs its tiling
            outcome = run_case(case)
    except Exception as error:  # one kernel's failure must not hide the other rows
        passed, figures = False, f"| | | FAIL: {type(error).__name__}: {error}"
    else:
        passed = outcome.passed
        figures = (
            f"{outcome.instructions} | {outcome.error:.1e} | {outcome.tolerance:.0e} | "
            f"{'pass' if passed else 'FAIL'}"
        )
    print(
        f"| {case.kernel} | {case.variant} | {case.target} | {case.cores} | {figures} |", flush=True
    )
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.conformance", description=__doc__)
    parser.add_argument("--sdk", type=Path, help="a checkout of aws-neuron/aws-neuron-sdk")
    parser.add_argument(
        "--library",
        type=Path,
        help="a checkout of aws-neuron/nki-library (default: the SDK's installed nkilib.core)",
    )
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    options = parser.parse_args(argv)
    try:
        cases = _cases(options)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print("| Kernel | Variant | Target | Cores | Instructions | Worst row error | Limit | Result |")
    print("|-|-|-|-|-|-|-|-|")
    passed = sum(_report(case) for case in cases)
    print(f"\n{passed} of {len(cases)} cases pass")
    if not options.only:
        precedent.report()
    return 0 if passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
