"""Every rule has a small kernel that trips it. Strict-only ones must also run in default mode."""
# ruff: noqa: E501 - the table of kernels keeps one to a line

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import nkilib.sim
from nkilib.sim import SimulationError, core
from nkilib.sim.reports import REPORTED_BY
from simulator_tests.sim.harness import hbm, nisa, nki, nl, output, psum, run, shared, tile
from simulator_tests.sim.pieces import (
    ROWS,
    col,
    fp8,
    half,
    loop,
    matmul,
    offset,
    rows,
    t,
    written_psum,
)

SKIP, HWDGE = nisa.oob_mode.skip, nisa.dge_mode.hwdge
E = nisa.engine


@dataclass
class Trip:
    rule: str
    says: str
    kernel: object
    target: str = "trn2"
    cores: int = 1
    strict_only: bool = False


def strict(*fields, **options):
    return Trip(*fields, **options, strict_only=True)


def all_live(count, make):
    tiles = [make() for _ in range(count)]
    for item in tiles:
        nisa.memset(item, 0)


def eight_banks_and_a_dma_transpose():
    nisa.dma_transpose(half(16, 16), half(16, 16))
    all_live(8, matmul)


def half_written():
    part = nl.ndarray((16, 8), "float32")
    nisa.memset(part[:, :7], 0)
    return part


def skipped_gather_without_memset():
    dst = nl.ndarray((16, 8), "float32")
    nisa.dma_copy(dst, rows(hbm(4, 8), 99), oob_mode=SKIP)
    nisa.tensor_copy(t(), dst)


def overwritten_group():
    dst = matmul()
    nisa.memset(dst, 0)
    matmul(dst, accumulate=True)


def tile_outlives_loop():
    made = []
    loop(lambda _: made.append(t()))
    nisa.tensor_copy(t(), made[-1])


def psum_enters_loop():
    outer = written_psum()
    loop(lambda _: nisa.tensor_copy(t(), outer))


def loop_without_reordering():
    with nl.no_reorder():
        loop(lambda _: None)


def select_range(data=None, **options):
    nisa.range_select(t(), t() if data is None else data, nl.less, nl.less, col(), col(), **options)


def barrier_on_different_tensors():
    tensors = [shared(1, 1), shared(1, 1)]
    nisa.core_barrier(tensors[nl.program_id()], (0, 1))


def scalar_sum(command):
    nisa.activation(t(), nl.exp, t(), reduce_op=nl.add, reduce_res=col(), reduce_cmd=command)


