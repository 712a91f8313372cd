"""``nkilib check``: report what the NKI compiler refuses, without running the code."""

import argparse

from nkilib._backend.nki_versions import NKI_VARIABLE, VERSIONS
from nkilib.check import check
from nkilib.check.findings import RULES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="*",
        metavar="PLACE",
        help="a file, a folder or a module name (default: this package's kernels)",
    )
    parser.add_argument(
        "--nki",
        choices=VERSIONS,
        help=f"the version to check against (default: {NKI_VARIABLE}, the installed one, or 0.6)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        type=str.upper,
        choices=RULES,
        metavar="RULE",
        help=f"leave out a rule's findings; may be repeated ({', '.join(RULES)})",
    )


def run(args: argparse.Namespace) -> int:
    report = check(*args.places, nki=args.nki)
    findings = [finding for finding in report.findings if finding.rule not in args.ignore]
    for finding in findings:
        print(finding)
    ignored = len(report.findings) - len(findings)
    print(
        f"Checked {_count(len(report.kernels), 'kernel')} "
        f"({_count(report.function_count, 'function')}) against NKI {report.nki}: "
        f"{_count(len(findings), 'finding')}" + (f", {ignored} ignored" if ignored else "")
    )
    return 1 if findings else 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
