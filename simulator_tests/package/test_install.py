"""Our wheel and the SDK share the name ``nkilib``: real pip, a mock SDK, fresh interpreters."""

import sys
import zipfile

import pytest

import nkilib
from simulator_tests.package.mock_sdk import (
    ROOT,
    Environment,
    build_sdk_wheel,
    run,
    sdk_files,
    write_files,
)

FORCED = {"NKILIB_FORCE_BUNDLED_LIBRARY": "1"}
SMALL_RUN = ("--tokens=256", "--hidden=128", "--q-heads=2")

# Each prints whose code it got.
THEIR_MODULES = """
import nkilib
from nkilib.experimental import transformer
from nkilib.core.utils.helpers import owner
from nkilib.experimental.attention import ring_attention, sparse
print(*{nkilib.SDK_BUILD, nkilib.core.utils.helpers.owner, owner, transformer.owner,
        sparse.owner, ring_attention()})
"""
IMPORT_FROM_MODULE = (
    "from nkilib.experimental.attention.swa_fused_cte import swa_fused_cte as from_module"
)
KERNEL = f"""
{IMPORT_FROM_MODULE}
from nkilib.experimental.attention import swa_fused_cte as from_package
assert from_package is from_module and callable(from_package)
print("ours" if hasattr(from_package, "__getitem__") else from_package())
"""
OUR_MODULES = """
from nkilib import __version__, launch, sim
import nkilib.kernels, nkilib.sim.trace
assert nkilib.sim is sim and sim.__name__ == "nkilib.sim"
"""


