"""What the case modules share."""

from functools import partial

import pytest

from nkilib.experimental.attention import swa_fused_cte
from nkilib.workload import Workload, build_arguments, verify


def verify_cte(launcher, call):
    """Run a `Workload`, or ready-made arguments, and hold the results to the contract."""
    arguments = build_arguments(call) if isinstance(call, Workload) else call
    return verify(partial(launcher, swa_fused_cte), arguments, launcher.target)


def each_workload(*changes, **shared):
    """Parametrize `workload` with one case for each dict of fields, named after them."""
    return pytest.mark.parametrize(
        "workload",
        [
            pytest.param(
                Workload(**{"seed": seed, **shared, **change}),
                id="-".join(f"{name}={value}" for name, value in change.items()).replace(" ", ""),
            )
            for seed, change in enumerate(changes)
        ],
    )
