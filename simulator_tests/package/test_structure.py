"""Across the package, imports form no circle and a class name means one thing."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def trees():
    """Each file's syntax tree, by a dotted name in which a package ends with `.__init__`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in (ROOT / "nkilib").rglob("*.py")
    }


def _imported(node, package):
    """The dotted names that running the code may import, inside functions too."""
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{base}.{alias.name}" for alias in node.names)
    for child in children:
        yield from _imported(child, package)


def _import_order(trees):
    modules = {name.removesuffix(".__init__") for name in trees}
    graph = defaultdict(set)
    for name, tree in trees.items():
        own = name.removesuffix(".__init__")
        for found in _imported(tree, name.rpartition(".")[0]):
            module = found if found in modules else found.rpartition(".")[0]
            graph[own].add(module)
            # Its packages run first, except those around this module, which have begun already.
            while (module := module.rpartition(".")[0]) and not name.startswith(f"{module}."):
                graph[own].add(module)
    return list(TopologicalSorter(graph).static_order())


def test_imports_form_no_circle(trees):
    order = _import_order(trees)
    assert order.index("nkilib.sim.run") < order.index("nkilib.sim.modules")


@pytest.mark.parametrize(
    "sources",
    [
        {"p.a": "import p.b", "p.b": "def late():\n    from .a import x"},
        {"p.__init__": "from p.a import x", "p.a": "from p import y"},
        {"p.a": "from p.q import b", "p.q.b": "", "p.q.__init__": "from p import a"},
    ],
)
def test_a_circle_is_caught(sources):
    with pytest.raises(CycleError):
        _import_order({name: ast.parse(text) for name, text in sources.items()})


def test_no_class_name_is_defined_twice(trees):
    homes = defaultdict(list)
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(name)
    assert homes["KVCache"] == ["nkilib.cache.cache"]
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
