"""The kernels avoid constructs that a strict NKI parser mistranslates (see docs/design.md)."""

import ast
from pathlib import Path

import pytest

import nkilib.experimental
import nkilib.kernels


def attribute_of_an_expression(node):
    return any(
        isinstance(part, ast.Attribute) and not isinstance(part.value, ast.Name | ast.Attribute)
        for part in ast.walk(node)
    )


def is_unsafe(node):
    match node:
        case ast.If(test=header) | ast.While(test=header) | ast.For(iter=header):
            return attribute_of_an_expression(header)
        case ast.BoolOp(values=[_, *guarded]):
            return any(map(attribute_of_an_expression, guarded))
        case ast.IfExp():
            return attribute_of_an_expression(node.body) or attribute_of_an_expression(node.orelse)
        case ast.Attribute(ctx=ast.Store(), value=ast.Attribute()) | ast.Attribute(attr="insert"):
            return True
    return False


def unsafe_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_unsafe(node)]


@pytest.mark.parametrize(
    "source",
    ["if a[0].b: pass", "for x in f().y: pass", "a and b[0].c", "a[0].b if c else 1", "a.b.c = 1"],
)
def test_the_scan_finds(source):
    assert unsafe_lines(source) == [1]


@pytest.mark.parametrize(
    "package", [nkilib.kernels, nkilib.experimental], ids=["stages", "entries"]
)
def test_the_kernels_have_none(package):
    files = list(Path(package.__file__).parent.rglob("*.py"))
    found = {str(file): unsafe_lines(file.read_text()) for file in files}
    assert len(files) > 5
    assert {file: lines for file, lines in found.items() if lines} == {}
