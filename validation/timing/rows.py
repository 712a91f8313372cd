"""The published measurements, each with the launch that reproduces it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_lowercase
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from nkilib.sim.timing import Profile
from nkilib.sim.timing.accuracy import Bound
from validation.timing import attention, elementwise, mamba, matmul, streaming

Launch = tuple[Any, tuple[Any, ...]]  # a kernel and its arguments
Shapes = Callable[[int], list[tuple[int, int]]]  # of the arguments, given `shrink`

_REPEATS = 400
_READ_BYTES = 872e6


def _total_us(profile: Profile) -> float:
    return profile.time_us


@dataclass(frozen=True)
class Row:
    """One figure measured on a device by someone else."""

    name: str
    what: str
    target: str
    bound: Bound
    measured: float
    unit: str
    source: str  # a key of the list in docs/timing-model.md
    launch: Callable[..., Launch]
    fitted: bool = False  # a constant or rule was set from this row, so it validates nothing
    figure: Callable[[Profile], float] = _total_us
    # If over 1, `launch(shrink=n)` runs one n-th of a long uniform outer loop, for the tests.
    shrink: int = 1
    gated: bool = True  # a miss may fail the check; the further rows are only reported

    @property
    def number(self) -> str:
        return self.name.rstrip(ascii_lowercase)

    @property
    def is_whole_kernel(self) -> bool:
        """False for an interval, a rate or one phase."""
        return self.figure is _total_us


def _zeros(*shape: int, dtype: Any = np.float32) -> Any:
    return np.zeros(shape, dtype)


def _matmul(kernel: Any, dtype: Any, *blocks: int, shrink: int = 1) -> Launch:
    # The blocked kernel's outer loop is over N, the others' over M.
    m, n = (4096, 8192 // shrink) if kernel is matmul.blocked else (4096 // shrink, 8192)
    return kernel, (_zeros(8192, m, dtype=dtype), _zeros(8192, n, dtype=dtype), *blocks)


def _add(length: int, rows: int, columns: int, prebuilt: bool = False, shrink: int = 1) -> Launch:
    length //= shrink
    shape = (length, 1) if columns == 1 else (rows, length // rows)
    return streaming.add, (_zeros(*shape), _zeros(*shape), rows, columns, prebuilt)


def _copy(dtype: Any, *shape: int) -> Launch:
    return streaming.copy, (_zeros(*shape, dtype=dtype),)


def _back_to_back(moving: int) -> Launch:
    tiles = _zeros(128, 128, dtype=bfloat16), _zeros(128, moving, dtype=bfloat16)
    return matmul.back_to_back, (*tiles, _REPEATS)


def _read_all(kilobytes: int) -> Launch:
    count = round(_READ_BYTES / (128 * 1024 * kilobytes))
    return streaming.read_all[2], (_zeros(count, 128, 512 * kilobytes, dtype=bfloat16),)


def _causal(tokens: int, shrink: int = 1) -> Launch:
    heads = (32 // shrink, 8 // shrink, 8 // shrink)
    return attention.causal[2], tuple(_zeros(n, tokens, 128, dtype=bfloat16) for n in heads)


def _whole_rows(fused_sum: bool) -> Launch:
    return attention.whole_rows, (*(_zeros(4096, 64) for _ in "qkv"), fused_sum)


def _one_head(kernel: Any, *options: bool) -> Launch:
    return kernel, (*(_zeros(128, 4096) for _ in "qkv"), *options)


def _mamba(kernel: Any, channels: int, tokens: int, *options: Any, shrink: int = 1) -> Launch:
    channels //= shrink
    shapes = [(channels, tokens)] * 2 + [(channels, 16)] + [(16, tokens)] * 2
    return kernel, (*(_zeros(*shape) for shape in shapes), *options)


def _interval_ns(engine: str, profile: Profile) -> float:
    """The time between starts on one engine, once it has warmed up."""
    starts = [span.start_ns for span in profile.timeline[0, engine]][-_REPEATS // 2 :]
    return (starts[-1] - starts[0]) / (len(starts) - 1)


def _data_phase_ns(profile: Profile) -> float:
    spans = profile.timeline[0, "dma"]
    return sum(span.end_ns - span.start_ns for span in spans if span.step is spans[0].step)


def _gb_per_s(profile: Profile) -> float:
    return profile.hbm_bytes / profile.time_us / 1000


def _matmul_rows() -> list[Row]:
    stages: list[tuple[str, Any, tuple[int, ...], int]] = [
        ("both tiles loaded at every k", matmul.reloading, (), 32),
        ("loads hoisted", matmul.hoisted, (1,), 32),
        ("2x2 output blocks", matmul.hoisted, (2,), 16),
        ("all axes blocked", matmul.blocked, (16, 2, 8), 8),
    ]
    trn2: list[tuple[Bound, float]] = [
        ("dma", 39890), ("tensor", 28200), ("tensor", 28420), ("tensor", 28300)
    ]  # fmt: skip
    trn1: list[tuple[Bound, float]] = [
        ("dma", 51800), ("dma", 42960), ("dma", 22070), ("tensor", 6970)
    ]  # fmt: skip
    rows = []
    for n, (what, kernel, blocks, shrink) in enumerate(stages):
        launch = partial(_matmul, kernel, bfloat16, *blocks)
        bf16 = Row(f"13{'abcd'[n]}", f"bf16 matmul, {what}", "trn1", *trn1[n], "us", "M", launch)
        if kernel is matmul.blocked:
            # As published, the fp32 tiles need 224 KiB a partition and the compiler spills.
            blocks = (8, *blocks[1:])
        launch = partial(_matmul, kernel, np.float32, *blocks)
        fp32 = Row(str(n + 1), f"fp32 matmul, {what}", "trn2", *trn2[n], "us", "K", launch, n < 2)
        rows += [replace(fp32, shrink=shrink), replace(bf16, shrink=shrink)]
    return rows


def _streaming_rows() -> list[Row]:
    def add(
        name: str, measured: float, length: int, rows: int, columns: int, shrink: int = 1
    ) -> Row:
        prebuilt = name.startswith("7")
        what = f"add {length:,} in [{rows}, {columns}] tiles{', DGE off' if prebuilt else ''}"
        launch = partial(_add, length, rows, columns, prebuilt)
        fitted = not prebuilt
        return Row(name, what, "trn2", "dma", measured, "us", "S", launch, fitted, shrink=shrink)

    def transpose() -> Launch:
        return streaming.transpose, (_zeros(1024, 1024),)

    def data_phase(name: str, measured: float, *shape: int) -> Row:
        what, launch = f"data phase of a {list(shape)} bf16 load", partial(_copy, bfloat16, *shape)
        return Row(name, what, "trn2", "dma", measured, "ns", "D", launch, figure=_data_phase_ns)

    rows = [
        add("5a", 37308, 25600, 1, 1, shrink=64),
        add("5b", 378, 25600, 128, 1),
        add("6a", 186, 25600, 128, 2),
        add("6b", 15, 25600, 128, 200),
        add("7a", 28, 256000, 128, 2000),
        add("7b", 26, 256000, 128, 1000),
        Row("8", "transpose 1024 x 1024", "trn2", "dma", 86, "us", "S", transpose, fitted=True),
        data_phase("9a", 1416, 4, 4096),
        data_phase("9b", 468, 128, 128),
    ]
    for letter, size, rate in zip("abcd", (4, 8, 16, 32), (588, 617, 647, 657), strict=True):
        what, launch = f"two cores read {size} KB a partition", partial(_read_all, size)
        rows.append(
            Row(f"11{letter}", what, "trn2", "dma", rate, "GB/s", "E", launch, True, _gb_per_s)
        )
    return rows


def _compute_rows() -> list[Row]:
    rows = []
    interval = partial(_interval_ns, "tensor")
    for letter, size, ns in zip("abcd", (1, 128, 256, 512), (38.6, 59.5, 112.8, 219), strict=True):
        what, launch = f"matmul interval, moving size {size}", partial(_back_to_back, size)
        rows.append(
            Row(f"10{letter}", what, "trn2", "tensor", ns, "ns", "E", launch, True, interval)
        )
    for letter, tokens, us in zip("abc", (256, 1024, 4096), (90, 316, 2207), strict=True):
        what, launch = f"causal attention, {tokens} tokens, two cores", partial(_causal, tokens)
        shrink = 8 if tokens == 4096 else 1
        rows.append(
            Row(f"12{letter}", what, "trn2", "vector", us, "us", "E", launch, shrink=shrink)
        )
    launch = partial(_whole_rows, False)
    return [
        *rows,
        Row("14", "attention, whole rows", "trn1", "vector", 558, "us", "U", launch, True),
    ]


def _further_rows() -> list[Row]:
    """More figures from the same publishers, most of kernels whose lowering must be guessed."""

    def scan(name: str, what: str, us: float, source: str, kernel: Any, *shape: Any) -> Row:
        what = f"Mamba {what}, {shape[0]} x {shape[1]}"
        launch, shrink = partial(_mamba, kernel, *shape), max(1, shape[0] // 256)
        return Row(name, what, "trn1", "vector", us, "us", source, launch, shrink=shrink)

    def head(name: str, what: str, bound: Bound, us: float, kernel: Any, *options: bool) -> Row:
        launch = partial(_one_head, kernel, *options)
        fitted = kernel is attention.tile_by_tile
        return Row(name, f"attention {what}", "trn1", bound, us, "us", "U", launch, fitted)

    def chain() -> Launch:
        return streaming.scalar_chain, (_zeros(128, 1), _REPEATS)

    first, later = mamba.states_outermost, mamba.channels_outermost
    fused, copy = partial(_whole_rows, True), partial(_copy, np.float32, 128, 1024)
    interval = partial(_interval_ns, "scalar")
    rows = [
        scan("15a", "v1", 172.93, "F", first, 256, 512),
        scan("15b", "v1", 2340, "F", first, 4096, 512),
        scan("15c", "v1", 636, "U", first, 256, 2048),
        scan("16a", "v2", 1610, "F", later, 4096, 512, 512),
        scan("16b", "v2 with its invariant hoisted", 1610, "F", later, 4096, 512, 512, True),
        scan("16c", "v2", 8900, "F", later, 4096, 2048, 2048),
        scan("17a", "v3", 6600, "F", later, 4096, 2048, 512),
        scan("17b", "v3", 27800, "F", later, 4096, 8192, 512),
        Row("18", "as 14, exp and sum fused", "trn1", "vector", 437, "us", "U", fused, fitted=True),
        head("19a", "through HBM", "dma", 3093, attention.through_hbm),
        head("19b", "tile by tile", "vector", 411, attention.tile_by_tile, True),
        head("19c", "tile by tile, one maximum", "vector", 293, attention.tile_by_tile, False),
        Row(
            "20",
            "32 KiB on one DMA engine",
            "trn1",
            "dma",
            1810,
            "ns",
            "P",
            copy,
            False,
            _data_phase_ns,
        ),
        Row(
            "21",
            "dependent one-element Scalar ops",
            "trn1",
            "vector",
            189,
            "ns",
            "P",
            chain,
            True,
            interval,
        ),
    ]
    return [replace(row, gated=False) for row in rows]


def _sustained_rows() -> list[Row]:
    """Rates kept up over many runs on trn1 and inf2, each turned into the time of one run."""
    side, read_bytes = 8192, 2**31

    def product(name: str, chip: str, bound: Bound, tflops: float, tiles: int, width: int) -> Row:
        def launch(shrink: int = 1) -> Launch:
            operands = (_zeros(side, n, dtype=bfloat16) for n in (side, side // shrink))
            return matmul.wide_loads, (*operands, tiles, width)

        what = f"bf16 matmul, left loads {tiles * 128} wide, moving size {width}"
        us, fitted = 2 * side**3 / tflops / 1e6, name.endswith("a")
        return Row(name, what, chip, bound, us, "us", "N", launch, fitted, shrink=16)

    def read(name: str, gb_per_s: float, width: int) -> Row:
        def launch(shrink: int = 1) -> Launch:
            count = read_bytes // (128 * width * 2 * shrink)
            return streaming.sum_all, (_zeros(count, 128, width, dtype=bfloat16),)

        what, us = f"read and sum 2 GiB in [128, {width}] tiles", read_bytes / gb_per_s / 1e3
        return Row(name, what, "trn1", "dma", us, "us", "N", launch, shrink=32)

    return [
        product("22a", "trn1", "tensor", 78.6, 8, 512),
        product("22b", "trn1", "tensor", 71.72, 4, 512),
        product("22c", "trn1", "tensor", 61.86, 8, 256),
        product("22d", "trn1", "dma", 51.80, 2, 512),
        product("22e", "trn1", "dma", 28.16, 1, 512),
        product("23a", "inf2", "tensor", 56.85, 8, 512),
        read("24a", 269.5, 2048),
        read("24b", 208.4, 512),
    ]


def _fp32_rows() -> list[Row]:
    """The kernels of source A for which the compiler neither spilled nor changed the loads."""

    def row(name: str, what: str, us: float, kernel: Any, shrink: int, shapes: Shapes) -> Row:
        def launch(shrink: int = 1) -> Launch:
            return kernel, tuple(_zeros(*shape) for shape in shapes(shrink))

        bound: Bound = "tensor" if "matmul" in what else "vector"
        what = f"fp32 {what}"
        return Row(
            name, what, "trn1", bound, us, "us", "A", launch, shrink=shrink, gated=bound == "tensor"
        )

    def blocks(n: int) -> list[tuple[int, int]]:
        return [(2048, 4096 // n), (2048, 10944)]

    def normed(n: int) -> list[tuple[int, int]]:
        return [(4096 // n, 1024), (1024, 2048)]

    def rotated(n: int) -> list[tuple[int, int]]:
        return [(rows, 2**18 // n) for rows in (128, 64, 64)]

    return [
        row("25", "matmul, blocks of 1024 x 1024", 9610, matmul.square_blocks, 4, blocks),
        row("26", "RMSNorm and matmul", 1056, matmul.after_rmsnorm, 1, normed),
        row("27", "RoPE", 4333, elementwise.rope, 8, rotated),
        row("28", "SiLU", 1333, elementwise.silu, 1, lambda _: [(4096, 7168)]),
        # The source masks off half of the last 128 rows, which saves its instructions no time.
        row("29", "AdamW", 2000, elementwise.adamw, 2, lambda n: [(11008 // n, 2048)] * 4),
    ]


ROWS = sorted(
    [
        *_matmul_rows(),
        *_streaming_rows(),
        *_compute_rows(),
        *_further_rows(),
        *_sustained_rows(),
        *_fp32_rows(),
    ],
    key=lambda row: (int(row.number), row.name),
)
