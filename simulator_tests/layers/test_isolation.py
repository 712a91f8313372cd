"""One request's non-finite values, or one layer's failure, must reach no other request."""

import contextlib

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams, SpecError
from nkilib.launch import observe, resolve
from nkilib.layers import AttentionLayer, Buckets
from simulator_tests.layers.support import ROPE, D, embed, random_weights, run

pytestmark = pytest.mark.filterwarnings("ignore:the output has NaN")
LAYER = AttentionLayer(random_weights(), backend="simulator")


def make(window=0, kv_dtype="bfloat16", max_seqs=4):
    config = KVCacheConfig(1, D, max_seqs, 128, PagedParams(16), kv_dtype=kv_dtype)
    return KVCache.make(config, [KVLayerSpec(window=window)])


def decode_eight(layer, window, kv_dtype, poison):
    """Each sequence has 31 tokens, so the step fills its second block. Sequence 2 is poisoned."""
    cache = make(window, kv_dtype, max_seqs=8)
    prompts = [range(first, first + 33) for first in range(0, 800, 100)]
    slots = [cache.admit(prompt)[0] for prompt in prompts]
    for slot in slots:
        k, v = np.random.default_rng(slot).standard_normal((2, 31, 1, D))
        cache.update(0, slot, k, v)
    hidden = {slot: embed([prompt[31]]) for slot, prompt in zip(slots, prompts, strict=True)}
    with cache.step(dict.fromkeys(slots, 1)) as step:
        view = step[0]
        if poison == "hidden":
            hidden[2][0, 5] = np.inf
        elif poison == "cached V":
            view.v_cache[view.block_tables[2, 1], 0, 3, 5] = np.inf
        output = layer(np.concatenate([*hidden.values()]), *ROPE.tables(step.positions, D), view)
    assert [cache.length(slot) for slot in slots] == [32] * 8
    stored = [np.stack(cache.read(0, slot)).tobytes() for slot in slots]
    hits = []
    for slot, prompt in zip(slots, prompts, strict=True):
        cache.retire(slot)
        hits.append(cache.admit(prompt)[1])
    return output, stored, hits


@pytest.mark.parametrize("window", [0, 32])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3"])
@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_an_infinity_in_one_of_eight_decodes_stays_there(target, kv_dtype, window):
    layer = AttentionLayer(LAYER.weights, backend=resolve("simulator", target=target))
    clean_output, clean_stored, clean_hits = decode_eight(layer, window, kv_dtype, None)
    assert np.isfinite(clean_output.astype(np.float32)).all() and clean_hits == [32] * 8
    for poison in ("hidden", "cached V"):
        output, stored, hits = decode_eight(layer, window, kv_dtype, poison)
        assert not np.isfinite(output[2].astype(np.float32)).any() and hits[2] <= 16
        for other in (0, 1, 3, 4, 5, 6, 7):
            assert output[other].tobytes() == clean_output[other].tobytes()
            assert stored[other] == clean_stored[other] and hits[other] == 32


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
    fused = AttentionLayer(LAYER.weights, backend="simulator", buckets=Buckets(max_work_items=0))
    cache, launches, counts = make(), [], (3, 1, 20, 2)
    hidden = np.full((4, 20, D), np.nan, np.float32)
    for row, count in enumerate(counts):
        hidden[row, :count] = row + 1
    slots = [cache.admit(range(100 * row, 100 * row + n))[0] for row, n in enumerate(counts)]
    with observe(launches.append), cache.step(dict(zip(slots, counts, strict=True))) as step:
        output = fused(hidden, *ROPE.tables(np.arange(20)[None], D), step[0])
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
