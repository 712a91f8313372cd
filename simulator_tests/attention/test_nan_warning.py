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


def test_a_sink_of_minus_infinity_is_not_blamed():
    arguments = build_arguments(Workload(prior=5))
    arguments["sink"][:] = -np.inf
    arguments["k_cache"][:] = np.nan  # the real cause, in an argument that is never named
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output, *_ = simulate_kernel(swa_fused_cte, **arguments)
    assert np.isnan(output).any()


def test_nan_beside_it_is():
    arguments = build_arguments(Workload(prior=5))
    arguments["sink"][0, :2] = -np.inf, np.nan
    with pytest.warns(SimulationWarning, match=r"sink is not finite at \[0, 1\]"):
        simulate_kernel(swa_fused_cte, **arguments)
