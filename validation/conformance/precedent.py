"""List the instruction forms that our kernels emit and that no kernel known to have run does."""

import argparse
import contextlib
import io
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nkilib._host.files import write_file
from nkilib.bench import page
from nkilib.errors import ConfigError
from nkilib.selftest import survey
from nkilib.selftest.checks import PROBED
from nkilib.selftest.forms import Form, form_of, read_table, write_table
from nkilib.sim.kernel import jit
from nkilib.sim.run import trace_kernel
from nkilib.targets import TRN1, TRN2, TRN3, Target, get_target
from validation.conformance import examples, traced
from validation.conformance.case import Examples, Library
from validation.conformance.run import library_cases

TARGETS = (TRN1, TRN2, TRN3)
_ROOT = Path(__file__).parents[2]
CITED = Path(__file__).with_name("cited_forms.txt")
TRACED = Path(__file__).with_name("traced_forms.txt")
_PAGE = _ROOT / "docs" / "conformance.md"

_TRACED_HEADER = """\
# Forms that AWS's kernels emit on our simulator, each under the first kernel seen to emit it.
# Written by: make probes SDK=checkout LIBRARY=checkout
"""
_PROBED_HEADER = """\
# Forms that our kernels emit and that have no precedent. Each line is one probe of the selftest.
# Written by: make probes
"""

Precedents = dict[int, dict[Form, str]]  # by generation: each form, and a kernel that has it
Places = dict[Form, set[str]]  # each form, and the source lines that emit it


def recorded() -> Precedents:
    precedents: Precedents = defaultdict(dict)
    for path in (TRACED, CITED):
        for generation, source, form in read_table(path.read_text(encoding="utf-8")):
            precedents[generation].setdefault(form, source)
    return precedents


def emitted(target: Target) -> Places:
    return {
        form: {f"{os.path.relpath(file, _ROOT)}:{line}" for file, line in sources}
        for form, sources in survey.usage(target).lines.items()
    }


def nearest(form: Form, known: dict[Form, str]) -> Form | None:
    """The form of the same instruction that differs in the fewest words."""

    def words(each: Form) -> set[str]:
        parts = {f"{role}={part}" for role, tile in each.tiles for part in str(tile).split(":")}
        return {each.engine, *(f"{key}={value}" for key, value in each.options), *parts}

    candidates = sorted((each for each in known if each.name == form.name), key=str)
    return min(candidates, key=lambda each: len(words(each) ^ words(form)), default=None)


def report() -> None:
    """Print each form without precedent, where we emit it, and the nearest that has one."""
    precedents, ours = recorded(), {target: emitted(target) for target in TARGETS}
    for target, places in ours.items():
        known = precedents[target.generation]
        print(f"\n## Forms without precedent on gen{target.generation}\n")
        for form in sorted(places.keys() - known.keys(), key=str):
            print(f"{form}\n    at {', '.join(sorted(places[form]))}")
            if near := nearest(form, known):
                print(f"    nearest: {near} ({known[near]})")
    print(f"\n{_counts(precedents, ours)}")


def _counts(precedents: Precedents, ours: dict[Target, Places]) -> str:
    lines = [
        "| Generation | Forms in our kernels | With precedent | Without, each with a probe |",
        "|---|---|---|---|",
    ]
    for target, places in ours.items():
        new = len(places.keys() - precedents[target.generation].keys())
        name = f"gen{target.generation} ({target.name})"
        lines.append(f"| {name} | {len(places)} | {len(places) - new} | {new} |")
    return "\n".join(lines)


def _aws_calls(sdk: Path, checkout: Path) -> Iterator[tuple[str, Any, dict[str, Any], Target]]:
    """The manual's examples are written for gen2 and gen3; the library is tested from gen3 on."""
    library = Library(checkout)
    for case in examples.cases(Examples(sdk)):
        call = case.build()
        source = f"aws-neuron-sdk, {case.kernel}"
        yield source, jit(call.kernel)[1], call.arguments, get_target(case.target)
    for case in library_cases(library):
        call = case.build()
        for target in (TRN2, TRN3):
            source = f"nki-library, {case.kernel}"
            yield source, jit(call.kernel)[case.cores], call.arguments, target
    for path, arguments in traced.calls(library):
        for target in (TRN2, TRN3):
            source = f"nki-library, {path.rpartition('.')[2]}"
            yield source, jit(library.get(path))[1], arguments, target


def trace_aws(sdk: Path, library: Path) -> str:
    """The text of the record."""
    sources: dict[tuple[int, Form], str] = {}
    with survey.leniently(), contextlib.redirect_stdout(io.StringIO()):  # the library logs
        for source, kernel, arguments, target in _aws_calls(sdk, library):
            _, trace = trace_kernel(kernel, (), arguments, target=target, compute=False)
            for form in {form_of(instruction) for core in trace.cores for instruction in core}:
                sources.setdefault((target.generation, form), source)
    rows = ((generation, source, form) for (generation, form), source in sources.items())
    return _TRACED_HEADER + write_table(rows)


def update() -> None:
    """Give every form without precedent a probe, and put the counts in the docs."""
    precedents, ours = recorded(), {target: emitted(target) for target in TARGETS}
    rows = [
        (target.generation, "", form)
        for target, places in ours.items()
        for form in places.keys() - precedents[target.generation].keys()
    ]
    write_file(PROBED, _PROBED_HEADER + write_table(rows))
    page.refresh(_PAGE, {"precedent": _counts(precedents, ours)})
    print(_counts(precedents, ours))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m validation.conformance.precedent", description=__doc__
    )
    parser.add_argument(
        "--update", action="store_true", help="rewrite the table of probes and the docs' counts"
    )
    parser.add_argument("--sdk", type=Path, help="with --library: record AWS's forms afresh")
    parser.add_argument("--library", type=Path, help="a checkout of aws-neuron/nki-library")
    options = parser.parse_args(argv)
    if options.sdk or options.library:
        if not (options.sdk and options.library and options.update):
            parser.error("recording AWS's forms takes all of --update, --sdk and --library")
        try:
            write_file(TRACED, trace_aws(options.sdk, options.library))
        except ConfigError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
    if options.update:
        update()
    else:
        report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