def _build(hook, folder):
    code = f"import hatchling.build as b; print(b.{hook}({str(folder)!r}))"
    return folder / run(sys.executable, "-c", code, cwd=ROOT).stdout.strip()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return _build("build_wheel", tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Our wheel and no SDK. Tests add one through PYTHONPATH, and leave this as it is."""
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(wheel)
    return environment


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def _assert_sdk_is_intact(environment):
    on_disk = {
        str(path.relative_to(environment.site_packages)): path.read_text()
        for path in (environment.site_packages / "nkilib").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert on_disk == sdk_files()
    assert environment.python(THEIR_MODULES) == "bundled"


def _assert_both_work(environment):
    _assert_sdk_is_intact(environment)
    assert environment.python(OUR_MODULES + KERNEL + THEIR_MODULES) == "ours\nbundled"


def test_sdk_first_then_ours_then_ours_removed(environment, wheel, tmp_path):
    environment.install(build_sdk_wheel(tmp_path))
    environment.install(wheel)
    _assert_both_work(environment)
    assert "modelled" in environment.nkilib("run", *SMALL_RUN).lower()

    environment.uninstall("swa-fused-nki")
    _assert_sdk_is_intact(environment)
    assert environment.python(f"{IMPORT_FROM_MODULE}; print(from_module())") == "bundled"
    assert not list(environment.site_packages.glob("*swa_fused*"))


def test_ours_first_then_sdk_then_sdk_removed(environment, wheel, tmp_path):
    environment.install(wheel)
    environment.install(build_sdk_wheel(tmp_path))
    _assert_both_work(environment)

    environment.uninstall("mock-sdk")
    assert environment.python(OUR_MODULES + KERNEL) == "ours"


def test_editable_install_beside_the_sdk(environment, tmp_path):
    write_files(environment.site_packages, sdk_files())
    environment.install(_build("build_editable", tmp_path))
    _assert_both_work(environment)
    assert environment.python("import nkilib; print(nkilib.__path__[0])") == str(ROOT / "nkilib")


def test_checkout_root_beside_the_sdk_with_nothing_installed(environment):
    write_files(environment.site_packages, sdk_files())
    assert environment.python(OUR_MODULES + KERNEL + THEIR_MODULES, cwd=ROOT) == "ours\nbundled"
    assert environment.python(KERNEL, cwd=ROOT, **FORCED) == "bundled"


def test_checkout_root_comes_before_the_installed_wheel(installed):
    paths = installed.python("import nkilib; print(*nkilib.__path__)", cwd=ROOT)
    assert paths == str(ROOT / "nkilib")


def test_wheel_writes_nothing_where_the_sdk_lives(wheel):
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    version = wheel.name.split("-")[1]
    assert tops == {"_swa_fused_nki", "swa_fused_nki.pth", f"swa_fused_nki-{version}.dist-info"}


def test_wheel_has_the_packages_version_and_is_marked_as_typed(wheel):
    assert wheel.name.split("-")[1] == nkilib.__version__
    assert "_swa_fused_nki/nkilib/py.typed" in zipfile.ZipFile(wheel).namelist()


def test_wheel_runs_alone_outside_the_checkout(installed):
    assert "modelled" in installed.nkilib("run", *SMALL_RUN).lower()
    assert installed.nkilib("--version").split()[1] in " ".join(
        path.name for path in installed.site_packages.glob("*.dist-info")
    )


def test_interpreter_start_loads_the_finder_and_nothing_else(installed, environment):
    code = "import sys; print(*sys.modules)"
    added = set(installed.python(code).split()) - set(environment.python(code).split())
    assert added == {"_swa_fused_nki"}


def test_importing_the_package_loads_no_dependency(installed):
    assert installed.python("import nkilib, sys; print('numpy' in sys.modules)") == "False"


def test_switch_hands_the_kernel_back_and_keeps_the_rest(installed, tmp_path):
    sdk = {"PYTHONPATH": write_files(tmp_path, sdk_files())}
    code = OUR_MODULES + KERNEL + THEIR_MODULES
    assert installed.python(code, **sdk, **FORCED) == "bundled\nbundled"
    assert installed.python(KERNEL, **sdk, NKILIB_FORCE_BUNDLED_LIBRARY="0") == "ours"
    assert "the SDK's (" in installed.nkilib("doctor", **sdk, **FORCED)
    assert "ours, from" in installed.nkilib("doctor", **sdk)


def test_switch_leaves_our_own_layers_and_commands_on_our_kernel(installed, tmp_path):
    sdk = {"PYTHONPATH": write_files(tmp_path, sdk_files()), **FORCED}
    code = """
import inspect, nkilib.layers
from nkilib._backend.own_kernels import swa_fused_cte
print("_swa_fused_nki" in inspect.getfile(swa_fused_cte.func))
"""
    assert installed.python(code + KERNEL, **sdk) == "True\nbundled"
    assert "modelled" in installed.nkilib("run", *SMALL_RUN, **sdk).lower()


def test_switch_leaves_ours_where_the_sdk_has_no_such_kernel(installed, tmp_path):
    older = {path: text for path, text in sdk_files().items() if "/attention/" not in path}
    report = installed.nkilib("doctor", PYTHONPATH=write_files(tmp_path, older), **FORCED)
    assert "but the SDK has none" in report


def test_shared_package_exports_both_sides_names(installed, tmp_path):
    code = "from nkilib.experimental.attention import *; print(ring_attention(), swa_fused_cte)"
    assert installed.python(code, PYTHONPATH=write_files(tmp_path, sdk_files())).startswith("bund")


def test_sdk_swapped_for_the_standalone_library(installed, tmp_path):
    standalone = sdk_files("nkilib_src/nkilib", "standalone") | {"nkilib_src/__init__.py": ""}
    sdk = {"PYTHONPATH": write_files(tmp_path, sdk_files() | standalone)}
    code = OUR_MODULES + KERNEL + THEIR_MODULES
    assert installed.python(code, **sdk) == "ours\nstandalone"
    assert installed.python(code, **sdk, **FORCED) == "bundled\nbundled"
    own_name = "from nkilib_src.nkilib.experimental.attention.swa_fused_cte import swa_fused_cte\n"
    assert installed.python(own_name + KERNEL + "print(swa_fused_cte())", **sdk) == (
        "ours\nstandalone"
    )


def test_sdk_that_imports_the_kernel_while_it_starts(installed, tmp_path):
    eager = sdk_files()
    eager["nkilib/experimental/__init__.py"] += "from . import attention"
    eager["nkilib/experimental/attention/__init__.py"] += "from .swa_fused_cte import *"
    sdk = {"PYTHONPATH": write_files(tmp_path, eager)}
    assert installed.python(KERNEL + OUR_MODULES + THEIR_MODULES, **sdk) == "ours\nbundled"
    assert installed.python(KERNEL, **sdk, **FORCED) == "bundled"


def test_sdk_folders_without_init_files(installed, tmp_path):
    bare = {path: text for path, text in sdk_files().items() if "__init__" not in path}
    code = KERNEL + "from nkilib.experimental.attention.sparse import owner; print(owner)"
    assert installed.python(code, PYTHONPATH=write_files(tmp_path, bare)) == "ours\nbundled"
