"""The published measurements, each with the launch that reproduces it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16

from nkilib.sim.timing import Profile
from validation.timing import attention, mamba, matmul, streaming

Launch = tuple[Any, tuple[Any, ...]]  # a kernel and its arguments
Bound = Literal["tensor", "vector", "dma"]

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
        rows.append(Row(f"12{letter}", what, "trn2", "dma", us, "us", "E", launch, shrink=shrink))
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


def _order(row: Row) -> tuple[int, str]:
    return int(row.name.rstrip("abcd")), row.name


ROWS = sorted([*_matmul_rows(), *_streaming_rows(), *_compute_rows(), *_further_rows()], key=_order)
