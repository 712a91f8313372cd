"""Steps, direct reads and writes, rewinds, and what a refusal or a failure leaves behind."""

import ml_dtypes
import numpy as np
import pytest

from nkilib.cache import (
    KVLayerSpec,
    LengthError,
    PoolExhaustedError,
    SlotError,
    SpecError,
    WindowError,
)
from nkilib.reference import read_cache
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
    take_step,
)

POOL = "paged, 2 x 4"


def fail_step(cache, counts):
    with pytest.raises(KeyboardInterrupt), cache.step(counts):
        raise KeyboardInterrupt


def test_a_step_lists_sequences_in_the_order_given():
    cache = make(FULL, HYBRID)
    (a, _), (b, _) = serve(cache, range(5)), cache.admit()
    with cache.step({b: 2, a: np.int64(4)}) as step:
        view = step[0]
        assert view.prior_tokens.tolist() == [[0], [5]]
        assert view.block_tables.dtype == view.prior_tokens.dtype == np.int32
        assert (view.block_tables >= 0).sum(axis=1).tolist() == [1, 3]
        assert step.positions.tolist() == [0, 1, 5, 6, 7, 8]
        assert step[1] is cache.state(1) and step.slots == (b, a)
    assert (cache.length(a), cache.length(b)) == (9, 2)


def test_a_long_prefill_fits_the_window_pool_with_every_slot_busy():
    cache = make(SLIDING)
    (a, _), (b, _) = serve(cache, range(10)), serve(cache, range(11))
    first, second = take_step(cache, {a: 40, b: 1})[0].block_tables
    assert np.flatnonzero(first >= 0).tolist() == [0, 1, 2, 10, 11, 12]
    assert set(first[:3]) == set(first[10:13]) and not set(first[:3]) & set(second)


def test_a_step_is_used_once_and_one_at_a_time():
    cache = make(FULL)
    (a, _), (b, _) = cache.admit(), cache.admit()
    early, stale = cache.step({a: 1}), cache.step({b: 1})
    with pytest.raises(SlotError, match="not open"):
        early[0]
    with early:
        with refused(cache, SlotError, "step"):
            cache.step({b: 1})
        for call in (cache.retire, lambda slot: cache.rewind(slot, 0)):
            with refused(cache, SlotError, "slot"):
                call(a)
        with pytest.raises(SpecError, match="layers 0 to 0"):
            early[1]
        with pytest.raises(SpecError, match="pieces"):
            early.launch_tables(0, ((0, 0, 2),), 1, 2)
    with refused(cache, SlotError, "step"), early:
        pass
    cache.retire(b)
    with refused(cache, SlotError, "slot"), stale:
        pass


def test_refused_calls_change_nothing():
    cache = make(SLIDING, FULL, num_blocks=4)
    gone, (slot, _) = cache.admit()[0], serve(cache, range(6))
    with refused(cache, PoolExhaustedError, "max_seqs"):
        cache.admit([1])
    with refused(cache, PoolExhaustedError, "num_blocks", 1):
        cache.step({gone: 4, slot: 7})
    with refused(cache, PoolExhaustedError, "num_blocks", 1):
        cache.update(1, slot, rows(range(11)), rows(range(11)))
    with refused(cache, LengthError, "max_tokens_per_seq"):
        cache.step({slot: 10**12})
    cache.retire(gone)
    with refused(cache, LengthError, "max_tokens_per_seq"):
        cache.admit(range(65))
    for ids in ("text", [[1, 2]], [[1], [2, 3]], [0.5], None):
        with refused(cache, SpecError, "token_ids"):
            cache.admit(ids)
    for counts, field in (({}, "counts"), ([slot], "counts"), ({slot: 0}, "count")):
        with refused(cache, SpecError, field):
            cache.step(counts)
    with refused(cache, LengthError, "count"):
        cache.rewind(slot, 7)
    with refused(cache, LengthError, "start:stop", 1):
        cache.read(1, slot, 0, 7)
    for k, v, field in (
        (rows([1], heads=1), rows([1]), "k"),
        (rows([1]), rows([1, 2]), "v"),
        (rows([]), rows([]), "k"),
        (rows([1]), rows([1]).astype(ml_dtypes.float8_e4m3), "v"),
        ([1.0], rows([1]), "k"),
    ):
        with refused(cache, SpecError, field, 0):
            cache.update(0, slot, k, v)
    for bad in (gone, 2, -1, 1.0, True, None):
        for call in (
            cache.retire,
            cache.length,
            lambda s: cache.step({s: 1}),
            lambda s: cache.rewind(s, 0),
            lambda s: cache.read(0, s),
            lambda s: cache.update(0, s, rows([1]), rows([1])),
        ):
            with refused(cache, SlotError, "slot"):
                call(bad)


