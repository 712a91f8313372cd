"""Prefix hits: how far they reach, and what is evicted."""

import pytest

from nkilib.cache import KVLayerSpec, PagedParams, PoolExhaustedError, SpecError
from simulator_tests.cache.support import (
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    append,
    held,
    make,
    refused,
    serve,
)

POOL = "paged, 2 x 4"


def visit(cache, prompt):
    slot, cached = serve(cache, prompt)
    cache.retire(slot)
    return cached


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [
        (range(13), 12),
        (range(12), 8),  # the last token is always computed
        ([*range(7), 99, *range(8, 13)], 4),
        ([*range(4, 13)], 0),  # the same blocks at other positions
        ([*range(4), *range(8, 13)], 4),
        ([2**32, *range(1, 13)], 0),
    ],
)
def test_live_sequences_share_their_full_blocks(prompt, cached):
    cache = make(FULL)
    serve(cache, range(14))
    slot, hit = cache.admit(prompt)
    assert hit == cached and held(cache, 0, slot) == list(range(cached))
    assert cache.blocks()[POOL].used == 4


def test_a_prompt_is_not_shared_before_it_is_written():
    cache = make(FULL)
    slot, _ = cache.admit(range(13))
    append(cache, slot, range(5))
    with cache.step({slot: 8}):
        assert cache.admit(range(13))[1] == 4


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    cache = make(FULL, num_blocks=6)
    old, recent = range(9), range(20, 29)
    assert [visit(cache, prompt) for prompt in (recent, old, recent)] == [0, 0, 8]
    assert cache.blocks()[POOL] == (0, 4, 2)
    visit(cache, range(40, 49))
    assert [cache.admit(prompt)[1] for prompt in (old, recent)] == [4, 8]


def test_a_rewind_copies_a_shared_block_or_is_refused():
    cache = make(FULL, num_blocks=3)
    (a, _), (b, _) = serve(cache, range(9)), cache.admit(range(9))
    with refused(cache, PoolExhaustedError, "num_blocks", 0):
        cache.rewind(b, 2)
    cache.rewind(a, 3)  # frees the block that its copy needs
    append(cache, a, [50, 51])
    assert held(cache, 0, a) == [*range(6), 50, 51] and held(cache, 0, b) == list(range(8))


def test_tokens_written_after_a_rewind_are_not_taken_for_the_prompt():
    cache = make(FULL)
    slot, _ = serve(cache, range(9))
    cache.rewind(slot, 3)
    append(cache, slot, [50, 51, 52])
    cache.retire(slot)
    assert cache.admit(range(9))[1] == 4


@pytest.mark.parametrize(("window", "cached"), [(8, 28), (6, 30)])
@pytest.mark.parametrize("others", [[], [FULL]])
def test_a_chats_next_turn_hits_through_windows(window, cached, others):
    cache = make(KVLayerSpec(window=window), *others)
    slot, _ = serve(cache, range(10))
    append(cache, slot, range(10, 30))
    with refused(cache, SpecError, "token_ids"):
        cache.retire(slot, range(10, 30))
    cache.retire(slot, range(31))  # the last token sampled is never stored
    cache.admit()
    slot, hit = serve(cache, range(33))
    assert hit == cached
    for layer, spec in enumerate(cache.specs):
        assert held(cache, layer, slot) == list(range(33))[-spec.window :]


def test_no_hit_where_the_window_cannot_be_restored():
    cache = make(SLIDING, FULL)
    slot, _ = serve(cache, range(30))
    assert cache.admit([*range(20), 99])[1] == 0  # the first is still live
    cache.retire(slot)
    assert visit(cache, [*range(24), 98]) == 0


def test_a_window_that_has_not_slid_restores_any_block_boundary():
    cache = make(SLIDING, FULL)
    visit(cache, range(10))
    assert visit(cache, [*range(6), 99]) == 4


def test_a_state_resumes_only_where_it_stopped():
    cache = make(FULL, HYBRID)
    slot, _ = serve(cache, range(10))
    state = cache.state(1)
    state.recurrent_state[slot], state.conv_states[0][slot] = 3, 5
    cache.retire(slot)
    assert cache.admit([*range(9), 99, 99])[1] == 0
    slot, cached = cache.admit(range(12))
    assert cached == 10 and held(cache, 0, slot) == list(range(10))
    assert (state.recurrent_state[slot] == 3).all() and (state.conv_states[0][slot] == 5).all()


def test_snapshots_are_bounded_and_reported():
    cache = make(SLIDING, max_snapshots=2)
    for first in (0, 50, 100):
        visit(cache, range(first, first + 21))
    assert cache.memory()["snapshots"] == 2 * 8 * (2 * 2 * 4 * 2)  # two windows of K and V in bf16
    assert [cache.admit(range(first, first + 25))[1] for first in (0, 50)] == [0, 20]


@pytest.mark.parametrize(
    ("spec", "config"),
    [
        (FULL, {"paged": PagedParams(4, prefix_caching=False)}),
        (FULL, {"paged": None}),
        (KVLayerSpec(layout=Layout.Continuous), {}),
        (SLIDING, {"max_snapshots": 0}),
    ],
)
def test_caches_that_never_hit(spec, config):
    cache = make(FULL, spec, **config)
    assert [visit(cache, range(9)), visit(cache, range(10))] == [0, 0]


@pytest.mark.parametrize("spec", [FULL, SLIDING])
def test_only_equal_salts_share(spec):
    cache, salts = make(spec, num_blocks=32), [None, "", "1", b"1", 1, "\ud800"]
    for expected in (0, 8):
        for index, salt in enumerate(salts):
            slot, cached = cache.admit(range(9), salt=salt)
            assert cached == expected
            append(cache, slot, [index] * (9 - cached))
            assert set(held(cache, 0, slot)) == {index}
            cache.retire(slot)
    for salt in (1.0, True, ["a"]):
        with refused(cache, SpecError, "salt"):
            cache.admit(range(9), salt=salt)
