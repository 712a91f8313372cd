"""The `nki` package as the simulator provides it."""

import sys
from functools import cache
from types import ModuleType

from nkilib.sim.kernel import jit
from nkilib.sim.namespace import displaced, package
from nkilib.sim.run import simulate, simulate_kernel

NKI_VERSION = "0.6.0"


@cache
def simulated_modules() -> dict[str, ModuleType]:
    members = {"jit": jit, "simulate": simulate}
    return package(members, simulate_kernel=simulate_kernel, __version__=NKI_VERSION)


def install() -> None:
    """Make `import nki` resolve to the simulator for the rest of this process.

    This hides an installed SDK from later imports, so nothing in nkilib calls it when there is one.
    """
    ours = simulated_modules()
    for name in [name for name in sys.modules if name.partition(".")[0] == "nki"]:
        if sys.modules[name] is not ours.get(name):
            displaced[name] = sys.modules.pop(name)
    sys.modules.update(ours)
