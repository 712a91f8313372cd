"""`profile` and `nkilib profile`, as a user calls them."""

import json
import sys
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from nkilib.cli.main import main
from nkilib.sim import profile
from nkilib.sim.timing import perfetto_trace, profile_timing_only, report
from nkilib.sim.timing.summary import costliest_lines, waits
from simulator_tests.timing.traces import copy, load, matmul, psum, run, tile
from validation.timing import streaming

USER_FILE = """\
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np

@nki.jit
def double(x):
    tile = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=tile, src=x)
    nisa.tensor_tensor(dst=tile, data1=tile, data2=tile, op=nl.add)
    nisa.dma_copy(dst=out, src=tile)
    return out

def launch():
    return double, (np.ones((128, 4096), np.float32),), {}

def kernel_only():
    return double
"""


@pytest.fixture
def nkilib_profile(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(USER_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE", raising=False)
    return lambda *words: (main(["profile", *words]), *capsys.readouterr())


def test_profile_counts_a_kernel_with_or_without_arithmetic(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    a, b = np.ones((128, 512), np.float32), np.ones((128, 512), np.float32)
    full, timed = (f(streaming.add, a, b, 128, columns=256) for f in (profile, profile_timing_only))
    assert (full.instruction_count, full.hbm_bytes, full.sbuf_peak_bytes) == (8, 3 * a.nbytes, 3072)
    assert list(full.engine_busy_us) == ["tensor", "vector", "scalar", "gpsimd", "dma"]
    assert full.chip.target.name == "trn2"
    assert (timed.time_us, timed.engine_busy_us) == (full.time_us, full.engine_busy_us)


def test_busy_time_is_that_of_the_busier_core():
    one = run([copy(tile(512), tile(512))], chip="trn2").engine_busy_us["vector"]
    both = run(*([copy(tile(512), tile(512)) for _ in range(n)] for n in (1, 3)), chip="trn2")
    assert both.engine_busy_us["vector"] == pytest.approx(3 * one)


def test_a_wait_names_its_line_its_cause_and_what_held_that_up():
    raw, ready = tile(512), tile(512, "bfloat16")
    result = run([load(raw, line=3), copy(ready, raw, line=4), matmul(moving=ready, line=5)])
    (wait,) = waits(result)
    assert (wait.source[1], wait.cause) == (5, "data from vector tensor_copy at kernel.py:4")
    assert wait.upstream[0] == "data from dma dma_copy at kernel.py:3"


def test_a_wait_for_a_bank_names_its_last_user():
    program = []
    for _ in range(12):
        bank = psum()
        program += [matmul(bank, line=1), copy(tile(512), bank, line=2)]
    result = run(program)
    assert waits(result)[0].cause == "PSUM space, last used by vector tensor_copy at kernel.py:2"
    assert [(line.source[1], line.count) for line in costliest_lines(result)] == [(2, 12), (1, 12)]
    assert "Bottleneck: vector" in report(result)
    assert "measured kernels of this kind: -" in report(result)


def test_overlapping_spans_go_to_separate_perfetto_threads():
    halves = [matmul(tile_size=(64, 128), tile_position=(row, 0)) for row in (0, 64) * 3]
    events = [e for e in perfetto_trace(run(halves))["traceEvents"] if e["ph"] == "X"]
    threads = {event["tid"] for event in events}
    assert (len(events), len(threads)) == (6, 2)
    for thread in threads:
        for first, second in pairwise(e for e in events if e["tid"] == thread):
            assert first["ts"] + first["dur"] <= second["ts"] + 1e-9


def test_the_command_profiles_a_users_kernel(nkilib_profile, tmp_path):
    status, out, _ = nkilib_profile("mine.py:launch", "--waits", "vector")
    assert status == 0
    assert "Bottleneck: dma" in out
    assert "waited for data from dma dma_copy at mine.py:10" in out
    trace = json.loads((tmp_path / "nkilib-profile" / "trace.json").read_text())
    assert trace["version"] == 1
    sources = {event["args"]["source"] for event in trace["traceEvents"] if event["ph"] == "X"}
    assert sources == {"mine.py:10", "mine.py:11", "mine.py:12"}
    picture = ElementTree.parse(tmp_path / "nkilib-profile" / "timeline.svg")
    assert {"tensor", "vector", "scalar", "gpsimd", "dma"} <= {e.text for e in picture.iter()}


@pytest.mark.parametrize("flag", ["--half-dma", "--double-latencies"])
def test_a_stress_variant_is_slower(nkilib_profile, flag):
    def time_us(*flags):
        out = nkilib_profile("mine.py:launch", "--timing-only", *flags)[1]
        return float(out.split("Modelled time: ")[1].split()[0])

    assert time_us(flag) > time_us() + 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mine.py"], "write FILE.py:FUNCTION"),
        (["absent.py:launch"], "absent.py is not a file"),
        (["mine.py:absent"], "has no function absent"),
        (["mine.py:kernel_only"], "return (kernel, args, kwargs)"),
        (["mine.py:double"], "must take no arguments"),
        (["mine.py:launch", "--tokens", "64"], "set them inside mine.py:launch"),
        (["mine.py:launch", "--output", "mine.py"], "name a directory"),
        (["mine.py:launch", "--top", "0"], "use 1 or more"),
        (["mine.py:launch", "--target", "trn9"], "use one of trn1"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(nkilib_profile, tmp_path, words, message):
    status, _, err = nkilib_profile(*words)
    assert (status, message in err) == (1, True), err
    assert not (tmp_path / "nkilib-profile").exists()


def test_a_kernel_file_may_have_a_latin_1_name(nkilib_profile, tmp_path):
    (tmp_path / "mine.py").rename(tmp_path / "caf\udce9.py")
    status, out, _ = nkilib_profile("caf\udce9.py:launch")
    assert status == 0 and "caf\\udce9.py:10" in out
    assert (
        ElementTree.parse(tmp_path / "nkilib-profile" / "timeline.svg")
        .getroot()
        .tag.endswith("svg")
    )


def test_a_decode_step_is_profiled_on_the_decode_kernel(nkilib_profile):
    shape = ["--tokens", "8", "--batch", "40", "--hidden", "128", "--timing-only"]
    status, out, _ = nkilib_profile(*shape)
    assert (
        status == 0 and out.startswith("swa_fused_tkg\n") and "first call, of 32 sequences" in out
    )


def test_the_command_profiles_the_fused_kernel_alike_with_and_without_arithmetic(nkilib_profile):
    shape = ["--target", "trn2", "--tokens", "256", "--hidden", "128", "--q-heads", "4"]
    status, out, _ = nkilib_profile(*shape)
    assert status == 0
    assert "on trn2, 2 core(s)" in out
    assert nkilib_profile(*shape, "--timing-only")[1] == out
