"""Decides what `import nki` means for our kernels: AWS's SDK if there is one, else ours."""

import importlib
import sys


def sdk_installed() -> bool:
    """Whether `import nki` gives AWS's SDK. PyPI's placeholder raises ImportError instead."""
    try:
        module = importlib.import_module("nki")
    except ImportError:
        return False
    # A stray folder called nki imports too, as an empty namespace package.
    return hasattr(module, "jit") and not getattr(module, "__nkilib_simulator__", False)


def ensure_nki() -> None:
    """Make `import nki` work, without shadowing an installed SDK."""
    if getattr(sys.modules.get("nki"), "__nkilib_simulator__", False) or sdk_installed():
        return
    from nkilib.sim.modules import install

    install()
