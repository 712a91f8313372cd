"""Each instruction alone costs what AWS's manual says."""

from dataclasses import replace

import pytest

from nkilib.errors import ConfigError
from nkilib.sim.timing import get_chip, replay
from nkilib.sim.timing.chips import CONSTANTS
from nkilib.sim.trace import Trace
from simulator_tests.timing.traces import (
    activation,
    copy,
    hbm,
    load,
    matmul,
    op,
    psum,
    run,
    steps,
    tile,
    view,
)


def half(size=1024, **options):
    return tile(size, "bfloat16", **options)


def cycles(instruction, target):
    (only,) = steps(instruction, chip=target)
    return only.cost.busy_ns * getattr(get_chip(target), f"{instruction.engine}_ghz")


def add(dst, left, right, function="add"):
    return op("tensor_tensor", "vector", dst, left, right, op=function)


def fp8(size):
    return tile(size, "float8_e4m3")


@pytest.mark.parametrize(
    ("target", "instruction", "expected"),
    [
        ("trn1", matmul(), 512),
        ("trn1", matmul(moving=half(1)), 64),
        ("trn1", matmul(moving=tile(512)), 2048),
        ("trn1", matmul(moving=tile(512), is_stationary_onezero=True), 1024),
        ("trn2", matmul(), 526),
        ("trn2", matmul(moving=half(1)), 93),
        ("trn2", matmul(moving=fp8(1024), stationary=fp8(256), perf_mode="double_row"), 526),
        ("trn1", op("nc_transpose", "tensor", psum(128), tile(128)), 512),
        ("trn2", op("nc_transpose", "tensor", psum(128), tile(128)), 270),
        ("trn1", copy(tile(1), tile(1)), 164),
        ("trn1", copy(half(), half()), 1084),
        ("trn2", copy(half(), half()), 316),
        ("trn2", copy(half(), psum(1024, "bfloat16")), 572),
        ("trn2", copy(half(), view(half(2048), 0, (2, 1024))), 572),
        ("trn2", copy(half(), tile(1024)), 1084),
        ("trn1", copy(tile(256), view(tile(2048), 0, (8, 256))), 572),
        ("trn2", copy(tile(8), replace(tile(8), indirect=True)), 660),
        ("trn1", add(tile(512), tile(512), tile(512)), 1084),
        ("trn1", add(tile(512), tile(512), psum()), 572),
        ("trn1", add(half(), half(), half()), 1084),
        ("trn1", add(half(), half(), half(), "maximum"), 2108),
        ("trn2", add(half(), half(), half(), "maximum"), 1084),
        ("trn1", op("reciprocal", "vector", tile(64), tile(64)), 572),
        ("trn1", op("memset", "vector", half(), value=0.0), 572),
        ("trn1", op("memset", "vector", half(), value=1.0), 1084),
        ("trn1", activation((tile(512), tile(1)), tile(512)), 636),
        ("trn2", activation((tile(512), tile(1)), tile(512)), 908),
        ("trn2", copy(half(), half(), "scalar"), 1084),
        ("trn3", copy(half(), half(), "scalar"), 572),
        ("trn1", op("iota", "gpsimd", tile(100, "int32")), 250),
        ("trn1", copy(tile(100), tile(100), "gpsimd"), 350),
    ],
)
def test_cycles(target, instruction, expected):
    assert cycles(instruction, target) == pytest.approx(expected)


def dma_ns(instruction, target="trn2"):
    return run([instruction], chip=target).engine_busy_us["dma"] * 1000


def test_a_dma_engine_serves_eight_partitions():
    one_row = 7 + 4096 / 23
    assert dma_ns(load(tile(1024, partitions=1))) == pytest.approx(one_row)
    assert dma_ns(load(tile(1024, partitions=8))) == pytest.approx(8 * one_row)
    assert dma_ns(load(tile(1024))) == pytest.approx(8 * one_row)


def test_each_contiguous_run_costs_a_descriptor():
    scattered = view(hbm(128 * 2048), 0, (2048, 128), (32, 64), (1, 16))
    expected = 8 * (64 * 7 + 4096 / 23)
    assert dma_ns(op("dma_copy", "dma", tile(1024), scattered)) == pytest.approx(expected)


