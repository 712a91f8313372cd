"""A user's kernel may hand the stages slices of its own tensors."""

import nki
import numpy as np
import pytest

from hw_tests.cases.support import verify_stages
from nkilib.experimental.attention import paged_attention, qkv_rope, write_kv_cache
from nkilib.workload import Workload

SLICED = {qkv_rope: ("hidden_states", "sin_cache"), paged_attention: "qv", write_kv_cache: "k"}


@nki.jit
def on_slices(stage, given, names, axis):
    halves = {name: given[name].slice(axis, 0, given[name].shape[axis] // 2) for name in names}
    return stage(**{**given, **halves})


@pytest.mark.parametrize("axis", [1, 2, -1], ids=["tokens", "heads", "features"])
def test_the_stages_take_views_with_gaps(launcher, axis):
    def launch(stage, **given):
        names = tuple(SLICED.get(stage, ()))
        own_axis = axis % given[names[0]].ndim if names else 0
        for name in names:
            given[name] = np.concatenate([given[name], np.full_like(given[name], np.nan)], own_axis)
        return launcher(on_slices, stage, given, names, own_axis)

    launch.target = launcher.target
    verify_stages(launch, Workload(batch=3, tokens=2, prior=(50, 0, 7), block_size=32))
