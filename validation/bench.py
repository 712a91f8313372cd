"""`nkilib bench`, with AWS's own kernels beside ours when they are at hand."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

from nkilib.bench.attention import attention_row, decode, prefill
from nkilib.bench.modelled import model
from nkilib.bench.results import DoesNotRunError, Row, Section, Timing, faster_than
from nkilib.cli import bench
from nkilib.errors import NkilibError
from nkilib.sim import SimulationError
from nkilib.sim.kernel import jit
from nkilib.sim.run import STRICT_VARIABLE
from nkilib.targets import TRN1, TRN2, Target
from nkilib.workload import DECODE, HEADLINE, Workload, roofline
from validation.conformance import decode as aws_decode
from validation.conformance import prefill as aws_prefill
from validation.conformance.case import Call, Library

# AWS's kernels need a multiple of 128, and NxD Inference pads GPT-OSS to this. Ours gets it too.
PADDED_HIDDEN = 3072
PREFILL = replace(HEADLINE, hidden=PADDED_HIDDEN)
# attention_block_tkg takes one KV head, and NxD Inference gives it a flat bf16 cache of one window.
STEP = replace(DECODE, hidden=PADDED_HIDDEN, q_heads=8, kv_heads=1, cache_dtype="bf16")


def _unfused_prefill(library: Library, w: Workload) -> list[Call]:
    """NxD Inference's three calls. What it leaves to the compiler around them is not counted."""
    shape = {"tokens": w.tokens, "q_heads": w.q_heads, "d_head": w.d_head}
    heads = {"kv_heads": w.kv_heads, **shape}
    return [
        aws_prefill.qkv(library, hidden=w.hidden, rope=True, **heads),
        aws_prefill.attention_cte(
            library, window=w.window, sinks=True, transposed_output=True, **heads
        ),
        aws_prefill.output_projection_cte(library, hidden=w.hidden, **shape),
    ]


def _fused_decode(library: Library, w: Workload) -> list[Call]:
    shape = {"batch": w.batch, "hidden": w.hidden, "q_heads": w.q_heads, "d_head": w.d_head}
    return [aws_decode.attention_block_tkg(library, cores=2, context=w.window, **shape)]


def _aws_row(
    name: str,
    build: Callable[[Library, Workload], list[Call]],
    library: Library,
    workload: Workload,
    target: Target,
) -> Row:
    @cache
    def measure() -> Timing:
        bound = roofline(workload, target, target.max_cores)
        # Strict mode holds our own cautious readings; and the library logs its tiling.
        with (
            mock.patch.dict(os.environ, {STRICT_VARIABLE: "0"}),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            try:
                calls = [(jit(call.kernel), call.arguments) for call in build(library, workload)]
                return model(target, target.max_cores, calls, bound)
            except ModuleNotFoundError as error:  # AWS builds the decode mask with torch
                raise DoesNotRunError(f"install {error.name}") from error
            except SimulationError as error:
                if error.rule != "G3":
                    raise
                raise DoesNotRunError(f"uses an instruction that {target.name} lacks") from error

    return Row(name, target.name, target.max_cores, measure)


def peer_section(library: Library) -> Section:
    rows = []
    for target, factor in ((TRN1, 1), (TRN2, 2)):
        theirs = _aws_row("AWS's three prefill kernels", _unfused_prefill, library, PREFILL, target)
        goal = faster_than(theirs, factor)
        rows += [theirs, attention_row("swa_fused_cte", prefill, PREFILL, target, goal)]
    for batch in (1, 16):
        step, size = replace(STEP, batch=batch), f"batch {batch}"
        theirs = _aws_row(f"AWS's attention_block_tkg, {size}", _fused_decode, library, step, TRN2)
        goal = faster_than(theirs, 1.15)
        rows += [theirs, attention_row(f"swa_fused_tkg, {size}", decode, step, TRN2, goal)]
    return Section("peers", f"Against AWS's kernels, at hidden size {PADDED_HIDDEN}", rows)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.bench", description=__doc__)
    parser.add_argument(
        "--library",
        type=Path,
        help="a checkout of aws-neuron/nki-library (default: the SDK's installed nkilib.core)",
    )
    bench.add_arguments(parser)
    args = parser.parse_args(argv)
    try:
        has_peers = args.library or Library.is_installed()
        return bench.run(args, [peer_section(Library(args.library))] if has_peers else [])
    except (NkilibError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
