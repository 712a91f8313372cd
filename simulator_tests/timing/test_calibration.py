"""The published measurements, with the long ones extrapolated from a part."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import accuracy
from nkilib.targets import get_target
from validation.default_mode import default_mode
from validation.timing import attention, elementwise, mamba, matmul, streaming
from validation.timing.__main__ import main
from validation.timing.check import (
    Result,
    by_kind,
    constants_table,
    error_range,
    failures,
    model,
    summary,
)
from validation.timing.rows import ROWS

PAGE = (Path(__file__).parents[2] / "docs" / "timing-model.md").read_text(encoding="utf-8")
BY_NAME = {row.name: row for row in ROWS}


def documented(row):
    """A row's line in the docs, and the modelled figure in it."""
    (line,) = re.findall(rf"^\| {row.name} \|.* \| {row.target} \|.*$", PAGE, re.MULTILINE)
    return line, float(line.split("|")[8].split()[0].replace(",", ""))


def test_the_model_meets_its_limits_and_the_docs_show_its_figures():
    results = [model(row, quick=True) for row in ROWS]
    assert failures(results) == []
    for result in results:
        line, shown = documented(result.row)
        if result.row.shrink == 1:
            assert line == str(result)
        else:
            assert result.modelled == pytest.approx(shown, rel=0.06), result.row.name


def test_the_stated_errors_are_those_of_the_rows():
    results = [Result(row, documented(row)[1], 0) for row in ROWS]
    assert "\n".join(summary(results)) in PAGE
    ranges = {kind: error_range(rows) for kind, rows in by_kind(results).items()}
    for chip, errors in accuracy.ERRORS.items():
        assert errors == {bound: ranges[chip, bound] for bound in accuracy.BOUNDS}


def test_a_kernel_takes_the_errors_of_every_engine_that_it_keeps_half_busy():
    trn2, errors = get_target("trn2"), accuracy.ERRORS["trn2"]
    assert accuracy.error_range(trn2, {"tensor": 100, "dma": 49}) == errors["tensor"]
    assert accuracy.error_range(trn2, {"tensor": 100, "dma": 50})[1] == errors["dma"][1]
    assert accuracy.error_range(trn2, {"tensor": 1, "scalar": 9}) == errors["vector"]
    assert accuracy.error_range(get_target("inf2"), {"dma": 1}) == accuracy.ERRORS["trn1"]["dma"]
    assert accuracy.error_range(get_target("trn3"), {"dma": 1}) is None


def test_the_docs_show_the_constants():
    assert constants_table() in PAGE


@pytest.mark.parametrize(
    ("name", "error", "complaints"),
    [("4", 0.09, 0), ("4", 0.11, 1), ("8", 0.16, 1), ("14", -0.24, 0), ("14", -0.26, 1)],
)
def test_each_limit_can_fail(name, error, complaints):
    row = replace(BY_NAME[name], measured=100)
    assert len(failures([Result(row, 100 * (1 + error), 100)])) == complaints


def test_the_command_prints_chosen_rows_and_refuses_unknown_ones(capsys):
    assert main(["10"]) == 0
    assert capsys.readouterr().out.count("matmul interval") == 4
    with pytest.raises(SystemExit):
        main(["99"])
    assert "no row 99" in capsys.readouterr().err


# A kernel that skipped work would look fast, so each must also give the right answer.


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [(0.4 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def check(kernel, args, expected, target="trn1"):
    with default_mode():
        actual = trace_kernel(kernel, args, {}, target=get_target(target))[0].astype(np.float64)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 0.02


def attend(q, k, v, causal=False):
    weights = np.exp(q.astype(np.float64) @ k.astype(np.float64).swapaxes(-1, -2))
    weights = np.tril(weights) if causal else weights
    return weights @ v.astype(np.float64) / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("kernel", "blocks"),
    [
        (matmul.reloading, ()),
        (matmul.hoisted, (2,)),
        (matmul.blocked, (2, 2, 2)),
        (matmul.wide_loads, (2, 256)),
    ],
)
def test_matmuls_are_right(kernel, blocks):
    left, right = normal((512, 512), (512, 1024))
    check(kernel, (left, right, *blocks), left.T @ right)


def test_matmuls_in_square_blocks_are_right():
    x, right = normal((1024, 1024), (1024, 1100))
    check(matmul.square_blocks, (x[:256], right[:256]), x[:256].T @ right[:256])
    check(matmul.after_rmsnorm, (x, right), x / np.sqrt(np.mean(x**2, 1, keepdims=True)) @ right)


def test_elementwise_kernels_are_right():
    w, g, m, v = normal(*[(128, 1024)] * 4)
    check(elementwise.silu, (w,), w / (1 + np.exp(-w)))
    (low, high), cos, sin = np.split(w, 2), g[:64], g[64:]
    check(
        elementwise.rope, (w, cos, sin), np.vstack([low * cos - high * sin, high * cos + low * sin])
    )
    w, v = w * 1e-3, np.abs(v) + 0.1  # small weights, so that the step shows
    step = 0.01 * (0.9 * m + 0.1 * g) / np.sqrt(999 * v + g**2)
    check(elementwise.adamw, (w, g, m, v), w * (1 - 1e-5) - step)


def test_streaming_kernels_are_right():
    a, b = normal((256, 256), (256, 256))
    check(streaming.add, (a, b, 128, 64), a + b)
    check(streaming.sum_all, (a.reshape(2, 128, 256),), (a[:128] + a[128:]).sum(1, keepdims=True))
    check(streaming.transpose, (a,), a.T)


@pytest.mark.parametrize("option", [False, True])
def test_unmasked_attention_is_right(option):
    q, k, v = normal(*[(512, 128)] * 3)
    check(attention.whole_rows, (q, k, v, option), attend(q, k, v))
    transposed = [np.ascontiguousarray(x.T) for x in (q, k, v)]
    check(attention.tile_by_tile, (*transposed, option), attend(q, k, v))
    check(attention.through_hbm, transposed, attend(q, k, v))


def test_causal_attention_is_right():
    q, k, v = normal((2, 1024, 128), (1, 1024, 128), (1, 1024, 128), dtype=bfloat16)
    check(attention.causal[2], (q, k, v), attend(q, k, v, causal=True), "trn2")


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (mamba.states_outermost, ()),
        (mamba.channels_outermost, (512,)),
        (mamba.channels_outermost, (1024, True)),
    ],
)
def test_mamba_is_right(kernel, options):
    delta, u, a, b, c = normal((128, 1024), (128, 1024), (128, 2), (2, 1024), (2, 1024))
    delta, a = np.abs(delta), -np.abs(a)
    state, expected = np.zeros(a.shape), np.zeros(delta.shape)
    for t in range(1024):
        state = np.exp(delta[:, t, None] * a) * state + np.outer(delta[:, t] * u[:, t], b[:, t])
        expected[:, t] = state @ c[:, t]
    check(kernel, (delta, u, a, b, c, *options), expected)
