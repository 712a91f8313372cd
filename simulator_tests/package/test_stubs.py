"""mypy sees `nki` through stubs/, and so reports a kernel's misspellings."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from nkilib.sim import language

ROOT = Path(__file__).parents[2]

# A line with a comment must get that error, and no other line may get any.
KERNEL = """\
from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.types import DType, Operator


@dataclass(frozen=True)
class Shape(nl.NKIObject):
    d_head: int
    dtype: DType
    op: Operator


@nki.jit
def kernel(x: nl.NkiTensor, bias: nl.NkiTensor | None) -> None:
    shape = Shape(x.shape[1], nl.bfloat16, nl.add)
    tile = nl.ndarray((nl.tile_size.pmax, shape.d_head), shape.dtype, nl.sbuf)
    nisa.tensor_tensor(dst=tile, data1=x[:, 0:4], data2=x.reshape((-1, 4)), op=shape.op)
    shape.d_haed  # attr-defined
    Shape(x.size, nl.add, nl.add)  # arg-type
    nisa.tensor_copy(dst=tile, src=x, engin=nisa.engine.vector)  # call-arg
    nisa.tensor_cpy  # attr-defined
    nisa.engine.vectro  # attr-defined
    nl.bfloat61  # attr-defined
    tile[:, 0:1].view(x.dtype).reshap((1, 1))  # attr-defined
    bias.shape  # union-attr
"""


def test_mypy_reports_misspellings(tmp_path):
    (tmp_path / "misspelt.py").write_text(KERNEL)
    command = [sys.executable, "-m", "mypy", "--no-color-output", tmp_path / "misspelt.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = re.findall(r"misspelt.py:(\d+): error: .*\[([a-z-]+)\]\n", output.stdout)
    lines = enumerate(KERNEL.splitlines(), 1)
    expected = [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line]
    assert found == expected, output.stdout + output.stderr


def test_the_stub_lists_what_the_simulator_has():
    names = set()
    for node in ast.parse((ROOT / "stubs/nki/language.pyi").read_text()).body:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.name for alias in node.names if alias.asname == alias.name}
        elif isinstance(node, ast.AnnAssign):
            names.add(node.target.id)
        elif isinstance(node, ast.Assign):
            names.add(node.targets[0].id)
    assert names == {*language.exports(), "Operator"}


def test_the_stubs_hold_nothing_that_python_would_import():
    assert {path.suffix for path in (ROOT / "stubs").rglob("*") if path.is_file()} == {".pyi"}