# fmt: off
TRIPS = [
    Trip("G3", "hwdge", lambda: nisa.dma_copy(t(), t(), dge_mode=HWDGE), "trn1"),
    strict("G3", "dma_transpose", lambda: nisa.dma_transpose(half(16, 16), half(16, 16)), "trn1"),
    Trip("G3", "gathers", lambda: nisa.dma_transpose(half(8, 16), rows(hbm(4, 8, dtype="bfloat16"), 0, "uint32")), "trn1"),
    Trip("G3", "range_select", select_range, "trn1"),
    Trip("G3", "sendrecv", lambda: nisa.sendrecv(t(), t(), 0, 0, 0), "trn1"),
    Trip("G3", "core_barrier", lambda: nisa.core_barrier(shared(1, 1), (0, 1)), "trn1"),
    Trip("G3", "double_row", lambda: matmul(perf_mode=nisa.matmul_perf_mode.double_row), "trn1"),
    Trip("G3", "32", lambda: matmul(tile_position=(0, 0), tile_size=(32, 128)), "trn1"),
    Trip("G3", "Scalar", lambda: nisa.tensor_copy(t(), t(), E.scalar), "trn1"),
    Trip("G3", "constant bias", lambda: nisa.activation(t(), nl.exp, t(), bias=1.0), "trn1"),
    Trip("G3", "nonzero", lambda: nisa.nonzero_with_count(t(), t()), "trn1"),
    strict("G3", "Scalar", lambda: nisa.tensor_scalar(t(), t(), nl.add, 1, engine=E.scalar), "trn1"),
    Trip("G4", "exponential", lambda: nisa.exponential(t(), t())),
    Trip("G4", "activate2", lambda: nisa.activate2(t(), nl.exp, t(), 1, 1, nl.multiply, nl.add)),
    Trip("G4", "quantize_mx", lambda: nisa.quantize_mx(t(), t(), t())),
    Trip("G4", "indirect", lambda: t().indirect(col("uint16"))),
    Trip("G4", "priority", lambda: nisa.dma_copy(t(), t(), priority=1)),
    Trip("G4", "e4m3fn", lambda: matmul(left=fp8(16, 8, kind="e4m3fn"), right=half(16, 8))),
    Trip("G4", "abs_max", lambda: nisa.tensor_tensor(t(), t(), t(), nl.abs_max)),
    Trip("G4", "square", lambda: nisa.tensor_scalar(t(), t(), nl.square, None)),
    Trip("M1", "129 partitions", lambda: tile(129, 1)),
    Trip("M1", "180,216", lambda: tile(1, 46_000), "trn1"),
    Trip("M1", "240,000 bytes", lambda: all_live(3, lambda: tile(1, 20_000))),
    Trip("M2", "9 PSUM banks", lambda: all_live(9, matmul)),
    Trip("M2", "one 2 KiB bank", lambda: matmul(psum(8, 1024)[:, 508:516])),
    strict("M2", "dma_transpose", eight_banks_and_a_dma_transpose),
    Trip("M3", "partition 16", lambda: nisa.memset(tile(64, 8)[16:32], 0)),
    Trip("M3", "0 or 64", lambda: nisa.memset(tile(128, 8)[32:96], 0)),
    Trip("M4", "free dimension", lambda: tile(16)),
    Trip("M4", "must be integers", lambda: (t()[:, :2], t()[:, :2.0])),
    Trip("M4", "strided", lambda: t()[::2]),
    Trip("M4", "partitions", lambda: t().permute((1, 0))),
    Trip("M4", "partitions", lambda: t().reshape((8, 16))),
    Trip("M4", "partitions", lambda: tile(1, 8).broadcast(0, 4)),
    Trip("M4", "first stride must be 8", lambda: t().ap([[16, 8], [1, 8]])),
    Trip("M4", "contiguous", lambda: tile(1, 4, 4)[:, :, :2].reshape((1, 8))),
    Trip("M5", "int16", lambda: nisa.memset(tile(1, 40_000)[:, ::33_000], 0)),
    Trip("M5", "5 free", lambda: nisa.memset(tile(1, *[2] * 5).permute((0, 5, 4, 3, 2, 1)), 0)),
    strict("M5", "4 free", lambda: nisa.memset(tile(1, *[2] * 4).permute((0, 4, 3, 2, 1)), 0)),
    strict("M6", "slice", lambda: t()[:, 4:].ap([[8, 16], [1, 2]])),
    strict("M6", "address", lambda: nl.ndarray((1, 1), "float32", address=(0, 0))),
    strict("M7", "nothing has written", lambda: nisa.tensor_copy(t(), nl.ndarray((16, 8), "int8"))),
    strict("M7", "never written", lambda: nisa.tensor_copy(t(), half_written())),
    strict("M7", "never written", skipped_gather_without_memset),
    strict("M7", "never written", lambda: nisa.dma_copy(t(), shared(16, 8))),
    Trip("M9", "0:9", lambda: t()[:, 0:9]),
    Trip("M9", "index 4", lambda: hbm(4, 8)[4]),
    Trip("M9", "outside", lambda: nisa.memset(t().ap(ROWS, offset=1), 0)),
    Trip("M9", "outside", lambda: nisa.dma_copy(t(), hbm(15, 8).ap(ROWS))),
    Trip("M9", "index 8", lambda: nisa.nc_n_gather(t(), t(), t("uint32", 8))),
    Trip("D1", "PSUM", lambda: nisa.dma_copy(t(), written_psum())),
    Trip("D1", "number of elements", lambda: nisa.dma_copy(t(), hbm(16, 4))),
    strict("D1", "shape", lambda: nisa.dma_copy(t(), hbm(8, 16))),
    Trip("D2", "cast", lambda: nisa.dma_copy(t("bfloat16"), t(), dge_mode=HWDGE)),
    Trip("D2", "hwdge", lambda: nisa.dma_copy(t(), rows(hbm(4, 8)), dge_mode=HWDGE)),
    Trip("D2", "none", lambda: nisa.dma_copy(t(), rows(hbm(4, 8)), dge_mode=nisa.dge_mode.none)),
    Trip("D2", "engine=", lambda: nisa.dma_copy(t(), t(), engine=E.sync)),
    Trip("D3", "int32", lambda: nisa.dma_copy(t(), hbm(16, 8).ap(ROWS, 0, tile(1, 1)))),
    Trip("D3", "(1, 1)", lambda: nisa.dma_copy(t(), hbm(16, 8).ap(ROWS, 0, col("int32")))),
    Trip("D4", "HBM", lambda: rows(t())),
    Trip("D4", "dtype", lambda: rows(hbm(4, 8)).view("int32")),
    Trip("D4", "one run-time index", lambda: hbm(2, 2, 8).select(0, offset()).select(0, offset())),
    Trip("D4", "sliced", lambda: rows(hbm(4, 8))[0:4]),
    strict("D4", "twice", lambda: nisa.dma_copy(rows(hbm(4, 8)), t())),
    strict("D4", "SBUF", lambda: nisa.dma_copy(hbm(16, 8), rows(hbm(4, 8)))),
    Trip("D6", "index 4", lambda: nisa.dma_copy(t(), rows(hbm(4, 8), 4))),
    Trip("D6", "index -1", lambda: nisa.dma_copy(t(), hbm(2, 16, 8).select(0, offset(-1)))),
    Trip("D6", "skip needs", lambda: nisa.dma_copy(t(), t(), oob_mode=SKIP)),
    strict("D6", "negative", lambda: nisa.dma_copy(t(), rows(hbm(4, 8), -1), oob_mode=SKIP)),
    strict("D6", "partly", lambda: nisa.dma_copy(t(), hbm(16, 8).ap(ROWS, 0, offset(1)), None, SKIP)),
    Trip("D7", "dst must be", lambda: nisa.dma_transpose(half(16, 8), half(16, 8))),
    Trip("D7", "axes", lambda: nisa.dma_transpose(half(4, 4, 4), half(4, 4, 4), (1, 0, 2))),
    Trip("D7", "float8", lambda: nisa.dma_transpose(fp8(32, 32), fp8(32, 32))),
    Trip("D7", "16 rows", lambda: nisa.dma_transpose(half(32, 32), half(32, 32), dge_mode=HWDGE)),
    Trip("D7", "32-byte", lambda: nisa.dma_transpose(half(16, 20)[:, 4:], half(16, 16))),
    Trip("D7", "uint32", lambda: nisa.dma_transpose(half(8, 16), rows(hbm(4, 8, dtype="bfloat16")))),
    strict("D7", "2-byte", lambda: nisa.dma_transpose(tile(8, 16), t())),
    Trip("D8", "nl.add", lambda: nisa.dma_compute(t(), [t(), t()], nl.multiply)),
    Trip("D8", "scales", lambda: nisa.dma_compute(t(), [t(), t()], nl.add, [1.0, 2.0])),
    Trip("I1", "in PSUM", lambda: matmul(tile(8, 8))),
    Trip("I1", "in SBUF", lambda: matmul(left=written_psum())),
    Trip("I1", "512", lambda: matmul(psum(8, 513), right=tile(16, 513))),
    Trip("I1", "128 x 128", lambda: matmul(left=tile(16, 129))),
    Trip("I1", "partitions", lambda: matmul(left=tile(32, 8))),
    Trip("I1", "multiplied", lambda: matmul(left=half(16, 8))),
    Trip("I1", "int8", lambda: matmul(left=t("int8"), right=t("int8"))),
    Trip("I1", "float32", lambda: matmul(psum(8, 8, dtype="bfloat16"))),
    Trip("I2", "opened", lambda: matmul(accumulate=True)),
    Trip("I2", "opened", overwritten_group),
    Trip("I3", "both", lambda: matmul(tile_size=(64, 128))),
    Trip("I3", "multiple", lambda: matmul(tile_position=(32, 0), tile_size=(64, 128))),
    strict("I3", "column", lambda: matmul(tile_position=(0, 0), tile_size=(64, 64))),
    strict("I3", "match", lambda: matmul(left=tile(48, 8)[32:], right=tile(48, 8)[32:])),
    Trip("I4", "FP8", lambda: matmul(perf_mode=nisa.matmul_perf_mode.double_row)),
    Trip("I5", "float32", lambda: nisa.nc_transpose(psum(8, 16, dtype="bfloat16"), half(16, 8)), "trn1"),
    Trip("I5", "bfloat16", lambda: nisa.nc_transpose(psum(8, 16), half(16, 8))),
    Trip("I5", "stride of 2", lambda: nisa.nc_transpose(psum(8, 16, dtype="float8_e4m3"), fp8(16, 8))),
    Trip("I5", "32 x 32", lambda: nisa.nc_transpose(tile(8, 64), tile(64, 8))),
    Trip("I6", "both be in PSUM", lambda: nisa.tensor_tensor(t(), written_psum(), written_psum(), nl.add)),
    Trip("I6", "same partitions", lambda: nisa.tensor_tensor(t(), t(), col(), nl.add)),
    Trip("I6", "0 and 32", lambda: nisa.tensor_tensor(t(), t(), tile(48, 8)[32:], nl.add)),
    Trip("I6", "GpSimd", lambda: nisa.tensor_tensor(t(), t(), written_psum(), nl.power)),
    Trip("I6", "SBUF or PSUM", lambda: nisa.tensor_tensor(t(), t(), hbm(16, 8), nl.add)),
    Trip("I7", "use float32", lambda: nisa.tensor_scalar(t(), t(), nl.add, col("bfloat16"))),
    Trip("I7", "both", lambda: nisa.tensor_scalar(t("int8"), t("int8"), nl.add, 1, False, nl.left_shift, 1)),
    Trip("I7", "bitwise", lambda: nisa.tensor_scalar(t(), t(), nl.bitwise_and, 1)),
    Trip("I7", "Scalar", lambda: nisa.tensor_scalar(t(), t(), nl.maximum, 1, engine=E.scalar)),
    Trip("I7", "gpsimd", lambda: nisa.tensor_scalar(t(), t(), nl.add, 1, engine=E.gpsimd)),
    Trip("I8", "bitwise_or", lambda: nisa.scalar_tensor_tensor(t(), t(), nl.add, 1, nl.bitwise_or, t())),
    strict("I8", "float32", lambda: nisa.scalar_tensor_tensor(t(), t(), nl.add, col("int8"), nl.add, t())),
    strict("I8", "0 and 32", lambda: nisa.scalar_tensor_tensor(t(), t(), nl.add, 1, nl.add, tile(48, 8)[32:])),
    Trip("I9", "last free axes", lambda: nisa.tensor_reduce(t(), nl.add, tile(16, 2, 8), 1)),
    Trip("I9", "last free axes", lambda: nisa.tensor_reduce(tile(1, 8), nl.add, t(), 0)),
    Trip("I10", "not an activation", lambda: nisa.activation(t(), nl.add, t())),
    Trip("I10", "use float32", lambda: nisa.activation(t(), nl.exp, t(), scale=col("bfloat16"))),
    Trip("I10", "reset_reduce", lambda: scalar_sum(nisa.reduce_cmd.reduce)),
    strict("I10", "not at 9", lambda: nisa.activation(t(), nl.sin, t(value=9))),
    Trip("I11", "reciprocal", lambda: nisa.tensor_tensor(t(), t(), t(), nl.divide)),
    Trip("I11", "nl.divide", lambda: nl.divide(t(), t())),
    Trip("I11", "nl.mod", lambda: nl.mod(t(), 2.0)),
    Trip("I12", "cover", lambda: nisa.iota(t(), [[1, 7]])),
    Trip("I12", "SBUF", lambda: nisa.iota(psum(16, 8), [[1, 8]])),
    Trip("I13", "SBUF", lambda: nisa.affine_select(t(), [[1, 8]], 0, written_psum(), 0.0)),
    strict("I13", "compile", lambda: nisa.affine_select(t(), [[1, 8]], 0, t(), 0, offset=nisa.register_alloc(0))),
    Trip("I14", "minimum", lambda: select_range(on_false_value=-1e4)),
    Trip("I14", "exact", lambda: select_range(range_start=2**24)),
    Trip("I14", "int32", lambda: select_range(t("int32"))),
    Trip("I15", "predicate", lambda: nisa.select_reduce(t(), t("int32"), t(), 0.0)),
    strict("I15", "trn1", lambda: nisa.select_reduce(t(), t("uint8"), t(), 0.0), "trn1"),
    Trip("I16", "GpSimd", lambda: nisa.tensor_copy(t(), written_psum(), E.gpsimd)),
    strict("I16", "name Vector", lambda: nisa.tensor_copy(t("int32"), t("int32", 2**24 + 1))),
    Trip("I17", "predicate", lambda: nisa.tensor_copy_predicated(t(), t(), t())),
    Trip("I17", "src", lambda: nisa.tensor_copy_predicated(t(), half(16, 8), t("uint8"))),
    Trip("I18", "integer", lambda: tile(1, 1, dtype="int32", value=1.0)),
    Trip("I18", "compile-time", lambda: nisa.memset(t(), col())),
    Trip("I19", "32 integers", lambda: nisa.nc_stream_shuffle(t(), t(), [0] * 16)),
    Trip("I20", "two cores", lambda: nisa.sendrecv(t(), t(), 0, 0, 0)),
    Trip("I20", "shared_hbm", lambda: nisa.core_barrier(hbm(1, 1), (0, 1)), cores=2),
    Trip("I20", "never runs", lambda: nl.program_id() or nisa.sendrecv(t(), t(), 1, 1, 0), cores=2),
    Trip("I20", "never runs", lambda: nl.program_id() and nisa.core_barrier(shared(1, 1), (0, 1)), cores=2),
    Trip("I20", "never runs", lambda: nisa.sendrecv(t(), t(), *[1 - nl.program_id()] * 2, nl.program_id()), cores=2),
    Trip("I20", "meet on", barrier_on_different_tensors, cores=2),
    Trip("I21", "Python", lambda: nisa.register_alloc(1) + 1),
    Trip("I21", "Python", lambda: 1 if nisa.register_alloc(1) else 0),
    Trip("I21", "never given", lambda: nisa.register_store(offset(), nisa.register_alloc())),
    Trip("I22", "nested", lambda: loop(lambda _: loop(lambda _: None))),
    Trip("I22", "step", lambda: nl.fori_loop(0, 2, print, step=0)),
    Trip("I22", "return nothing", lambda: nl.fori_loop(0, 2, lambda index: index)),
    Trip("I22", "gone", tile_outlives_loop),
    Trip("I22", "PSUM", psum_enters_loop),
    Trip("I22", "no_reorder", loop_without_reordering),
    Trip("I23", "512", lambda: nisa.bn_stats(tile(16, 6), tile(16, 513))),
    Trip("F1", "float64", lambda: tile(1, 1, dtype="float64")),
    Trip("F4", "both", lambda: (fp8(1, 1), fp8(1, 1, kind="e4m3fn")), "trn3"),
    Trip("P5", "buffer", lambda: nl.ndarray((1, 1), "float32", "sbuf")),
    strict("P5", "dge_mode", lambda: nisa.dma_copy(t(), t(), dge_mode=3)),
    strict("P7", "twice", lambda: [nisa.memset(t(), 0, name="fill") for _ in range(2)]),
    strict("P8", "experimental", lambda: nl.exp(t())),
    Trip("P8", "broadcast", lambda: nl.add(t(), tile(1, 8))),
    Trip("O4", "one core", t, "trn1", cores=2),
    Trip("O5", "writes bytes", lambda: output(t()), cores=2),
    Trip("O5", "alike", lambda: loop(lambda _: None, 2 + nl.program_id()), cores=2),
    Trip("S1", "tensor", lambda: nisa.tensor_copy(t(), np.ones((16, 8)))),
    Trip("S1", "iterated", lambda: list(t())),
    Trip("S1", "operator", lambda: nisa.tensor_tensor(t(), t(), t(), np.add)),
    Trip("S2", "quantize_mx", lambda: nisa.quantize_mx(t(), t(), t()), "trn3"),
    Trip("S2", "all_reduce", lambda: nki.collectives.all_reduce([t()], [t()], None, nl.add)),
]
# fmt: on
TRIPPED_BELOW = {"O1", "O2", "O3", "P9", "T11"}


