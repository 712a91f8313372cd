"""A stand-in for the ``nkilib`` that the Neuron SDK installs, and environments to put it in."""

import os
import subprocess
import sys
import textwrap
import venv
import zipfile
from pathlib import Path

import ml_dtypes
import numpy

ROOT = Path(__file__).parents[2]

# Like the SDK's: it gives way to nkilib_src where that exists, else imports all its sub-packages.
_TOP_INIT = """
    import importlib, importlib.util, os, pkgutil, sys

    SDK_BUILD = OWNER
    _forced = os.environ.get("NKILIB_FORCE_BUNDLED_LIBRARY") == "1"
    if __name__ == "nkilib" and not _forced and importlib.util.find_spec("nkilib_src"):
        sys.modules["nkilib"] = importlib.import_module("nkilib_src.nkilib")
        for _name in [name for name in sys.modules if name.startswith("nkilib_src.nkilib.")]:
            sys.modules[_name.removeprefix("nkilib_src.")] = sys.modules[_name]
    else:
        for _found in pkgutil.iter_modules(__path__):
            importlib.import_module("." + _found.name, __name__)
"""
_FILES = {
    "__init__.py": _TOP_INIT,
    "core/__init__.py": "",
    "core/utils/__init__.py": "",
    "core/utils/helpers.py": "owner = OWNER",
    "experimental/__init__.py": "",
    "experimental/transformer/__init__.py": "from ...core.utils.helpers import owner",
    "experimental/attention/__init__.py": """
        from .ring_attention import ring_attention
        __all__ = ["ring_attention"]
    """,
    "experimental/attention/ring_attention.py": "def ring_attention(): return OWNER",
    "experimental/attention/sparse.py": "from ...core.utils.helpers import owner",
    "experimental/attention/swa_fused_cte.py": "def swa_fused_cte(): return OWNER",
}


def sdk_files(folder="nkilib", owner="bundled"):
    """The mock's files by path. Each reports ``owner``, so a test can tell whose it imported."""
    return {
        f"{folder}/{path}": textwrap.dedent(text).replace("OWNER", repr(owner)) + "\n"
        for path, text in _FILES.items()
    }


def write_files(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def build_sdk_wheel(folder):
    info = "mock_sdk-1.0.dist-info"
    files = sdk_files() | {
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: mock-sdk\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    wheel = folder / "mock_sdk-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


def run(*command, cwd, check=True, **variables):
    """Run a command that sees this checkout only if it is told to."""
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # without bytecode each child is slow
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    """A virtual environment holding NumPy and ml_dtypes alone, made without a network."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.interpreter = folder / "bin" / "python"
        (self.site_packages,) = folder.glob("lib/python*/site-packages")
        for module in (numpy, ml_dtypes):
            package = Path(module.__file__).parent
            for source in (package, package.with_suffix(".libs")):
                if source.exists():
                    (self.site_packages / source.name).symlink_to(source)

    def install(self, wheel):
        self._pip("install", "--no-index", "--no-deps", "--no-compile", wheel)

    def uninstall(self, name):
        self._pip("uninstall", "--yes", name)

    def _pip(self, *words):
        pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
        run(*pip, "--python", self.interpreter, *words, cwd=self.folder)

    def python(self, code, cwd=None, **variables):
        """Run code outside the checkout and return what it printed."""
        done = run(
            self.interpreter, "-c", textwrap.dedent(code), cwd=cwd or self.folder, **variables
        )
        return done.stdout.strip()

    def nkilib(self, *words, **variables):
        return run(self.folder / "bin" / "nkilib", *words, cwd=self.folder, **variables).stdout
