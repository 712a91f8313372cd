# `nki` for mypy alone (see mypy_path in pyproject.toml). The types are the simulator's own.

from nki import isa as isa
from nki import language as language

from nkilib.sim.kernel import jit as jit
from nkilib.sim.run import simulate as simulate

__version__: str
