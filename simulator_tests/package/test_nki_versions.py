"""Choosing a version of NKI, and what each one lacks."""

import subprocess
import sys

import pytest

from nkilib._backend.nki_versions import NKI_05, NKI_06, NKI_07, NKI_VARIABLE, get_nki_version
from nkilib.errors import ConfigError


def test_a_name_outranks_the_environment(monkeypatch):
    monkeypatch.setenv(NKI_VARIABLE, "0.5")
    assert get_nki_version() is NKI_05
    assert get_nki_version("0.7.0") is NKI_07


@pytest.mark.parametrize("text", ["0.4", "0.50", "1", "latest", "0.6x"])
def test_an_unsupported_version_is_refused(monkeypatch, text):
    monkeypatch.setenv(NKI_VARIABLE, text)
    with pytest.raises(ConfigError, match=rf"{NKI_VARIABLE} is .*0\.5, 0\.6, 0\.7"):
        get_nki_version()


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [("0.0.1", "0.6"), ("0.3.0", "0.5"), ("0.5.0+123.gabc", "0.5"), ("0.10.0", "0.7")],
)
def test_the_default_is_the_nearest_to_the_installed_sdk(tmp_path, monkeypatch, installed, chosen):
    (tmp_path / "nki-0.dist-info").mkdir()
    (tmp_path / "nki-0.dist-info/METADATA").write_text(f"Name: nki\nVersion: {installed}\n")
    monkeypatch.delenv(NKI_VARIABLE, raising=False)
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r})\n"
        "from nkilib._backend.nki_versions import get_nki_version; print(get_nki_version())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == chosen


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("nki.isa.dma_copy", [NKI_05, NKI_06, NKI_07]),
        ("nki.language.fori_loop", [NKI_06, NKI_07]),
        ("nki.isa.NkiInstruction.depends_on", [NKI_06, NKI_07]),
        ("nki.isa.dependency.runtime", [NKI_07]),
        ("nki.language.dynamic_range", [NKI_05, NKI_06]),
    ],
)
def test_the_versions_that_have_a_name(name, versions):
    assert [v for v in (NKI_05, NKI_06, NKI_07) if not v.lacks(name)] == versions


def test_parameters_that_came_later():
    name, given = "nki.isa.tensor_scalar_reduce", {"dst", "reduce_res_negate"}
    added, required = NKI_05.refused_arguments(name, given)
    assert "no parameter `reduce_res_negate`" in added
    assert "needs `reduce_res`" in required
    assert not list(NKI_06.refused_arguments(name, given))
