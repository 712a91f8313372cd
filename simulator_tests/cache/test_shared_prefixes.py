"""Prefixes that windows and states would lose: system prompts, repeats and chats."""

import itertools

import pytest

from nkilib.cache import KVLayerSpec, SlotError
from simulator_tests.cache.support import (
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    assert_cold,
    fingerprints,
    held,
    make,
    prefill,
    rows,
    run_step,
)

SYSTEM = list(range(22))  # five whole blocks
STACKS = {
    "alternating": [SLIDING, FULL],
    "windows only": [KVLayerSpec(window=6), KVLayerSpec(window=13)],
    "continuous window": [FULL, KVLayerSpec(window=5, layout=Layout.Continuous)],
}
_unused = itertools.count(1000)


def fresh(count):
    return list(itertools.islice(_unused, count))


def server(*specs, **changes):
    sizes = {"max_seqs": 4, "max_tokens_per_seq": 256, "num_blocks": 80, "kv_dtype": "float32"}
    return make(*specs, **{**sizes, **changes})


def request(cache, prompt, answer=(), chunk=10**6):
    slot, cached = prefill(cache, prompt, chunk)
    whole = [*prompt, *answer]
    if answer:
        run_step(cache, {slot: fingerprints(whole)})
    cache.retire(slot, whole)
    return cached


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("chunk", [1, 7, 19, 100])
@pytest.mark.parametrize("max_rewind", [0, 3])
@pytest.mark.parametrize("is_retired", [False, True])
def test_a_system_prompt_hits_from_the_third_request(stack, chunk, max_rewind, is_retired):
    cache, hits = server(*STACKS[stack], max_rewind=max_rewind), []
    for suffix in (37, 45, 1):
        prompt = SYSTEM + fresh(suffix)
        slot, cached = prefill(cache, prompt, chunk)
        hits.append(cached)
        if is_retired:
            cache.retire(slot)
    assert (hits[0], hits[2]) == (0, 20)
    slot, _ = cache.admit(prompt)
    cache.rewind(slot, max_rewind)
    assert_cold(cache, slot, fingerprints(SYSTEM[: 20 - max_rewind]))


def test_requests_that_arrive_together_leave_their_prefixes():
    cache, other = server(SLIDING, FULL, max_seqs=6), fresh(13)
    prompts = [prefix + fresh(30) for prefix in (SYSTEM, SYSTEM, other, other)]
    run_step(cache, {cache.admit(prompt)[0]: fingerprints(prompt) for prompt in prompts})
    assert [prefill(cache, prefix + fresh(2))[1] for prefix in (SYSTEM, other)] == [20, 12]


def test_update_saves_a_window_that_it_passes_with_every_slot_taken():
    cache, hits = server(SLIDING, SLIDING, max_seqs=1), []
    for _ in range(3):
        prompt = SYSTEM + fresh(30)
        (slot, cached), marks = cache.admit(prompt), fingerprints(prompt)
        assert_cold(cache, slot, marks[:cached])
        for layer, start in itertools.product((0, 1), range(cached, len(marks), 7)):
            cache.update(layer, slot, rows(marks[start:][:7]), -rows(marks[start:][:7]))
        cache.retire(slot)
        hits.append(cached)
    assert hits == [0, 0, 20]


def test_own_kernels_with_no_free_slot_hit_once_a_step_ends_at_the_checkpoint():
    cache = server(SLIDING, FULL, max_seqs=1)
    assert [request(cache, SYSTEM + fresh(30)) for _ in range(3)] == [0, 0, 0]
    assert request(cache, SYSTEM + fresh(30), chunk=20) == 0
    assert request(cache, SYSTEM + fresh(30)) == 20


