"""Where FP8 scales come from, and their file."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec
from nkilib.errors import ConfigError
from nkilib.integrations.hf import KVScales, calibrate
from nkilib.integrations.hf.calibration import attention_errors, clipped_shares
from nkilib.integrations.hf.scales import checkpoint_scales
from nkilib.integrations.hf.verification import Recording
from simulator_tests.integrations.hf_models import CACHE, small, tokens, with_kernels, worst_token

pytestmark = pytest.mark.usefixtures("no_gradients")


def reloaded_with(folder, scales):
    small().save_pretrained(folder)
    file = folder / "model.safetensors"
    extra = {f"model.layers.{name}": torch.tensor(value) for name, value in scales.items()}
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | extra, file, metadata={"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder)


def test_calibration_maps_the_largest_value_to_half_the_largest_code():
    model, ids = small(), tokens(2, 50)
    layers, scales = model(ids)[CACHE].layers, calibrate(model, ids)
    assert scales.k == pytest.approx([float(each.keys.abs().max()) / 120 for each in layers])
    assert scales.v == pytest.approx([float(each.values.abs().max()) / 120 for each in layers])
    assert calibrate(with_kernels(model)[0], ids) == scales

    tight = calibrate(model, ids, headroom=0.5)
    values = layers[1].values.abs()
    expected = float((values > values.max() / 2).double().mean())
    assert expected > 0.01 and clipped_shares(model, ids, tight)[1][1] == pytest.approx(expected)


def test_calibration_sees_tokens_that_a_window_has_dropped():
    model, ids = small("mistral"), tokens(1, 50)
    model.get_input_embeddings().weight[0] = model.model.layers[0].self_attn.v_proj.weight[0]
    ids[0, 0] = 0
    assert calibrate(model, ids).v[0] > 2 * calibrate(model, ids[:, 1:]).v[0]


def test_an_fp8_cache_is_calibrated_by_itself_where_a_scale_of_one_would_clip():
    stock, ids = small("gpt_oss", attention_bias=False), tokens(1, 40)
    for layer in stock.model.layers:
        layer.self_attn.v_proj.weight *= 1000
        layer.self_attn.o_proj.weight /= 1000

    def error(scales):
        model, _ = with_kernels(stock, "float8_e4m3", scales=scales)
        past = model(ids[:, :36])[CACHE]
        return worst_token(model(ids[:, 36:], **{CACHE: past}).logits, stock(ids).logits[:, 36:])

    assert 0.01 < error(None) < 0.1 and error(KVScales([1, 1], [1, 1])) > 0.3


@pytest.mark.parametrize(
    ("names", "v"),
    [
        (["k_scale", "v_scale"], (1.0, 2.0)),
        (["k_proj.k_scale", "v_proj.v_scale"], (1.0, 2.0)),
        (["k_proj.output_scale", "v_proj.output_scale"], (1.0, 2.0)),
        (["attn.k_scale", "attn.v_scale", "k_proj.output_scale", "kv_scale"], (1.0, 2.0)),
        (["kv_scale"], (0.5, 1.0)),
        (["kv_scale", "v_scale"], (1.0, 2.0)),
    ],
)
def test_a_checkpoints_scales_are_doubled_for_our_range(tmp_path, names, v):
    held = {
        f"{layer}.self_attn.{name}": 0.25 * (layer + 1) * (side + 1)
        for layer in range(2)
        for side, name in enumerate(names)
    }
    _, nki = with_kernels(reloaded_with(tmp_path, held), "float8_e4m3")
    assert nki.scales == KVScales((0.5, 1.0), v)
    assert [spec.v_scale for spec in nki.cache.specs] == list(v)


def save_with_scale(model, folder, scale, **options):
    for layer in model.model.layers:
        layer.self_attn.register_buffer("kv_scale", torch.tensor(scale))
    model.save_pretrained(folder, **options)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_leftover_files_are_not_read(tmp_path, shard_size):
    save_with_scale(small(), tmp_path / "old", 8.0)
    save_with_scale(small(), tmp_path, 0.25, max_shard_size=shard_size)
    for name in ("model_old", "model.old", "model-00009-of-00009"):
        shutil.copy(tmp_path / "old" / "model.safetensors", tmp_path / f"{name}.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16()
    assert checkpoint_scales(model, 2) == KVScales([0.5] * 2, [0.5] * 2)


@pytest.mark.parametrize("options", [{"variant": "tuned"}, {"subfolder": "tuned"}])
def test_the_weights_tell_which_checkpoint_of_a_folder_was_loaded(tmp_path, options):
    save_with_scale(small(), tmp_path, 8.0)
    tuned = small()
    tuned.model.layers[1].self_attn.v_proj.weight *= 2
    save_with_scale(
        tuned, tmp_path / options.get("subfolder", ""), 0.25, variant=options.get("variant")
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert checkpoint_scales(model, 2).k == (0.5, 0.5)
    model.model.layers[0].self_attn.k_proj.weight *= 2
    assert checkpoint_scales(model, 2) is None


def test_a_scale_may_be_a_tensor_of_no_axes():
    scales = KVScales([torch.tensor(0.5), np.array(2.0)], torch.tensor([0.25, 1]))
    assert scales == KVScales([0.5, 2], [0.25, 1])
    config = KVCacheConfig(1, 64, 1, 32, kv_dtype="float8_e4m3", k_scale=torch.tensor(0.5))
    cache = KVCache.make(config, [KVLayerSpec(v_scale=torch.tensor(0.25))])
    with cache.step({cache.admit()[0]: 1}) as step:
        assert (step[0].k_scale.item(), step[0].v_scale.item()) == (0.5, 0.25)


def test_calibration_measures_what_the_kernels_lose_and_warns_of_a_large_k_bias(caplog):
    stock, ids = small("qwen2"), tokens(1, 24)
    assert max(attention_errors(stock, ids, calibrate(stock, ids))) < 0.08 and not caplog.text
    stock.model.layers[0].self_attn.k_proj.bias[24:32] = 75
    scales = calibrate(stock, ids)
    assert re.search(r"output of layer 0 by \d\d%.*bfloat16", caplog.text)

    model, _ = with_kernels(stock, "float8_e4m3", scales=scales)
    recording, past = Recording(model), DynamicCache()
    with recording.listening():
        for token in ids.split(1, 1):
            model(token, **{CACHE: past})
    lost = [float(each.square().mean().sqrt()) for each in recording.token_errors()]
    assert attention_errors(stock, ids, scales) == pytest.approx(lost, rel=0.3)
    caplog.clear()
    with_kernels(stock, "float8_e4m3")
    assert "output of layer 0 by" in caplog.text


def test_scales_that_the_modules_hold_are_used():
    model = small()
    for layer in model.model.layers:
        layer.self_attn.register_buffer("k_scale", torch.tensor([0.25]))
        layer.self_attn.register_buffer("v_scale", torch.tensor([0.5]))
    assert with_kernels(model, torch.float8_e4m3fn)[1].scales == KVScales([0.5] * 2, [1] * 2)


@pytest.mark.parametrize(
    ("held", "words"),
    [
        ({"0.self_attn.kv_scale": 1.0}, "no k_scale for layer 1"),
        ({"0.self_attn.k_scale": [1.0, 2.0]}, "one scale per layer"),
        ({"0.self_attn.kv_scale": 1.0, "1.self_attn.kv_scale": 0.0}, "layer 1: k_scale is 0.0"),
    ],
)
def test_unusable_checkpoint_scales_are_refused(tmp_path, held, words):
    with pytest.raises(ConfigError, match=words):
        with_kernels(reloaded_with(tmp_path, held), "float8_e4m3")


def test_the_file_keeps_every_digit(tmp_path):
    scales, file = KVScales([0.1, 1 / 3], [2, 1e-7]), tmp_path / "scales.json"
    scales.save(file)
    assert json.loads(file.read_text())["version"] == 1
    assert with_kernels(small(), "float8_e4m3", scales=str(file))[1].scales == scales


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 2}', "version is 2"),
        ('{"version": 1, "k_scale": [1]}', "one number for every layer"),
        ('{"version": 1, "k_scale": [1], "v_scale": [1, 1]}', "one number for every layer"),
        ('{"version": 1, "k_scale": [1], "v_scale": [NaN]}', "layer 0: v_scale is nan"),
        ('{"version": 1, "k_scale": ["1"], "v_scale": [1]}', "k_scale is '1'"),
        ('{"version": 1,', "not JSON"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"bad\.json.*{words}.*nkilib calibrate"):
        KVScales.load(tmp_path / "bad.json")


@pytest.mark.parametrize("ids", [[], [97], [-1], [0.5], [[[1]]]])
def test_calibration_refuses_what_are_not_token_ids(ids):
    with pytest.raises(ConfigError, match="token ids from 0 to 96"):
        calibrate(small(), ids)
