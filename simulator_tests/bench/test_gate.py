"""No main row of the benchmark is more than 2% from its recorded counts."""

import json

import pytest

from simulator_tests.bench.gate import FORMAT_VERSION, RECORD, ROWS, changes, counts_of

RECORDED = json.loads(RECORD.read_text())


def test_the_record_holds_the_gated_rows():
    assert RECORDED["version"] == FORMAT_VERSION
    assert list(RECORDED["rows"]) == list(ROWS)


@pytest.mark.parametrize("name", ROWS)
def test_the_counts_are_as_recorded(name):
    moved = changes(counts_of(ROWS[name]), RECORDED["rows"][name])
    assert not moved, f"{'; '.join(moved)}. If that is intended, run `make bench-record`."


def test_the_gate_trips_just_past_two_percent():
    recorded = {"cycles": 1000, "instruction_count": 1000, "sbuf_peak_bytes": 1000}
    counts = {"cycles": 1020, "instruction_count": 980, "sbuf_peak_bytes": 1021}
    assert changes(counts, recorded) == ["sbuf_peak_bytes went from 1000 to 1021 (+2.1%)"]
    assert changes({"cycles": 979}, recorded) == ["cycles went from 1000 to 979 (-2.1%)"]