def test_a_failed_step_returns_its_blocks_and_spoils_only_wrapped_windows():
    cache = make(FULL, SLIDING)
    (a, _), (b, _) = serve(cache, range(6)), serve(cache, range(20, 26))
    before = cache.blocks()
    fail_step(cache, {a: 6, b: 7})
    assert cache.blocks() == before
    assert held(cache, 1, a) == list(range(6))
    for call in (lambda: cache.step({b: 1}), lambda: cache.read(1, b), lambda: cache.rewind(b, 0)):
        with refused(cache, SlotError, "slot", 1):
            call()
    cache.retire(b)
    assert serve(cache, range(20, 27)) == (b, 4)  # saved before the failure


def test_a_failed_step_spoils_a_state():
    cache = make(FULL, HYBRID)
    slot, _ = cache.admit()
    fail_step(cache, {slot: 1})
    with refused(cache, SlotError, "slot", 1):
        cache.step({slot: 1})


def test_a_window_serves_only_what_it_retains():
    cache = make(FULL, SLIDING)
    slot, _ = serve(cache, range(23))
    assert held(cache, 0, slot) == list(range(23))
    assert held(cache, 1, slot) == list(range(15, 23))
    assert held(cache, 1, slot, 12, 14) == [12, 13]
    with refused(cache, WindowError, "window", 1):
        cache.read(1, slot, 11)
    with refused(cache, WindowError, "window", 1):
        cache.update(1, slot, rows(range(9)), rows(range(9)))
    cache.update(1, slot, rows(range(8)), -rows(range(8)))
    assert held(cache, 1, slot) == list(range(8))


def test_a_window_is_not_read_while_a_kernel_may_recycle_it():
    cache = make(SLIDING)
    slot, _ = serve(cache, range(8))
    with cache.step({slot: 5}) as step:
        assert held(cache, 0, slot) == list(range(8))
        assert step[0].window == 8
        with refused(cache, WindowError, "window", 0):
            cache.read(0, slot)


@pytest.mark.parametrize(("length", "depth"), [(19, 3), (20, 0), (21, 1), (11, 11)])
def test_a_rewind_stays_within_the_retained_base(length, depth):
    cache = make(FULL, SLIDING)
    slot, _ = serve(cache, range(length))
    if depth < length:
        with refused(cache, WindowError, "window", 1):
            cache.rewind(slot, depth + 1)
    cache.rewind(slot, depth)
    append(cache, slot, [99])
    assert held(cache, 1, slot) == [*range(length - depth), 99][-8:]


def test_update_advances_a_slot_once_every_layer_has_the_tokens():
    cache = make(FULL, FULL)
    slot, _ = cache.admit()
    cache.update(0, slot, rows(range(6)), -rows(range(6)))
    cache.update(1, slot, rows([0]), rows([0]))
    assert [cache.length(slot, layer) for layer in (None, 0, 1)] == [1, 6, 1]
    with refused(cache, SlotError, "slot", 0):
        cache.step({slot: 1})
    cache.rewind(slot, 0)
    assert held(cache, 0, slot) == [0] and cache.blocks()[POOL].used == 1


def test_update_inside_a_step_writes_that_steps_tokens():
    cache = make(FULL, SLIDING)
    (a, _), (b, _) = cache.admit(), cache.admit()
    with cache.step({a: 3}):
        append(cache, a, [5, 6, 7])
        for slot in (a, b):
            with refused(cache, LengthError, "k", 0):
                append(cache, slot, [8])
    assert held(cache, 1, a) == [5, 6, 7]


def test_continuous_layers_grow_unless_preallocated():
    cache = make(FULL, KVLayerSpec(preallocate=True), paged=None, max_tokens_per_seq=300)
    (a, _), (b, _) = serve(cache, [1, 2]), cache.admit()
    fixed, depths = cache.planes(1)[0], []
    for _ in range(3):
        depths.append(take_step(cache, {b: 100})[0].k_cache.shape[2])
    assert depths == [128, 256, 384]
    assert cache.planes(1)[0] is fixed and fixed.shape[2] == 384
    assert held(cache, 0, a) == [1, 2]


def test_a_continuous_window_is_a_ring():
    cache = make(KVLayerSpec(window=8, layout=Layout.Continuous), max_tokens_per_seq=10**6)
    slot, _ = cache.admit()
    cache.update(0, slot, rows(range(200)), -rows(range(200)))
    assert held(cache, 0, slot) == list(range(192, 200))
    assert cache.memory() == {"continuous window 8, 2 x 4": 2 * 32 * 32}


