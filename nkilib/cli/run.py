"""``nkilib run``: prefill a model's layer shard on the simulator, chunk by chunk, and judge it."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from nkilib._own_kernels import swa_fused_cte
from nkilib.cli import options
from nkilib.errors import ConfigError
from nkilib.launch import Launcher
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay
from nkilib.workload import (
    HEADLINE,
    OUTPUT_LIMIT,
    Expected,
    Verdict,
    Workload,
    build_arguments,
    chunk_arguments,
    roofline,
)

_DEFAULT = replace(HEADLINE, tokens=2048, prior=0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chunks",
        type=int,
        default=2,
        metavar="N",
        help="calls to split the tokens over (default: 2)",
    )
    options.add_config_options(parser)
    options.add_chip_options(parser)
    options.add_shape_options(parser, _DEFAULT)


def run(args: argparse.Namespace) -> int:
    chip, layers = options.simulator_from(args), options.model_layers(args, _DEFAULT)
    workloads = list(dict.fromkeys(options.workload_from(args, layer) for layer in layers))
    if not 1 <= args.chunks <= workloads[0].tokens:
        raise ConfigError(f"--chunks is {args.chunks}; use 1 to {workloads[0].tokens} (--tokens)")
    print(f"swa_fused_cte on the simulator: {options.describe_chip(chip)}")
    verdicts: list[Verdict] = []
    for index, workload in enumerate(workloads):
        print("\n" * (index > 0) + options.describe_workload(workload), flush=True)
        verdicts += _run_layer(chip, workload, args.chunks)

    if any(verdict.problems for verdict in verdicts):
        print("\nFAILED: the results differ from the float64 reference.")
        return 1
    print(
        f"\nPassed: every token is within {OUTPUT_LIMIT:.0%} of the float64 reference, K and V are"
    )
    print("stored, and no other cache byte changed. Times are modelled, not measured on a device.")
    return 0


def _run_layer(chip: Launcher, workload: Workload, chunks: int) -> Iterator[Verdict]:
    arguments = build_arguments(workload)
    edges = [workload.tokens * index // chunks for index in range(chunks + 1)]
    for number, (start, stop) in enumerate(pairwise(edges), 1):
        priors = tuple(prior + start for prior in workload.priors)
        cached = ", ".join(map(str, priors))
        print(f"\nChunk {number}: {stop - start} new tokens after {cached} cached", flush=True)
        chunk = replace(workload, tokens=stop - start, prior=priors)
        yield _run_chunk(chip, chunk, chunk_arguments(arguments, start, stop))


def _run_chunk(chip: Launcher, chunk: Workload, arguments: dict[str, Any]) -> Verdict:
    expected = Expected(arguments, chip.target)
    results, trace = trace_kernel(swa_fused_cte[chip.cores], (), arguments, target=chip.target)
    verdict, profile = expected.judge(results), replay(trace)
    bound_us = roofline(chunk, chip.target, chip.cores).time_us
    loads = (f"{name} {us / profile.time_us:.0%}" for name, us in profile.engine_busy_us.items())
    print(f"  worst token's error  {verdict.output_error:.2%}")
    print(
        f"  modelled time        {profile.time_us:.0f} us "
        f"(roofline {bound_us:.0f} us, efficiency {bound_us / profile.time_us:.0%})"
    )
    print(f"  engine loads         {', '.join(loads)}")
    for problem in verdict.problems:
        print(f"  WRONG: {problem}")
    return verdict
