"""Every field of a layer spec: its default, its effect and what it refuses."""

import dataclasses
import logging
import pickle

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, KVQuantSpec, PagedParams, SpecError
from nkilib.errors import ConfigError
from simulator_tests.cache.support import (
    CONV,
    CROSS,
    FULL,
    HYBRID,
    RECURRENT,
    SLIDING,
    Kind,
    Layout,
    make,
    take_step,
)

Spec, replace = KVLayerSpec, dataclasses.replace
FP8 = {"k_quant": KVQuantSpec(), "v_quant": KVQuantSpec()}


def test_defaults():
    assert dataclasses.asdict(Spec()) == {
        "kind": Kind.AttentionKV,
        "layout": Layout.Auto,
        "kv_heads": 0,
        "head_dim": 0,
        "v_head_dim": 0,
        "window": 0,
        "preallocate": False,
        "k_quant": None,
        "v_quant": None,
        "k_scale": None,
        "v_scale": None,
        "conv_states": (),
        "recurrent_state": None,
    }
    assert len({HYBRID, replace(HYBRID, conv_states=(CONV,))}) == 1


def assert_refused(specs, config, field, layer, words=None):
    with pytest.raises(SpecError, match=words) as caught:
        make(*specs, **config)
    error = caught.value
    assert (error.field, error.layer) == (field, layer)
    assert isinstance(error, ConfigError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ("window=128", "spec"),
        (Spec(kind="AttentionKV"), "kind"),
        (Spec(layout=2), "layout"),
        (Spec(kv_heads=-1), "kv_heads"),
        (Spec(head_dim=1.5), "head_dim"),
        (Spec(window=-8), "window"),
        (Spec(window=True), "window"),
        (Spec(preallocate="no"), "preallocate"),
        (Spec(v_head_dim=2), "v_head_dim"),
        (Spec(v_head_dim=2, window=8, layout=Layout.Paged), "v_head_dim"),
        (Spec(k_quant=KVQuantSpec()), "k_quant"),
        (Spec(v_quant=KVQuantSpec()), "v_quant"),
        (replace(CROSS, layout=Layout.Paged), "layout"),
        (replace(CROSS, window=8), "window"),
        (replace(HYBRID, window=8), "window"),
        (Spec(conv_states=[CONV]), "conv_states"),
        (Spec(recurrent_state=RECURRENT), "recurrent_state"),
        (Spec(kind=Kind.ConvState), "conv_states"),
        (Spec(kind=Kind.RecurrentState), "recurrent_state"),
        (replace(HYBRID, kind=Kind.ConvState), "recurrent_state"),
        (replace(HYBRID, kind=Kind.RecurrentState), "conv_states"),
        (replace(HYBRID, conv_states=[]), "conv_states"),
        (replace(HYBRID, conv_states=CONV), "conv_states"),
        (replace(HYBRID, conv_states=[(3, 4)]), "conv_states"),
        (replace(HYBRID, conv_states=[replace(CONV, width=0)]), "conv_states.width"),
        (replace(HYBRID, recurrent_state=None), "recurrent_state"),
        (replace(HYBRID, recurrent_state=replace(RECURRENT, heads=0)), "recurrent_state.heads"),
        (replace(HYBRID, recurrent_state=replace(RECURRENT, dtype=int)), "recurrent_state.dtype"),
    ],
)
def test_a_bad_layer_is_refused(spec, field):
    assert_refused([FULL, spec], {}, field, 1)


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"num_kv_heads": 0}, "num_kv_heads"),
        ({"head_dim": None}, "head_dim"),
        ({"max_seqs": 0}, "max_seqs"),
        ({"max_tokens_per_seq": 1e3}, "max_tokens_per_seq"),
        ({"block_size": 0}, "block_size"),
        ({"num_blocks": -1}, "num_blocks"),
        ({"max_snapshots": -1}, "max_snapshots"),
        ({"paged": 32}, "paged"),
        ({"mode": "Paged"}, "mode"),
        ({"mode": KVCacheConfig.Mode.Paged, "paged": None}, "mode"),
        ({"kv_dtype": "int8"}, "kv_dtype"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_a_bad_config_is_refused(config, field):
    assert_refused([FULL], config, field, None)


def test_layers_that_the_config_cannot_serve_are_refused():
    assert_refused([], {}, "specs", None)
    assert_refused([Spec(layout=Layout.Paged)], {"paged": None}, "layout", 0)
    assert_refused([FULL], {**FP8, "block_size": 3}, "block_size", 0)
    assert_refused([FULL, HYBRID], {"kv_dtype": "float8_e4m3"}, "kv_dtype", 1)


@pytest.mark.parametrize("side", "kv")
def test_every_constraint_on_scales(side):
    scale, quant = f"{side}_scale", f"{side}_quant"
    scaled = Spec(**{scale: 0.5})
    for other in (CROSS, HYBRID):
        assert_refused([scaled, replace(other, **{scale: 0.5})], FP8, scale, 1, "only AttentionKV")
    assert_refused([scaled], {**FP8, quant: None}, scale, 0, "not quantized")
    assert_refused([FULL], {scale: 0.5}, scale, None, "not quantized")
    for value in (0, -1.0, float("nan"), float("inf"), 1e-60, "0.5", True):
        assert_refused([Spec(**{scale: value})], FP8, scale, 0, "> 0")
        assert_refused([FULL], {**FP8, scale: value}, scale, None, "> 0")
        assert_refused([FULL], {quant: KVQuantSpec(scale=value)}, f"{quant}.scale", None, "> 0")
    calibrated = {quant: KVQuantSpec(scale=2.0)}
    assert_refused([scaled], calibrated, scale, 0, "only one")
    assert_refused([scaled], {**FP8, scale: 1.0}, scale, 0, "only one")
    assert_refused([FULL], {**calibrated, scale: 2.0}, scale, None, "only one")
    assert_refused([scaled, HYBRID, SLIDING], FP8, scale, 2, "every AttentionKV layer")
    assert_refused([FULL, scaled], FP8, scale, 0, "every AttentionKV layer")


@pytest.mark.parametrize("side", "kv")
@pytest.mark.parametrize(
    "scheme", [{"block": 32}, {"per_token": True}, {"kv_cache_scheme": "q4"}, {"dtype": "int8"}]
)
def test_schemes_that_the_kernels_cannot_read_are_refused_by_name(side, scheme):
    field = f"{side}_quant"
    assert_refused([FULL], {field: KVQuantSpec(**scheme)}, f"{field}.{next(iter(scheme))}", None)


@pytest.mark.parametrize(
    ("config", "specs", "scales"),
    [
        ({}, [FULL], [(None, None)]),
        (FP8, [FULL], [(1, 1)]),
        ({"kv_dtype": "float8_e5m2", "k_scale": 0.5}, [FULL], [(0.5, 1)]),
        ({"v_quant": KVQuantSpec(scale=0.25)}, [FULL], [(None, 0.25)]),
        ({**FP8, "v_scale": 4}, [Spec(k_scale=2), Spec(k_scale=3), HYBRID], [(2, 4), (3, 4)]),
    ],
)
def test_each_layer_gets_its_scales(config, specs, scales):
    cache = make(*specs, **config)
    views = take_step(cache, {cache.admit()[0]: 1})
    for view, expected in zip(views, scales, strict=False):
        for scale, value in zip((view.k_scale, view.v_scale), expected, strict=True):
            assert scale is None if value is None else scale.tolist() == [[value]]
            assert scale is None or scale.dtype == np.float32


def shapes(cache, layer):
    return [plane.shape for plane in cache.planes(layer)]


def test_auto_follows_the_mode():
    specs = [FULL, Spec(layout=Layout.Paged), Spec(layout=Layout.Continuous), CROSS]
    paged, continuous = (16, 2, 4, 4), (2, 2, 64, 4)
    for mode, auto in [(None, paged), *zip(KVCacheConfig.Mode, [continuous, paged], strict=True)]:
        cache = make(*specs, mode=mode)
        assert [shapes(cache, i)[0] for i in range(4)] == [auto, paged, continuous, continuous]
    assert shapes(make(FULL, paged=None), 0) == [continuous] * 2


def test_paged_layers_share_a_pool_per_geometry_under_one_table():
    cache = make(FULL, Spec(kv_heads=1), Spec(head_dim=8), Spec(kv_heads=2, preallocate=True))
    assert cache.memory() == {"paged, 2 x 4": 4096, "paged, 1 x 4": 1024, "paged, 2 x 8": 4096}
    views = take_step(cache, {cache.admit()[0]: 9})
    assert all(view.block_tables is views[0].block_tables for view in views)
    assert [view.k_cache.shape[1::2] for view in views] == [(2, 4), (1, 4), (2, 8), (2, 4)]
    assert not np.shares_memory(views[0].k_cache, views[3].k_cache)


def test_each_window_has_its_own_pool_on_top_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "nkilib.cache"):
        cache = make(FULL, SLIDING, Spec(window=9), SLIDING)
    assert {pool: usage.free for pool, usage in cache.blocks().items()} == {
        "paged, 2 x 4": 16,
        "paged window 8, 2 x 4": 2 * 3,
        "paged window 9, 2 x 4": 2 * 4,
    }
    assert [record.args[:2] for record in caplog.records] == [(8, 6), (9, 8)]


