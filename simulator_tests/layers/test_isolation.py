"""One request's non-finite values, or one layer's failure, must reach no other request."""

import contextlib

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams, SpecError
from nkilib.launch import observe
from nkilib.layers import AttentionLayer
from simulator_tests.layers.support import ROPE, D, embed, random_weights, run

LAYER = AttentionLayer(random_weights(), backend="simulator")


def make(window=0, kv_dtype="bfloat16"):
    config = KVCacheConfig(1, D, 4, 128, PagedParams(16), kv_dtype=kv_dtype)
    return KVCache.make(config, [KVLayerSpec(window=window)])


@pytest.mark.parametrize(("window", "kv_dtype"), [(0, "float8_e4m3"), (16, "bfloat16")])
def test_a_non_finite_prompt_spares_its_neighbours_and_is_not_shared(window, kv_dtype):
    prompts = [range(35), range(100, 135), range(200, 203)]
    outputs, hits = [], []
    for is_poisoned in (False, True):
        cache = make(window, kv_dtype)
        hidden = {cache.admit(prompt)[0]: embed(prompt) for prompt in prompts}
        if is_poisoned:
            hidden[0][3, 5] = np.inf
        outputs.append(run(cache, LAYER, hidden))
        for slot in hidden:
            cache.retire(slot)
        hits.append([cache.admit(prompt)[1] for prompt in prompts[:2]])
    assert not np.isfinite(outputs[1][3].astype(np.float32)).any()
    assert outputs[0][35:].tobytes() == outputs[1][35:].tobytes()
    assert hits == [[32, 32], [0, 32]]


def test_a_kernels_row_holds_one_sequence_and_zeros():
    cache, launches, counts = make(), [], (3, 1, 20, 2)
    hidden = np.full((4, 20, D), np.nan, np.float32)
    for row, count in enumerate(counts):
        hidden[row, :count] = row + 1
    slots = [cache.admit(range(100 * row, 100 * row + n))[0] for row, n in enumerate(counts)]
    with observe(launches.append), cache.step(dict(zip(slots, counts, strict=True))) as step:
        output = LAYER(hidden, *ROPE.tables(np.arange(20)[None], D), step[0])
    given = [launch.kwargs["hidden_states"].astype(np.float32) for launch in launches]
    assert [each.max(axis=2).sum(axis=1).tolist() for each in given] == [[3, 2, 8, 0], [60]]
    assert np.isfinite(output).all()
    cache.retire(slots[2])
    assert cache.admit(range(200, 220))[1] == 16  # NaN in the padding does not count


def test_a_layer_that_failed_inside_a_step_shares_nothing():
    cache = make()
    slot, _ = cache.admit(range(20))
    with cache.step({slot: 20}) as step, contextlib.suppress(SpecError):
        LAYER(embed(range(19)), *ROPE.tables(step.positions, D), step[0])
    assert cache.admit(range(20))[1] == 0