def test_a_transpose_within_sbuf_runs_at_half_the_copy_rate():
    transposing = op("dma_transpose", "dma", half(), half(), src_shape=(128, 1024))
    assert dma_ns(transposing) == pytest.approx(2 * dma_ns(load(half())))


def test_a_gather_takes_gpsimd_time_per_index_and_counts_only_the_rows_it_moves():
    rows = replace(hbm(10**6), pattern=((64, 128), (1, 64)), indirect=True)
    profile = run([op("dma_copy", "dma", tile(64), rows, tile(1, "int32"))])
    assert profile.engine_busy_us["gpsimd"] == pytest.approx(0.6 + 128 * 0.01)
    assert profile.hbm_bytes == 128 * 64 * 4


@pytest.mark.parametrize(
    ("mode", "us"), [("unknown", 0.6), ("swdge", 0.6), ("hwdge", 0), ("none", 0)]
)
def test_only_software_descriptors_occupy_gpsimd(mode, us):
    assert run([load(tile(8), dge_mode=mode)], chip="trn2").engine_busy_us["gpsimd"] == us


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "on_gpsimd"),
    [
        ("trn2", (16, 128), "bfloat16", False),
        ("trn2", (8, 1, 2, 64), "bfloat16", False),
        ("trn2", (8, 1, 3, 64), "bfloat16", True),
        ("trn2", (8, 128), "bfloat16", True),
        ("trn2", (32, 128), "bfloat16", True),
        ("trn2", (128, 1, 4, 128), "bfloat16", True),
        ("trn2", (16, 128), "float32", True),
        ("inf2", (16, 128), "bfloat16", True),
    ],
)
def test_only_a_narrow_transpose_spares_gpsimd(target, shape, dtype, on_gpsimd):
    transposing = op("dma_transpose", "dma", tile(16, dtype), hbm(2048, dtype), src_shape=shape)
    assert run([transposing], chip=target).engine_busy_us["gpsimd"] == 0.6 * on_gpsimd


@pytest.mark.parametrize("engine", ["gpsimd", "vector", "scalar", "tensor"])
def test_a_barrier_occupies_the_engine_that_it_names(engine):
    shared = hbm(8)
    cores = ([op("core_barrier", "sync", shared, shared, engine=engine)] for _ in range(2))
    busy_us = run(*cores, chip="trn2").engine_busy_us
    assert {name: us for name, us in busy_us.items() if us} == {engine: 3}


@pytest.mark.parametrize("count", [1, 500])
@pytest.mark.parametrize(("target", "tflops"), [("trn1", 78.6), ("inf2", 56.85)])
def test_gen2_is_throttled_however_short_the_kernel(target, tflops, count):
    busy_us = run([matmul() for _ in range(count)], chip=target).engine_busy_us["tensor"]
    assert count * 2 * 128 * 128 * 512 / busy_us / 1e6 == pytest.approx(tflops)


def test_a_trace_of_trn1_replays_on_inf2():
    trace = run([matmul()]).trace
    assert replay(trace, get_chip("inf2")).time_us == run([matmul()], chip="inf2").time_us


def test_doubling_latencies_leaves_documented_constants_alone():
    chip = get_chip("trn2")
    doubled = chip.with_doubled_latencies()
    assert (doubled.semaphore_ns, doubled.launch_ns, doubled.dma_issue_ns) == (200, 24000, 1200)
    for name, constant in CONSTANTS.items():
        if "documented" in constant.bases:
            assert getattr(doubled, name) == getattr(chip, name)


def test_half_dma_rate_doubles_a_long_transfer():
    slow = get_chip("trn1").with_half_dma_rate()
    assert dma_ns(load(tile(32768)), slow) == pytest.approx(
        2 * dma_ns(load(tile(32768)), "trn1"), rel=0.01
    )


def test_an_empty_kernel_costs_its_launch():
    assert run([]).time_us == 12


def test_a_chip_must_match_the_trace():
    with pytest.raises(ConfigError, match="trace is for trn1 but the chip is trn2"):
        replay(Trace(get_chip("trn1").target, [[]]), get_chip("trn2"))


def test_a_window_below_one_is_refused():
    with pytest.raises(ConfigError, match="reorder_window is 0"):
        replace(get_chip("trn1"), reorder_window=0)
