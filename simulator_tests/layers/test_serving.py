"""Interleaved requests through the real kernels, judged at every step."""

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams
from nkilib.experimental.attention import swa_fused_cte
from nkilib.launch import resolve
from nkilib.layers import AttentionLayer, Buckets
from simulator_tests.layers.support import (
    ROPE,
    D,
    embed,
    random_weights,
    reference,
    run,
    worst_token,
)

CONTINUOUS = KVLayerSpec.Layout.Continuous


class Server:
    """Runs one layer per row on the same embeddings, and checks each against the reference."""

    def __init__(self, launcher, windows, kv_dtype="bfloat16", buckets=None, max_rewind=0, **row):
        self.is_fp8 = kv_dtype != "bfloat16"
        specs = [
            KVLayerSpec(window=window, **row, **self._scales(index))
            for index, window in enumerate(windows)
        ]
        paged = PagedParams(16, num_blocks=48)
        config = KVCacheConfig(1, D, 3, 700, paged, kv_dtype=kv_dtype, max_rewind=max_rewind)
        self.cache = KVCache.make(config, specs)
        for index in range(len(specs)):
            for plane in self.cache.planes(index):
                plane.view(np.uint8).fill(0xFF)  # NaN, wherever nothing has been written
        self.layers = [
            AttentionLayer(random_weights(index), backend=launcher, buckets=buckets)
            for index in range(len(specs))
        ]
        self.ids = {}

    def _scales(self, index):
        return {"k_scale": 0.05 + index / 100, "v_scale": 0.03} if self.is_fp8 else {}

    def admit(self, prompt):
        slot, cached = self.cache.admit(prompt)
        self.ids[slot] = list(prompt[:cached])
        return slot, cached

    def retire(self, slot):
        ids = self.ids.pop(slot)
        self.cache.retire(slot, ids)
        return ids

    def rewind(self, slot, count):
        self.cache.rewind(slot, count)
        del self.ids[slot][-count:]

    def step(self, new_ids):
        rows = range(len(self.layers))
        expected = [np.concatenate([self._expect(r, *n) for n in new_ids.items()]) for r in rows]
        hidden = embed([token for ids in new_ids.values() for token in ids])
        with self.cache.step({slot: len(ids) for slot, ids in new_ids.items()}) as step:
            cos, sin = ROPE.tables(step.positions, D)
            outputs = [self.layers[row](hidden, cos, sin, step[row]) for row in rows]
        for row in rows:
            assert worst_token(outputs[row], expected[row]) < 0.02
        for slot, ids in new_ids.items():
            self.ids[slot] += ids
        for row in rows:
            for slot in self.ids:
                self._check_stored(row, slot)

    def _expect(self, row, slot, ids):
        """A cold run; with FP8, a run on the stored past, which `_check_stored` has judged."""
        weights, window = self.layers[row].weights, self.cache.specs[row].window
        before = self.ids[slot]
        if not self.is_fp8:
            return reference(weights, embed(before + ids), window).output[0, len(before) :]
        held = self.cache.read(row, slot)
        past = [np.pad(x, ((len(before) - len(x), 0), (0, 0), (0, 0))) for x in held]
        return reference(weights, embed(ids), window, past).output[0]

    def _check_stored(self, row, slot):
        if not self.ids[slot]:
            return
        cold = reference(self.layers[row].weights, embed(self.ids[slot]), 1)
        window = self.cache.specs[row].window
        for held, exact in zip(self.cache.read(row, slot), cold[1:], strict=True):
            assert worst_token(held, exact[0, -window:]) < (0.05 if self.is_fp8 else 0.01)


def tokens(first, count):
    return list(range(first, first + count))


@pytest.mark.parametrize(
    ("target", "kv_dtype"),
    [("trn1", "bfloat16"), ("trn1", "float8_e4m3"), ("trn2", "float8_e4m3fn")],
)
def test_interleaved_requests_with_recycling_and_prefix_hits(target, kv_dtype):
    server = Server(resolve("simulator", target=target), [32, 0], kv_dtype)
    a, _ = server.admit(tokens(0, 150))
    b, _ = server.admit(tokens(1000, 47))
    c, _ = server.admit(tokens(2000, 5))
    server.step({a: tokens(0, 37), c: tokens(2000, 5), b: tokens(1000, 47)})
    server.step({b: [1], a: tokens(37, 113), c: [2, 3, 4]})  # every slot busy; a wraps its ring
    server.step({a: [5], b: [6], c: [7]})
    server.step({a: tokens(10, 4), c: tokens(20, 60)})
    server.rewind(a, 3)
    server.step({a: [8], b: [9]})

    next_turn = server.retire(a) + tokens(3000, 20)
    a, cached = server.admit(next_turn)
    assert cached == 144
    server.retire(b)
    b, cached = server.admit(next_turn[:146])  # shares a's blocks, then goes its own way
    assert cached == 144
    server.step({a: next_turn[144:], b: next_turn[144:146], c: [1]})
    server.step({a: [1], b: tokens(4000, 8), c: [2]})


