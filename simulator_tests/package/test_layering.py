"""Imports point only towards the lower layers."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "nkilib"

# Lowest first. A module may import its own layer and those before it. The modules of `_backend`
# lie on both sides of the kernels, so each has a place of its own.
LAYERS = [
    {"errors", "targets", "_overlay", "_backend", "_backend.nki_versions", "__version__"},
    {"_host", "_backend.inplace", "_backend.wheel", "rope", "reference"},
    {"sim", "_backend.which_nki"},
    {"kernels"},
    {"experimental", "_backend.own_kernels"},
    {"_backend.sdk", "_backend.stacks", "_backend.host_launch", "launch"},
    {"cache", "linear", "layers", "timing", "workload"},
    {"integrations", "bench", "check", "selftest", "cli", "__main__"},
]
# Parts that may import less than their layer allows: nothing of ours but these.
ONLY = {
    "_backend": set(),  # its __init__ runs before NumPy is installed
    "_backend.wheel": set(),  # runs at every interpreter's start
    "_host": {"errors"},
    "reference": {"errors", "targets"},  # it judges the kernels, so it shares no code with them
    "kernels": {"_backend.which_nki"},  # they know no simulator and no host
    "experimental": {"_backend.which_nki", "kernels"},
}
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}


def _part(module):
    names = module.removesuffix(".__init__").split(".")[1:]
    return ".".join(names[: 2 if names[:1] == ["_backend"] else 1])


def _imports(source, package):
    """The parts of nkilib that a source imports, inside functions too."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            parent = ".".join(filter(None, [*base, node.module]))
            modules += [f"{parent}.{alias.name}" for alias in node.names]
    return {_part(module) for module in modules if module.startswith("nkilib.")}


def _violations(path, source):
    own = _part(".".join(("nkilib", *path.with_suffix("").parts)))
    if not own:
        own = "errors"  # `import nkilib` loads the lowest layer only
    if own not in RANK:
        return [f"{path}: give {own} a place in LAYERS"]
    allowed = ONLY.get(own, {part for part in RANK if RANK[part] <= RANK[own]}) | {own}
    if own != "experimental":
        allowed -= {"experimental"}  # AWS's switch can swap those; use own_kernels
    found = _imports(source, ("nkilib", *path.parent.parts))
    return [f"{path} imports nkilib.{part}" for part in sorted(found - allowed)]


def test_imports_point_to_lower_layers():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert Path("launch.py") in sources
    assert [line for path, text in sources.items() for line in _violations(path, text)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("sim/run.py", "import nkilib.kernels.rotate"),
        ("sim/isa/dma.py", "def late():\n    from ...launch import launch"),
        ("kernels/attend.py", "from nkilib import sim"),
        ("reference.py", "from .kernels import window"),
        ("layers/attention.py", "from nkilib.experimental.attention import swa_fused_cte"),
        ("_host/arrays.py", "from nkilib.sim import dtypes"),
        ("_backend/inplace.py", "from . import sdk"),
        ("sim/run.py", "from nkilib._backend.sdk import versions"),
        ("_backend/unplaced.py", ""),
        ("unplaced.py", ""),
    ],
)
def test_a_wrong_import_is_caught(path, source):
    assert len(_violations(Path(path), source)) == 1


# The rooms of `nkilib.kernels`, lowest first. The two schedules do not know each other.
ROOMS = ["tile", "spec", "matmul", "hooks", "paged", "softmax", "layer", "prefill", "decode"]


def _wrong_rooms(room, source):
    allowed = set(ROOMS[: ROOMS.index(room) + 1]) - ({"prefill"} if room == "decode" else set())
    modules = [node.module for node in ast.walk(ast.parse(source)) if type(node) is ast.ImportFrom]
    inside = [m.split(".")[2:] for m in modules if m.startswith("nkilib.kernels.")]
    # The table of what is supported imports nothing, so any room may read it.
    return [names for names in inside if names[0] not in allowed and names != ["spec", "support"]]


def test_each_room_of_the_kernels_uses_only_those_below_it():
    kernels = PACKAGE / "kernels"
    assert sorted(path.name for path in kernels.glob("*.py")) == ["__init__.py", "layer.py"]
    for path in set(kernels.rglob("*.py")) - {kernels / "__init__.py"}:
        room = Path(path.relative_to(kernels).parts[0]).stem
        assert _wrong_rooms(room, path.read_text()) == [], path


@pytest.mark.parametrize(("room", "other"), [("tile", "spec"), ("decode", "prefill")])
def test_a_wrong_room_is_caught(room, other):
    assert _wrong_rooms(room, f"from nkilib.kernels.{other}.plan import x")
