"""Copies of a sequence, and a cache that is enlarged while in use."""

import pytest

from nkilib.cache import KVLayerSpec, PoolExhaustedError, SlotError, SpecError
from simulator_tests.cache.support import (
    CROSS,
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    append,
    held,
    make,
    refused,
    rows,
    serve,
)

EVERY_LAYOUT = (
    FULL,
    SLIDING,
    KVLayerSpec(layout=Layout.Continuous),
    KVLayerSpec(layout=Layout.Continuous, window=8),
)


def assert_holds(cache, slot, values):
    for layer, spec in enumerate(EVERY_LAYOUT):
        assert held(cache, layer, slot) == values[-spec.window :]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("length", [3, 20, 22])
def test_a_fork_goes_its_own_way(length, device):
    cache, prompt = make(*EVERY_LAYOUT, device=device, kv_dtype="float32"), list(range(length))
    slot, _ = serve(cache, prompt)
    copy = cache.fork(slot)
    assert cache.blocks()["paged, 2 x 4"].used == length // 4 + 2 * (length % 4 > 0)
    append(cache, slot, [50, 51, 52])
    append(cache, copy, [60, 61])
    assert_holds(cache, slot, [*prompt, 50, 51, 52])
    cache.retire(slot)
    assert_holds(cache, copy, [*prompt, 60, 61])


def test_a_rewind_into_a_block_that_a_fork_shares_leaves_the_other_alone():
    cache = make(FULL)
    slot, _ = serve(cache, range(8))
    copy = cache.fork(slot)
    cache.rewind(copy, 3)
    append(cache, copy, [70, 71, 72])
    assert held(cache, 0, slot) == list(range(8))
    assert held(cache, 0, copy) == [0, 1, 2, 3, 4, 70, 71, 72]


def test_a_fork_does_not_claim_the_rest_of_the_prompt():
    cache = make(FULL)
    slot, _ = cache.admit(range(12))
    append(cache, slot, range(4))
    copy = cache.fork(slot)
    append(cache, copy, [90] * 4)
    cache.retire(copy)
    assert cache.admit(range(12))[1] == 4


def test_states_and_cross_layers_are_forked_and_survive_growth():
    cache = make(FULL, HYBRID, CROSS, max_seqs=1)
    slot, _ = cache.admit()
    cache.state(1).recurrent_state[slot] = cache.state(1).conv_states[0][slot] = 7
    cache.fill(2, slot, rows([1, 2]), -rows([1, 2]))
    cache.grow(max_seqs=3)
    copy, state = cache.fork(slot), cache.state(1)
    for slab in (state.recurrent_state, *state.conv_states):
        assert [float(slab[index].max()) for index in range(3)] == [7, 7, 0]
    assert held(cache, 2, copy) == [1, 2]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_growth_keeps_every_sequence(device):
    cache = make(*EVERY_LAYOUT, max_seqs=1, num_blocks=5, device=device, kv_dtype="float32")
    slot, _ = serve(cache, range(18))
    with pytest.raises(PoolExhaustedError, match="max_seqs"):
        cache.fork(slot)
    cache.grow(max_seqs=2, num_blocks=11)
    other, _ = serve(cache, range(30, 54))
    assert_holds(cache, slot, list(range(18)))
    assert_holds(cache, other, list(range(30, 54)))
    assert cache.blocks()["paged, 2 x 4"] == (11, 0, 0)


def test_growth_keeps_cached_prefixes_and_a_pool_that_fills_every_slot():
    cache = make(FULL, SLIDING, max_seqs=1, num_blocks=0)
    cache.retire(serve(cache, range(20))[0])
    cache.grow(max_seqs=2)
    assert cache.blocks()["paged, 2 x 4"] == (0, 5, 27)
    slot, cached = serve(cache, range(22))
    assert cached == 20 and held(cache, 1, slot) == list(range(14, 22))


def test_refusals_change_nothing():
    cache = make(FULL, num_blocks=2)
    slot, _ = serve(cache, range(6))
    with refused(cache, PoolExhaustedError, "num_blocks", 0):
        cache.fork(slot)
    with refused(cache, SlotError, "slot"):
        cache.fork(1)
    with refused(cache, SpecError, "num_blocks"):
        cache.grow(max_seqs=4, num_blocks=1)
    with refused(cache, SpecError, "max_seqs"):
        cache.grow(max_seqs=1)
    with cache.step({slot: 1}), pytest.raises(SlotError, match="step is already open"):
        cache.grow(max_seqs=4)
    with refused(windowed := make(SLIDING), SpecError, "num_blocks"):
        windowed.grow(num_blocks=99)