def test_a_borrowed_slot_is_not_written_by_a_call_inside_the_step():
    cache = server(SLIDING, max_seqs=3)
    earlier = SYSTEM + fresh(30)
    idle, _ = prefill(cache, earlier)
    slot, _ = cache.admit(SYSTEM + fresh(30))
    with cache.step({slot: 52}):
        with pytest.raises(SlotError, match="already open"):
            cache.fork(idle)
        late, cached = cache.admit(earlier)
    assert cached == 0 and held(cache, 0, late) == []


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("length", [39, 40, 41])
def test_a_repeat_and_a_turn_without_the_reasoning_hit_the_prompts_end(stack, length):
    cache, prompt = server(*STACKS[stack]), fresh(length)
    assert request(cache, prompt, answer=fresh(40)) == 0
    assert request(cache, prompt + fresh(9), answer=fresh(40)) == length // 4 * 4
    assert request(cache, prompt) == (length - 1) // 4 * 4


@pytest.mark.parametrize("specs", [[FULL], [SLIDING], [SLIDING, FULL]])
@pytest.mark.parametrize("max_snapshots", [1, 8])
def test_a_prefix_in_use_outlives_one_off_requests_in_bounded_memory(specs, max_snapshots):
    cache = server(*specs, num_blocks=16, max_snapshots=max_snapshots)
    before = cache.memory()
    for _ in range(2):
        request(cache, SYSTEM + fresh(18))
    for _ in range(30):
        request(cache, fresh(21), answer=fresh(15))
    assert request(cache, SYSTEM + fresh(18)) == 20
    after = cache.memory()
    window = 3 * 4 * (2 * 2 * 4 * 4)
    assert after.pop("snapshots", 0) <= (1 + 2 * max_snapshots) * window and after == before


@pytest.mark.parametrize("specs", [[FULL], [SLIDING, FULL]])
@pytest.mark.parametrize("chunk", [3, 100])
def test_a_prefix_is_in_use_even_if_its_second_request_missed(specs, chunk):
    cache, hits = server(*specs, num_blocks=16), []
    for _ in range(3):
        hits.append(request(cache, SYSTEM + fresh(18), chunk=chunk))
        for _ in range(10):
            request(cache, fresh(21), answer=fresh(15))
    assert hits == [0, 0, 20]


@pytest.mark.parametrize("specs", [[FULL], [SLIDING, FULL]])
def test_prefixes_that_fell_out_of_use_leave_room_for_a_chat(specs):
    cache = server(*specs, num_blocks=60)
    for prefix in (fresh(20) for _ in range(15)):
        assert [request(cache, prefix + fresh(15)) for _ in range(3)][2] == 20
    chat = fresh(9)
    for turn in range(6):
        assert request(cache, chat, answer=fresh(13)) == (len(chat) - 9) // 4 * 4, turn
        chat += fresh(9)


@pytest.mark.parametrize("keeps_answers", [False, True])
def test_interleaved_chats_keep_their_hits_whatever_was_shared_before(keeps_answers):
    cache = server(SLIDING, FULL, num_blocks=400)
    for prompt in (fresh(21) for _ in range(9)):
        assert [request(cache, prompt, answer=fresh(13)) for _ in range(2)] == [0, 20]
    chats = [SYSTEM + fresh(15) for _ in range(4)]  # half of max_snapshots
    for turn, chat in itertools.product(range(6), chats):
        answer = fresh(16)
        cached = request(cache, chat, answer)
        assert not turn or cached == (len(chat) - 8) // 4 * 4
        chat += answer * keeps_answers + fresh(8)
    assert request(cache, SYSTEM + fresh(1)) == 20


def test_states_are_saved_where_a_step_ends():
    cache = server(FULL, SLIDING, HYBRID)
    assert [request(cache, SYSTEM + fresh(30), chunk=7) for _ in range(3)] == [0, 0, 0]
    prompt = SYSTEM + fresh(31)
    slot, _ = cache.admit(prompt)
    assert cache.checkpoints(slot) == [20, 52, 53]
    for stop in cache.checkpoints(slot):
        run_step(cache, {slot: fingerprints(prompt[:stop])})
    run_step(cache, {slot: fingerprints(prompt + fresh(20))})
    later = (SYSTEM + fresh(3), prompt, prompt + fresh(5))
    assert [request(cache, each) for each in later] == [20, 52, 53]