@pytest.mark.filterwarnings("ignore::nkilib.sim.SimulationWarning")
@pytest.mark.parametrize("trip", TRIPS, ids=lambda trip: f"{trip.rule}-{trip.says}")
def test_a_small_kernel_trips_the_rule(trip):
    def kernel():
        trip.kernel()

    if trip.strict_only:
        run(kernel, target=trip.target, cores=trip.cores, strict=False)
    with pytest.raises(SimulationError, match=re.escape(trip.says)) as caught:
        run(kernel, target=trip.target, cores=trip.cores, strict=trip.strict_only)
    assert caught.value.rule == trip.rule
    assert caught.value.source[0].startswith(str(Path(__file__).parent))


def update(x, *others):
    nisa.dma_copy(x, t())


@pytest.mark.parametrize(
    ("rule", "strict_only", "kernel", "arguments"),
    [
        ("O1", False, lambda x: t(), lambda x: [x]),
        ("O1", False, lambda x: hbm(1, 1), lambda x: [x]),
        ("O2", False, update, lambda x: [np.broadcast_to(x, x.shape)]),
        ("O2", True, update, lambda x: [x]),
        ("O3", True, lambda x: x, lambda x: [x]),
        ("O3", True, lambda x: output(t())[0], lambda x: [x]),
        ("O3", True, lambda x, y: None, lambda x: [x, x]),
        ("P5", True, lambda x: None, lambda x: [[1, 2]]),
        ("P7", True, nki.jit(mode="trace")(lambda x: None), lambda x: [x]),
    ],
)
def test_the_rules_of_a_launch(rule, strict_only, kernel, arguments):
    values = arguments(np.zeros((16, 8), np.float32))
    if strict_only:
        run(kernel, *values, strict=False)
    with pytest.raises(SimulationError) as caught:
        run(kernel, *values, strict=strict_only)
    assert caught.value.rule == rule


