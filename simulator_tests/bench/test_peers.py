"""Timing AWS's fused kernel from a checkout, and the README's table."""

import sys

import pytest

from nkilib.bench import page
from nkilib.errors import ConfigError
from nkilib.workload import Workload
from validation import bench, readme
from validation.conformance.case import Library

# A stand-in, which proves the plumbing only: every tile is put at one address.
PLACED = """
import nki.isa as nisa
import nki.language as nl

def swa_fused_cte(hidden_states, **others):
    out = nl.ndarray((2, 8, 128, 128), dtype=hidden_states.dtype, buffer=nl.shared_hbm)
    for index in range(8):
        tile = nl.ndarray((128, 128), dtype=out.dtype, buffer=nl.sbuf, address=(0, 0))
        nisa.dma_copy(dst=tile, src=hidden_states[0], dge_mode=nisa.dge_mode.hwdge)
        nisa.dma_copy(dst=out[nl.program_id(0), index], src=tile)
    return out
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "src/nkilib_src/nkilib/experimental/attention").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("nkilib_src")]:
        del sys.modules[name]


def test_the_fused_peer_is_timed_only_if_the_checkout_has_it(checkout):
    assert [section.key for section in bench.sections(checkout)] == ["peers", "full_peers"]
    (checkout / "src/nkilib_src/nkilib/experimental/attention/swa_fused_cte.py").write_text(PLACED)
    assert bench.sections(checkout)[0].key == "fused_peer"

    rows = bench.fused_peer_section(Library(checkout), Workload(tokens=128, hidden=128)).rows
    results = {(row.name, row.target): row.run() for row in rows}
    assert results[bench.AS_SHIPPED, "inf2"].reached.startswith("does not run")
    shipped, free = (results[name, "trn2"] for name in (bench.AS_SHIPPED, bench.SBUF_LEFT_FREE))
    assert shipped.timing.time_us > free.timing.time_us + 10


def test_the_readme_shows_the_figures_of_the_benchmarks():
    text = readme.README.read_text(encoding="utf-8")
    assert readme.table() in text, "run `python -m validation.readme`"


@pytest.mark.parametrize("times", [(2, 3), (3, 2)])
def test_the_readme_quotes_the_smaller_ratio(tmp_path, times):
    copy = tmp_path / "benchmarks.md"
    copy.write_bytes(readme.BENCHMARKS.read_bytes())
    ours_us = float(page.read_table(copy, "prefill")["headline", "trn2 x2"]["time us"])
    names = (bench.AS_SHIPPED, bench.SBUF_LEFT_FREE)
    lines = [f"| {name} | trn2 x2 | {n * ours_us} |" for name, n in zip(names, times, strict=True)]
    page.refresh(copy, {"fused_peer": "\n".join(["| | chip | time us |", "|-|-|-|", *lines])})
    assert "| AWS's does not run | **2.0x** as fast |" in readme.table(copy)


def test_a_page_without_the_table_is_refused():
    with pytest.raises(ConfigError, match="has no prefill table"):
        page.read_table(readme.README, "prefill")