def test_a_rewind_into_a_shared_block_leaves_the_other_request_alone():
    server = Server("simulator", [0], "float8_e4m3")
    a, _ = server.admit(tokens(0, 40))
    server.step({a: tokens(0, 40)})
    b, cached = server.admit(tokens(0, 40))
    assert cached == 32
    server.rewind(b, 5)
    server.step({b: tokens(500, 9), a: [7]})


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3"])
def test_continuous_layers_grow_and_cycle_under_padded_calls(kv_dtype):
    server = Server("simulator", [20, 0], kv_dtype, layout=CONTINUOUS)
    a, b = server.admit([])[0], server.admit([])[0]
    server.step({a: tokens(0, 101), b: tokens(200, 3)})
    server.step({a: tokens(101, 25), b: [1]})  # the padding passes the buffer's depth of 128
    server.step({a: [1, 2, 3], b: tokens(300, 50)})


def test_long_prefills_are_chunked_within_one_step():
    server = Server("simulator", [24, 300, 0], buckets=Buckets(max_prefill_tokens=128))
    a, _ = server.admit([])
    server.step({a: tokens(0, 7)})
    server.step({a: tokens(7, 390)})
    server.step({a: [1]})


@pytest.mark.parametrize("layout", list(KVLayerSpec.Layout))
@pytest.mark.parametrize("window", [0, 32])
def test_a_view_holds_a_kernels_arguments(layout, window):
    config = KVCacheConfig(1, D, 2, 400, PagedParams(16))
    cache = KVCache.make(config, [KVLayerSpec(window=window, layout=layout)])
    w, hidden = random_weights(), embed(range(250))
    _, (slot, _) = cache.admit(), cache.admit()
    outputs = []
    for part in np.split(hidden, [43, 211]):
        with cache.step({slot: len(part)}) as step:
            view = step[0]
            output, k_cache, v_cache = resolve("simulator")(
                swa_fused_cte, part[None], w.qkv_weight, w.op_weight, view.k_cache, view.v_cache,
                view.block_tables, *ROPE.tables(step.positions[None], D), w.sink,
                view.prior_tokens, w.qkv_bias, w.op_bias, D**-0.5, view.window, view.block_size,
                2, 1, D, view.k_scale, view.v_scale,
            )  # fmt: skip
        assert k_cache is cache.planes(0)[0] and v_cache is cache.planes(0)[1]
        outputs.append(output[0])
    assert worst_token(np.concatenate(outputs), reference(w, hidden, window).output[0]) < 0.02


def test_a_hit_gives_the_bits_of_a_cold_run():
    layer, hidden = AttentionLayer(random_weights(), backend="simulator"), embed(range(90))
    cache = KVCache.make(KVCacheConfig(1, D, 1, 128, PagedParams(16)), [KVLayerSpec(window=32)])
    slot, _ = cache.admit(range(70))
    run(cache, layer, {slot: hidden[:70]})
    cache.retire(slot)
    slot, cached = cache.admit(range(90))
    assert cached == 64
    warm = run(cache, layer, {slot: hidden[64:]})
    cache.retire(slot)
    slot, _ = cache.admit()
    run(cache, layer, {slot: hidden[:64]})
    assert warm.tobytes() == run(cache, layer, {slot: hidden[64:]}).tobytes()


@pytest.mark.parametrize(("kv_dtype", "others"), [("float8_e4m3", 0), ("bfloat16", 1)])
def test_a_system_prompt_hits_with_or_without_a_free_slot(kv_dtype, others):
    server = Server("simulator", [32, 0], kv_dtype)
    for _ in range(others):  # the second request then takes the last slot, so its step is cut
        idle, _ = server.admit([])
    for first, expected in ((1000, 0), (2000, 0), (3000, 48)):
        if others and expected:
            server.retire(idle)
        prompt = tokens(0, 53) + tokens(first, 3 if expected else 70)
        slot, cached = server.admit(prompt)
        assert cached == expected
        if not cached:
            server.step({slot: prompt[:21]})
        server.step({slot: prompt[cached or 21 :]})


def test_drafts_are_taken_back_across_a_recycled_block():
    server = Server("simulator", [32], max_rewind=4)
    slot, _ = server.admit([])
    server.step({slot: tokens(0, 59)})
    for first in (100, 200, 300):
        server.step({slot: tokens(first, 5)})
        server.rewind(slot, 4)
