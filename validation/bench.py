"""`nkilib bench`, with AWS's own kernels beside ours when they are at hand."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from nkilib.bench.attention import (
    FULL_PREFILL,
    attention_row,
    attention_stage,
    decode,
    full_decode,
    prefill,
)
from nkilib.bench.full_attention import CHUNK, LLAMA, LLAMA_RANK
from nkilib.bench.modelled import KernelCall, model
from nkilib.bench.results import DoesNotRunError, Row, Section, Timing, faster_than
from nkilib.cli import bench
from nkilib.errors import NkilibError
from nkilib.sim import SimulationError
from nkilib.sim.kernel import jit
from nkilib.targets import INF2, TRN1, TRN2, Target
from nkilib.workload import DECODE, HEADLINE, Workload, placeholder_arguments, roofline
from nkilib.workload.roofline import attention_roofline
from validation.conformance import decode as aws_decode
from validation.conformance import prefill as aws_prefill
from validation.conformance.case import Call, Library
from validation.default_mode import default_mode

# AWS's kernels need a multiple of 128, and NxD Inference pads GPT-OSS to this. Ours gets it too.
PADDED_HIDDEN = 3072
PREFILL = replace(HEADLINE, hidden=PADDED_HIDDEN)
# attention_block_tkg takes one KV head, and NxD Inference gives it a flat bf16 cache of one window.
STEP = replace(DECODE, hidden=PADDED_HIDDEN, q_heads=8, kv_heads=1, cache_dtype="bf16")

AS_SHIPPED = "AWS's swa_fused_cte, as shipped"
SBUF_LEFT_FREE = "AWS's swa_fused_cte, SBUF addresses left to the compiler"
_FUSED_MODULE = "experimental.attention.swa_fused_cte"


def _launches(*calls: Call) -> list[KernelCall]:
    return [(call.kernel, call.arguments) for call in calls]


def _fused_prefill(library: Library, w: Workload) -> list[KernelCall]:
    kernel = library.get(f"{_FUSED_MODULE}.swa_fused_cte")
    return [(kernel, placeholder_arguments(w))]


@contextlib.contextmanager
def _sbuf_left_free() -> Iterator[None]:
    """Ignore the addresses that a kernel gives its SBUF tiles."""
    import nki.language as nl

    ndarray = nl.ndarray

    def unplaced(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("buffer") is nl.sbuf:
            kwargs.pop("address", None)
        return ndarray(*args, **kwargs)

    with mock.patch.object(nl, "ndarray", unplaced):
        yield


def _unfused_prefill(library: Library, w: Workload) -> list[KernelCall]:
    """NxD Inference's three calls. What it leaves to the compiler around them is not counted."""
    shape = {"tokens": w.tokens, "q_heads": w.q_heads, "d_head": w.d_head}
    qkv = aws_prefill.qkv(library, hidden=w.hidden, rope=True, kv_heads=w.kv_heads, **shape)
    output = aws_prefill.output_projection_cte(library, hidden=w.hidden, **shape)
    return [*_launches(qkv), *_attention_cte(library, w), *_launches(output)]


def _attention_cte(library: Library, w: Workload) -> list[KernelCall]:
    """Only full attention is given cached tokens, and those as one contiguous bf16 tensor."""
    call = aws_prefill.attention_cte(
        library,
        tokens=w.tokens,
        q_heads=w.q_heads,
        kv_heads=w.kv_heads,
        d_head=w.d_head,
        window=w.window,
        prior=0 if w.window else w.priors[0],
        sinks=w.sink,
        transposed_output=True,
    )
    return _launches(call)


def _fused_decode(library: Library, w: Workload) -> list[KernelCall]:
    shape = {"batch": w.batch, "hidden": w.hidden, "q_heads": w.q_heads, "d_head": w.d_head}
    # A window has a flat cache, and full attention a paged one.
    context, block_size = (w.window, 0) if w.window else (w.priors[0] + 1, w.block_size)
    cache = {"context": context, "block_size": block_size}
    return _launches(aws_decode.attention_block_tkg(library, cores=2, **shape, **cache))