def sum_and(**options):
    nisa.tensor_scalar_reduce(t(), t(), nl.add, 1.0, nl.add, **options)


@pytest.mark.parametrize(
    ("lacking", "says", "kernel"),
    [
        ("0.5", "fori_loop", lambda: loop(lambda _: None)),
        ("0.5", "while_loop", lambda: nl.while_loop(nisa.register_alloc(0), print)),
        ("0.5", "NkiInstruction", lambda: nisa.memset(t(), 0).depends_on(nisa.memset(t(), 0))),
        ("0.5", "needs `reduce_res`", sum_and),
        ("0.5", "reduce_res_negate", lambda: sum_and(reduce_res=col(), reduce_res_negate=True)),
        ("0.5", "16 rows of 128", lambda: nisa.dma_transpose(half(64, 16), half(16, 64), dge_mode=HWDGE)),
        ("0.7", "most 2", lambda: nisa.nc_transpose(psum(8, 2, 8), t())),
        ("0.7", "most 4", lambda: nisa.nc_transpose(psum(8, 16), tile(16, 1, 2, 2, 2))),
        ("0.7", "most 3", lambda: nisa.affine_select(t(), [[1, 8]], 0, tile(16, 2, 2, 2), 0.0)),
        ("0.7", "most 3", lambda: nisa.tensor_scalar(t("int32"), tile(16, 2, 2, 2, dtype="int32"), nl.add, 1)),
        ("0.7", "most 4", lambda: nisa.activation(tile(16, 1, 2, 2, 2), nl.exp, t())),
        ("0.7", "most 5", lambda: tile(16, 1, 1, 2, 2, 2)),
        ("0.7", "reverse_pred", lambda: nisa.tensor_copy_predicated(tile(128, 8), tile(128, 8), tile(128, 8, dtype="uint8"), True)),
        ("0.7", "dynamic_range", lambda: list(nl.dynamic_range(2))),
        ("0.7", "average", lambda: nisa.tensor_partition_reduce(tile(1, 8), nl.average, t())),
    ],
)  # fmt: skip
def test_strict_mode_keeps_to_the_chosen_version(lacking, says, kernel, monkeypatch):
    def launch(strict):
        run(lambda: [kernel()].clear(), strict=strict)

    for version in ("0.5", "0.6", "0.7"):
        monkeypatch.setenv("NKILIB_NKI_VERSION", version)
        launch(strict=version != lacking)
    monkeypatch.setenv("NKILIB_NKI_VERSION", lacking)
    with pytest.raises(SimulationError, match=f"{says}.*rule P9"):
        launch(strict=True)


