"""The host clamps FP8 codes where the chip's kernels do, so `read` then `update` loses nothing."""

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams, SpecError
from nkilib.launch import resolve
from nkilib.layers import AttentionLayer
from nkilib.targets import TARGET_VARIABLE, TRN3
from simulator_tests.layers.support import D, embed, random_weights, run


def make(dtype="e4m3fn", **changes):
    config = KVCacheConfig(1, D, 2, 64, PagedParams(), kv_dtype=dtype, **changes)
    return KVCache.make(config, [KVLayerSpec()])


@pytest.mark.parametrize(
    ("dtype", "target", "variable", "machine", "stored"),
    [
        ("e4m3fn", "trn3", "trn1", None, [384, -448]),
        ("e4m3fn", TRN3, "", None, [384, -448]),
        ("e4m3fn", None, "trn3", None, [384, -448]),
        ("e4m3fn", None, "", TRN3, [384, -448]),
        ("e4m3fn", None, "trn2", TRN3, [240, -240]),
        ("e4m3fn", "trn2", "trn3", None, [240, -240]),
        ("e4m3fn", None, "", None, [240, -240]),
        ("e4m3", "trn3", "", None, [240, -240]),
        ("e5m2", None, "no chip", None, [384, -57344]),
    ],
)
def test_update_clamps_to_the_chips_range(monkeypatch, dtype, target, variable, machine, stored):
    monkeypatch.setenv(TARGET_VARIABLE, variable)
    monkeypatch.setattr("nkilib.cache.storage.device_target", lambda: machine)
    cache, values = make(dtype, target=target), np.resize([384, -1e9], (1, 1, D))
    slot, _ = cache.admit()
    cache.update(0, slot, values, values)
    assert [plane[0, 0, :2].tolist() for plane in cache.read(0, slot)] == [stored] * 2


@pytest.mark.parametrize(("target", "largest"), [("trn2", 240), ("trn3", 448)])
def test_what_a_layer_stored_survives_read_then_update(target, largest):
    cache = make(k_scale=2.0**-8, v_scale=2.0**-8)
    (first, _), (second, _) = cache.admit(), cache.admit()
    layer = AttentionLayer(random_weights(), backend=resolve("simulator", target=target))
    run(cache, layer, {first: embed(range(8))})
    stored = np.array(cache.read(0, first))
    assert np.abs(stored).max() * 2**8 == largest
    assert (np.abs(stored) * 2**8 == 384).any() == (target == "trn3")
    cache.update(0, second, *stored)
    assert np.array_equal(cache.read(0, second), stored)


@pytest.mark.parametrize("target", ["trn9", 3])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(SpecError, match=f"^target is '{target}'; use one of trn1"):
        make(target=target)
