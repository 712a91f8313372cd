"""The simulator says where NaN in an output came from."""

import warnings

import numpy as np
import pytest

from nkilib.experimental.attention import swa_fused_cte
from nkilib.sim import SimulationWarning, simulate_kernel
from nkilib.workload import Workload, build_arguments


def test_padding_that_is_not_declared_is_named():
    arguments = build_arguments(Workload(prior=5))
    arguments["hidden_states"][:, 100:] = np.nan
    with pytest.warns(SimulationWarning, match=r"hidden_states is not finite at \[0, 100, 0\]"):
        simulate_kernel(swa_fused_cte, **arguments)


def test_nan_that_reaches_no_output_is_not():
    arguments = build_arguments(Workload(prior=5))
    arguments["hidden_states"][:, 100:] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        simulate_kernel(swa_fused_cte, **arguments, seq_lens=np.array([[100]], np.int32))
