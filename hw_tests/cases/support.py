"""What the case modules share."""

from functools import partial

import numpy as np
import pytest

from nkilib.experimental.attention import swa_fused_cte, swa_fused_tkg
from nkilib.workload import Workload, build_arguments, verify
from nkilib.workload.stages import run_stages


def _verify(run, launcher, call):
    """Run a `Workload`, or ready-made arguments, and hold the results to the contract."""
    arguments = build_arguments(call) if isinstance(call, Workload) else call
    return verify(run, arguments, launcher.target)


def verify_cte(launcher, call):
    return _verify(partial(launcher, swa_fused_cte), launcher, call)


def verify_tkg(launcher, call):
    return _verify(partial(launcher, swa_fused_tkg), launcher, call)


def verify_stages(launcher, call):
    return _verify(partial(run_stages, launcher), launcher, call)


def worst_token_error(actual, wanted):
    """The largest relative L2 error over the last axis; NaN if there is one."""
    assert actual.shape == wanted.shape
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    return (np.linalg.norm(actual - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


def refusal_of(launcher, arguments, kernel=swa_fused_cte):
    """The message of a refused call. Each back end wraps a failed assert in its own way."""
    caches = [arguments[name] for name in ("k_cache", "v_cache") if name in arguments]
    before = [cache.tobytes() for cache in caches]
    with pytest.raises(AssertionError if launcher.backend == "simulator" else Exception) as refusal:
        launcher(kernel, **arguments)
    assert [cache.tobytes() for cache in caches] == before
    return str(refusal.value)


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