def test_num_blocks_defaults_to_enough_for_every_slot():
    cache = make(FULL, paged=PagedParams(), max_tokens_per_seq=65)
    assert shapes(cache, 0)[0] == (2 * 3, 2, 32, 4)


def test_a_continuous_layer_sizes_its_planes_apart():
    cache = make(Spec(kv_heads=1, head_dim=512, v_head_dim=64), paged=None)
    assert shapes(cache, 0) == [(2, 1, 64, 512), (2, 1, 64, 64)]
    assert cache.memory() == {"continuous, 1 x 512+64": 2 * 64 * 576 * 2}


def test_fp8_keys_are_packed_in_pairs():
    assert shapes(make(FULL, **FP8), 0) == [(16, 2, 2, 4, 2), (16, 2, 4, 4)]


@pytest.mark.parametrize("dtype", [None, "bfloat16", np.float16])
def test_state_slabs_take_their_dtypes_and_ignore_the_layout(dtype):
    recurrent = replace(RECURRENT, dtype=dtype) if dtype else RECURRENT
    cache = make(
        Spec(kind=Kind.ConvState, conv_states=[CONV, replace(CONV, dim=7)], layout=Layout.Paged),
        Spec(kind=Kind.RecurrentState, recurrent_state=recurrent, layout=Layout.Continuous),
        HYBRID,
        paged=None,
        kv_dtype="float16",
        **FP8,
    )
    conv, slab, both = map(cache.state, range(3))
    assert [(s.shape, s.dtype) for s in conv.conv_states] == [((2, 3, 4), "f2"), ((2, 7, 4), "f2")]
    assert conv.recurrent_state is None and slab.conv_states == ()
    assert slab.recurrent_state.shape == both.recurrent_state.shape == (2, 2, 3, 5)
    assert slab.recurrent_state.dtype == np.dtype(dtype or "float32")
    assert cache.memory() == {"state": 2 * 104 + 240 + (120 if dtype else 240)}


def test_gpt_oss_takes_half_the_memory_and_a_quarter_with_fp8():
    def total(specs, **quant):
        config = KVCacheConfig(8, 64, 1, 32768, PagedParams(32, 1024), **quant)
        return sum(KVCache.make(config, specs).memory().values())

    full, gpt_oss = total([FULL] * 36), [Spec(window=128), FULL] * 18
    assert full == 36 * 32768 * 8 * 64 * 2 * 2
    assert total(gpt_oss) == full // 2 + 18 * 160 * 8 * 64 * 2 * 2
    assert total(gpt_oss, **FP8) / full == pytest.approx(0.25, abs=0.002)
