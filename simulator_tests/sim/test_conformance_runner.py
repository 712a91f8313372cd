"""The conformance runner's judging, on a kernel of our own. AWS's kernels are not needed here."""

import numpy as np
import pytest

from simulator_tests.sim.harness import nl, normal, output
from validation.conformance.__main__ import main
from validation.conformance.case import Call, Case
from validation.conformance.run import run_case


@pytest.mark.parametrize(("factor", "passes"), [(1.01, True), (1.05, False), (np.nan, False)])
def test_one_bad_row_fails_a_case(factor, passes):
    x = normal(100, 8)
    given = x.copy()
    given[57] *= factor
    call = Call(lambda x: output(nl.load(x)), {"x": given}, lambda: [x.astype(np.float64)])
    assert run_case(Case("copy", "", "trn1", 1, lambda: call)).passed is passes


@pytest.mark.parametrize("flag", ["--sdk", "--library"])
def test_a_folder_that_is_no_checkout_is_refused(flag, tmp_path, capsys):
    assert main([flag, str(tmp_path)]) == 2
    assert f"{tmp_path} is not a checkout" in capsys.readouterr().err