def _aws_row(
    name: str,
    build: Callable[[Library, Workload], list[KernelCall]],
    library: Library,
    workload: Workload,
    target: Target,
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Row:
    @cache
    def measure() -> Timing:
        bound_of = attention_roofline if build is _attention_cte else roofline
        bound = bound_of(workload, target, target.max_cores)
        # The library logs its tiling.
        with default_mode(), setting(), contextlib.redirect_stdout(io.StringIO()):
            try:
                calls = [(jit(kernel), given) for kernel, given in build(library, workload)]
                return model(target, target.max_cores, calls, bound)
            except ModuleNotFoundError as error:  # AWS builds the decode mask with torch
                raise DoesNotRunError(f"install {error.name}") from error
            except SimulationError as error:
                if error.rule != "G3":
                    raise
                raise DoesNotRunError(f"uses an instruction that {target.name} lacks") from error

    return Row(name, target.name, target.max_cores, measure)


def fused_peer_section(library: Library, workload: Workload = HEADLINE) -> Section:
    def theirs(name: str, target: Target, *setting: Any) -> Row:
        return _aws_row(name, _fused_prefill, library, workload, target, *setting)

    def ours(name: str, other: Row) -> Row:
        return attention_row(name, prefill, workload, TRN2, faster_than(other, 1))

    shipped, free = theirs(AS_SHIPPED, TRN2), theirs(SBUF_LEFT_FREE, TRN2, _sbuf_left_free)
    rows = [theirs(AS_SHIPPED, target) for target in (TRN1, INF2)]
    rows += [shipped, ours("ours, against it as shipped", shipped)]
    rows += [free, ours("ours, against it without addresses", free)]
    return Section("fused_peer", "Against AWS's own swa_fused_cte, at the headline", rows)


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
    return Section(
        "peers",
        f"Against NxD Inference's kernels, at hidden size {PADDED_HIDDEN}",
        rows,
    )


def full_peer_section(library: Library) -> Section:
    """The benchmark's shapes of full attention, as near as AWS's kernels take them."""
    padded = {"hidden": PADDED_HIDDEN}
    three, tkg = "three prefill kernels", "attention_block_tkg"
    prefills = {
        "4096": replace(FULL_PREFILL, prior=0, **padded),
        "512 after 15,872": replace(CHUNK, **padded),
    }
    decodes = {
        "8 x 8192": full_decode(8, 8192, replace(STEP, q_heads=16)),
        "32 x 4096": full_decode(32, 4096, STEP),
        "16 x 4096, heads of 128": full_decode(
            16, 4096, replace(LLAMA_RANK, q_heads=4, kv_heads=1)
        ),
    }
    rows = []
    for their_name, build, our_name, calls, workloads in (
        (three, _unfused_prefill, "swa_fused_cte", prefill, prefills),
        ("attention_cte", _attention_cte, "paged_attention", attention_stage, {"4096": LLAMA}),
        (tkg, _fused_decode, "swa_fused_tkg", decode, decodes),
    ):
        for size, w in workloads.items():
            theirs = _aws_row(f"AWS's {their_name}, {size}", build, library, w, TRN2)
            ours = attention_row(f"{our_name}, {size}", calls, w, TRN2, faster_than(theirs))
            rows += [theirs, ours]
    return Section("full_peers", "Against NxD Inference's kernels, on full attention", rows)


def sections(checkout: Path | None) -> list[Section]:
    """The comparisons that a checkout, or else the installed SDK, has the kernels for."""
    if checkout is None:
        # Beside the SDK, the name of AWS's fused kernel leads to ours.
        return _core_sections(Library()) if Library.is_installed() else []
    library = Library(checkout)
    fused = checkout.joinpath("src", "nkilib_src", "nkilib", *_FUSED_MODULE.split("."))
    has_fused = fused.with_suffix(".py").is_file()
    return [*([fused_peer_section(library)] if has_fused else []), *_core_sections(library)]


def _core_sections(library: Library) -> list[Section]:
    return [peer_section(library), full_peer_section(library)]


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
        return bench.run(args, sections(args.library))
    except (NkilibError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
