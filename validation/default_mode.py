"""Runs other people's kernels, which our cautious rules were not written for."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from nkilib.sim import SimulationWarning
from nkilib.sim.run import STRICT_VARIABLE


@contextmanager
def default_mode() -> Iterator[None]:
    """Leave strict mode, and keep quiet about the patterns that it would refuse."""
    with mock.patch.dict(os.environ, {STRICT_VARIABLE: "0"}), warnings.catch_warnings():
        warnings.simplefilter("ignore", SimulationWarning)
        yield