def test_nki_07_takes_the_ranks_that_it_states(monkeypatch):
    def kernel():
        nisa.nc_transpose(psum(8, 16), tile(16, 2, 2, 2))
        nisa.nc_transpose(tile(8, 16), tile(16, 1, 2, 2, 2))
        nisa.affine_select(t(), [[1, 8]], 0, tile(16, 2, 4), 0.0)
        nisa.tensor_scalar(t(), tile(16, 2, 2, 2, dtype="int32"), nl.add, 1)

    monkeypatch.setenv("NKILIB_NKI_VERSION", "0.7")
    run(kernel)


def test_the_core_count_must_match_the_runtimes(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    run(lambda: None, cores=2)
    with pytest.raises(SimulationError, match="rule O4"):
        run(lambda: None, cores=1)


def test_an_endless_loop_stops_at_the_instruction_limit(monkeypatch):
    monkeypatch.setattr(core, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(SimulationError, match="rule T11"):
        run(lambda: nl.while_loop(nisa.register_alloc(1), lambda condition: condition))


def test_an_error_names_the_line_the_instruction_and_the_rule():
    def kernel():
        nisa.dma_copy(t(), written_psum())

    line = kernel.__code__.co_firstlineno + 1
    with pytest.raises(SimulationError) as caught:
        run(kernel)
    assert str(caught.value).startswith(f"{__file__}:{line}: dma_copy: src is in PSUM")
    assert str(caught.value).endswith("[rule D1]")


def test_every_rule_that_the_simulator_cites_is_tripped_and_documented():
    package = Path(nkilib.sim.__file__).parent
    sources = "".join(path.read_text() for path in package.rglob("*.py"))
    cited = set(re.findall(r'"([GMDIFPORTS]\d\d?)"', sources))
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()
    assert cited == {trip.rule for trip in TRIPS} | TRIPPED_BELOW | {"S3", *REPORTED_BY}
    assert cited <= set(re.findall(r"^\| (\w+) \|", page, re.MULTILINE))
