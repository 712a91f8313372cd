"""What the checker reaches across modules, and how the command behaves."""

from pathlib import Path

import pytest

from nkilib.check import check
from nkilib.cli.main import main

BAD = "    return [i for i in range(2)]\n"
PROJECT = {
    "pkg/__init__.py": "from .stages import exported\nfrom . import late\nraise SystemExit\n",
    "pkg/stages.py": "".join(
        f"def {name}():\n{BAD}"
        for name in ("exported", "passed", "dotted", "tabled", "default", "unused")
    ),
    "pkg/late.py": f"from pkg.entry.main import ping\ndef pong():\n    ping()\n{BAD}",
    "pkg/starred.py": f"from nki.language import *\ndef starred():\n    ds(0, 1)\n{BAD}",
    "pkg/records.py": (
        "from nki.language import NKIObject\n"
        "class Made(NKIObject):\n"
        f"    def __post_init__(self):\n    {BAD}"
        "    def outer(self):\n        return self.inner()\n"
        f"    def inner(self):\n    {BAD}"
        f"    def host_only(self):\n    {BAD}"
        f"class Field(NKIObject):\n    @property\n    def size(self):\n    {BAD}"
        "class Annotated(NKIObject):\n    field: 'Field'\n"
        f"class Unannotated(NKIObject):\n    def count_tiles(self):\n    {BAD}"
    ),
    "pkg/entry/__init__.py": "",
    "pkg/entry/main.py": """
import pkg.stages
from nki import jit
from .. import exported, late, records, stages as s
from ..records import Unannotated
from ..starred import *

TABLE = {"first": s.tabled}
open("executed", "w")

def apply(function, other=s.default):
    return function()

def ping():
    late.pong()

def kernel(a: records.Annotated, b):
    exported()
    apply(s.passed)
    pkg.stages.dotted()
    TABLE["first"]()
    starred()
    ping()
    records.Made().outer()
    return a.field.size + b.count_tiles()

entry = jit()(kernel)
""",
}
REACHED = {
    *("exported", "passed", "dotted", "tabled", "default", "pong", "starred"),
    *("__post_init__", "inner", "size", "count_tiles"),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def enclosing_function(finding):
    above = finding.path.read_text().splitlines()[: finding.line]
    return [line for line in above if "def " in line][-1].split()[1].partition("(")[0]


@pytest.mark.parametrize("place", ["pkg/entry/main.py", "pkg", "pkg.entry.main", "pkg.entry", "."])
def test_reaches_all_that_a_kernel_calls_and_runs_nothing(project, place):
    report = check(place)
    assert report.kernels == ("kernel",)
    assert [finding.rule for finding in report.findings] == ["P3"] * len(REACHED)
    assert set(map(enclosing_function, report.findings)) == REACHED
    assert not Path("executed").exists()


def test_absolute_imports_are_found_from_any_folder(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    assert set(map(enclosing_function, check(project / "pkg/entry/main.py").findings)) == REACHED


def test_a_folder_leaves_out_virtual_environments(project):
    for folder in ("env", ".hidden"):
        (project / folder).mkdir()
        (project / folder / "broken.py").write_text("(")
    (project / "env/pyvenv.cfg").touch()
    assert check(".").kernels == ("kernel",)


def test_the_command_prints_file_line_and_rule(project, capsys):
    assert main(["check", "pkg"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(f"{Path('pkg/late.py')}:4: P3 list comprehension")
    assert lines[-1].startswith("Checked 1 kernel") and lines[-1].endswith("11 findings")
    assert main(["check", "pkg", "--ignore", "p3"]) == 0
    assert capsys.readouterr().out.endswith("0 findings, 11 ignored\n")


@pytest.mark.parametrize(
    ("content", "place", "message"),
    [
        (b"", "absent.py", "'absent.py' is not a file"),
        (b"", "pkg.absent", "'pkg.absent' is not a file"),
        (b"", "", "'' is not a file"),
        (b"x = 1\ndef f(:\n", "given.py", "given.py:2: not valid Python"),
        (b"\xff\x00\xfe", "given.py", "given.py"),
        (b"def f():\n    pass\n", "given.py", "no kernel found in given.py"),
    ],
)
def test_bad_input_is_one_clear_line(project, capsys, content, place, message):
    Path("given.py").write_bytes(content)
    assert main(["check", place]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_version_comes_from_the_flag_or_else_the_environment(project, capsys, monkeypatch):
    monkeypatch.setenv("NKILIB_NKI_VERSION", "0.7")
    assert main(["check", "pkg"]) == 0
    assert "against NKI 0.7: 0 findings" in capsys.readouterr().out
    assert main(["check", "pkg", "--nki", "0.5"]) == 1


@pytest.mark.parametrize("nki", ["0.5", "0.6", "0.7"])
def test_our_kernels_are_clean(nki):
    report = check(nki=nki)
    assert {"swa_fused_cte", "ragged_attention_block"} <= set(report.kernels)
    assert report.function_count > len(report.kernels)
    assert [str(finding) for finding in report.findings] == []