@pytest.mark.parametrize(("dtype", "limit"), [("float8_e4m3fn", 240), ("float8_e5m2", 57344)])
@pytest.mark.parametrize("paged", [{}, {"paged": None}])
def test_fp8_codes_are_value_over_scale_in_the_kernels_layout(dtype, limit, paged):
    cache = make(KVLayerSpec(k_scale=0.25, v_scale=4.0), kv_dtype=dtype, **paged)
    cache.admit()
    slot, _ = cache.admit()
    values = np.random.default_rng(0).normal(0, 8, (11, 2, 4))
    values[3, 1, 2] = -1e9
    for part in np.split(values, [1, 2, 7]):
        cache.update(0, slot, part, part)
    stored = cache.read(0, slot)
    view = take_step(cache, {slot: 1})[0]
    for read, plane, scale in zip(stored, cache.planes(0), (0.25, 4.0), strict=True):
        codes = np.clip(values / scale, -limit, limit).astype(getattr(ml_dtypes, dtype))
        assert (read == codes.astype(np.float32) * scale).all()
        assert (read_cache(plane, view.block_tables[0], np.arange(11)) == codes.astype(float)).all()


def test_states_are_zeroed_for_a_new_sequence_and_cannot_rewind():
    cache = make(HYBRID)
    (a, _), (b, _) = cache.admit(), cache.admit()
    state = take_step(cache, {a: 2, b: 2})[0]
    slabs = [*state.conv_states, state.recurrent_state]
    for slab in slabs:
        slab[...] = 7
    with refused(cache, SpecError, "kind", 0):
        cache.rewind(a, 1)
    with refused(cache, SpecError, "kind", 0):
        cache.read(0, a)
    cache.retire(a)
    assert cache.admit() == (a, 0)
    assert all((slab[a] == 0).all() and (slab[b] == 7).all() for slab in slabs)


def test_cross_attention_is_filled_once_per_encoder_pass():
    cache = make(CROSS, max_tokens_per_seq=256)
    k_plane, k = cache.planes(0)[0], rows(range(200))
    assert k_plane.shape == (2, 2, 256, 4)
    with refused(cache, SlotError, "slot", 0):
        cache.read(0, 1)
    cache.fill(0, 1, k, -k)
    assert held(cache, 0, 1) == list(range(200)) and cache.planes(0)[0] is k_plane
    with refused(cache, SlotError, "slot", 0):
        cache.fill(0, 1, k, k)
    with refused(cache, SlotError, "slot"):
        cache.fill(0, 2, k, k)
    with refused(cache, LengthError, "max_tokens_per_seq", 0):
        cache.fill(0, 0, rows(range(257)), rows(range(257)))
    for call in (
        lambda: cache.update(0, 1, k, k),
        lambda: cache.step({1: 1}),
        lambda: cache.admit([1]),
        lambda: cache.retire(1),
    ):
        with refused(cache, SpecError, "kind", 0):
            call()
    cache.clear(1)
    cache.fill(0, 1, k[5:7], -k[5:7])
    assert held(cache, 0, 1) == [5, 6]


def test_cross_layers_beside_others_follow_their_slot_and_stop_sharing():
    cache = make(FULL, CROSS)
    slot, _ = serve(cache, range(9))
    cache.fill(1, slot, rows([3]), -rows([3]))
    with refused(cache, SpecError, "kind", 0):
        cache.fill(0, slot, rows([3]), rows([3]))
    with cache.step({slot: 1}) as step, pytest.raises(SpecError, match="never appended"):
        step[1]
    cache.retire(slot)
    assert cache.admit(range(9)) == (slot, 0)
    assert cache.length(slot, 1) == 0


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3"])
def test_planes_can_be_torch_tensors(kv_dtype):
    torch = pytest.importorskip("torch")
    cache = make(FULL, SLIDING, kv_dtype=kv_dtype, device="cpu")
    slot, _ = cache.admit(torch.arange(9))
    for part in torch.from_numpy(rows(range(9))).bfloat16().split(5):
        for layer in (0, 1):
            cache.update(layer, slot, part, -part)
    cache.retire(slot)
    slot, cached = cache.admit(list(range(10)))
    assert cached == 8
    assert cache.read(1, slot)[1][:, 1, 3].tolist() == [-n for n in range(8)]
    view = take_step(cache, {slot: 2})[0]
    assert view.block_tables.dtype == view.prior_tokens.dtype == torch.int32
    assert view.k_cache is cache.planes(0)[0]


def test_a_step_puts_its_tables_on_the_caches_device():
    pytest.importorskip("torch")
    cache = make(SLIDING, HYBRID, device="meta")
    view, state = take_step(cache, {cache.admit()[0]: 20})
    tensors = (view.k_cache, view.block_tables, view.prior_tokens, state.recurrent_state)
    assert {tensor.device.type for tensor in tensors} == {"meta"}
