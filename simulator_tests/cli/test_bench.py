"""`nkilib bench`, with small rows in place of the real ones."""

import json

import pytest

from nkilib.bench.results import Row, Timing, efficiency_of, within
from nkilib.bench.rows import ROWS, attention_row
from nkilib.cli import bench
from nkilib.cli.main import main
from nkilib.experimental.attention import swa_fused_cte
from nkilib.sim import profile
from nkilib.targets import TARGET_VARIABLE, TRN2
from nkilib.workload import Workload, build_arguments, roofline

SMALL = Workload(tokens=140, prior=33, cache_dtype="e4m3")


@pytest.fixture
def small_rows(monkeypatch):
    fast = Row("fast", "trn1", 1, lambda: Timing(100.0, roofline_us=65.0), efficiency_of(65))
    rows = [
        fast,
        Row("slow", "trn1", 1, lambda: Timing(101.0, roofline_us=65.0), efficiency_of(65)),
        Row("near", "trn1", 1, lambda: Timing(102.9), within(3, fast)),
        Row("far", "trn1", 1, lambda: Timing(103.1), within(3, fast)),
        Row("planning", None, None, lambda: Timing(7.0, modelled=False)),
        attention_row("kernel", swa_fused_cte, SMALL, TRN2),
    ]
    monkeypatch.setattr(bench, "ROWS", rows)
    monkeypatch.setattr(bench, "HEADLINE", SMALL)


def test_the_table_and_the_json_agree(small_rows, capsys, tmp_path):
    assert main(["bench", "--json", str(tmp_path / "bench.json")]) == 0
    lines = {line.split()[0]: line.split() for line in capsys.readouterr().out.split("\n") if line}
    assert lines["fast"] == ["fast", "trn1", "1", "100.0", "65.0", "65.0%", "65%", "met"]
    assert lines["slow"][-1] == "MISSED"
    assert lines["planning"] == ["planning", "host", "7.0", "wall"]

    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["version"] == 1
    assert [row["met"] for row in written["rows"]] == [True, False, True, False, None, None]
    assert lines["kernel"][3] == f"{written['rows'][-1]['time_us']:.1f}"
    assert f"{written['simulation']['wall_s']:.1f}" in lines["Simulating"]


def test_a_row_takes_the_time_of_a_run_with_real_data(monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, "trn2")
    result = attention_row("kernel", swa_fused_cte, SMALL, TRN2).run()
    real_us = profile(swa_fused_cte[2], **build_arguments(SMALL)).time_us
    assert result.timing.time_us == real_us
    assert result.efficiency == roofline(SMALL, TRN2, 2).time_us / real_us


@pytest.mark.parametrize(("only", "status"), [("fast", 0), ("slow", 1), ("planning", 0)])
def test_a_missed_goal_fails_on_request(small_rows, only, status):
    assert main(["bench", "--no-simulation", "--require-goals", "--only", only]) == status


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "kernel", "--target", "inf2"], "the rows are: fast; slow"),
        (["--target", "trn9"], "trn9"),
        (["--json", "absent/bench.json"], "absent"),
    ],
)
def test_bad_flags_are_refused_before_any_work(small_rows, capsys, flags, message):
    assert main(["bench", *flags]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_name_and_target_identify_a_row():
    assert len({(row.name, row.target) for row in ROWS}) == len(ROWS)
