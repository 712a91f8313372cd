"""`model(...)` gives stock transformers' logits once its attention is on the kernels."""

import copy
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from nkilib.integrations.hf import use_nki_attention
from nkilib.launch import observe, resolve
from simulator_tests.integrations.hf_models import (
    CACHE,
    FAMILIES,
    gpt_oss,
    small,
    tokens,
    with_kernels,
    worst_token,
)

pytestmark = pytest.mark.usefixtures("no_gradients")
LIMIT = 0.02


def feed(model, ids, edges, past):
    chunks = [model(ids[:, start:stop], **{CACHE: past}).logits for start, stop in pairwise(edges)]
    return torch.cat(chunks, dim=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_and_decoding_past_the_window(family):
    stock, ids, launches = small(family), tokens(2, 70), []
    model, _ = with_kernels(stock)
    with observe(launches.append):
        first = model(ids[:, :21])
        rest = feed(model, ids, [21, 62, 68, 69, 70], first[CACHE])
    assert worst_token(torch.cat([first.logits, rest], 1), stock(ids).logits) < LIMIT
    names = [launch.kernel.__name__ for launch in launches]
    assert names == ["ragged_attention_block"] * 4 + ["swa_fused_tkg"] * 6


def test_gpt_oss_at_its_real_geometry_through_chunks_a_prefix_hit_and_decoding():
    model, ids = gpt_oss(), tokens(1, 304)
    expected = model(ids).logits
    nki = use_nki_attention(model, backend="simulator")
    past = nki.resume(ids[:, :230])
    assert worst_token(feed(model, ids, [0, 103, 230], past), expected[:, :230]) < LIMIT
    del past

    past = nki.resume(ids[:, :285])
    assert past.get_seq_length() == 224
    logits = feed(model, ids, [224, 285, 286, 287, 288, 289, 297, 304], past)
    assert worst_token(logits, expected[:, 224:]) < LIMIT


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "head_dim": 128}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_variations_of_the_config(family, changes):
    stock, ids = small(family, **changes), tokens(1, 40)
    assert worst_token(with_kernels(stock)[0](ids).logits, stock(ids).logits) < LIMIT


def test_mistral_with_layer_types_is_what_its_class_makes_of_them(tmp_path):
    ignoring, ids = (
        small("mistral", layer_types=["full_attention", "sliding_attention"]),
        tokens(1, 40),
    )
    ignoring.save_pretrained(tmp_path)
    obeying = AutoModelForCausalLM.from_pretrained(tmp_path)
    first = 0 if obeying.config.model_type == "ministral" else 16  # 4.55 has no such class
    for stock, windows in ((ignoring, [16, 16]), (obeying, [first, 16])):
        model, nki = with_kernels(stock)
        assert [spec.window for spec in nki.cache.specs] == windows
        assert worst_token(model(ids).logits, stock(ids).logits) < LIMIT


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch(family, side):
    stock, ids = small(family), tokens(4, 30)
    mask = torch.arange(30) < torch.tensor([[30], [19], [3], [0]])
    mask = mask.flip(1) if side == "left" else mask
    logits = with_kernels(stock)[0](ids, mask.long()).logits
    assert worst_token(logits[mask], stock(ids, mask.long()).logits[mask]) < LIMIT
    assert logits.isfinite().all()


def test_chunks_of_a_batch_with_gaps_and_a_chunk_of_padding_alone():
    stock, ids, mask = small(), tokens(2, 30), torch.ones(2, 30, dtype=torch.bool)
    mask[0, :14] = mask[1, 7:12] = mask[1, 20:23] = False
    (model, _), past = with_kernels(stock), DynamicCache()
    chunks = [
        model(ids[:, start:stop], mask[:, :stop], **{CACHE: past}).logits
        for start, stop in pairwise([0, 8, 12, 30])
    ]
    assert worst_token(torch.cat(chunks, 1)[mask], stock(ids, mask).logits[mask]) < LIMIT


def test_position_ids_turn_the_keys_and_keep_them_from_being_shared():
    stock, ids, positions = small(), tokens(1, 40), torch.arange(40)[None] * 3
    model, nki = with_kernels(stock)
    expected = stock(ids, position_ids=positions).logits
    assert worst_token(model(ids, position_ids=positions).logits, expected) < LIMIT
    assert worst_token(stock(ids).logits, expected) > 5 * LIMIT
    assert nki.resume(ids).get_seq_length() == 0
    model(ids)
    assert nki.resume(ids).get_seq_length() == 32


def test_embeddings_without_a_cache_and_hidden_states():
    stock, ids = small("mistral"), tokens(1, 20)
    model, nki = with_kernels(stock)
    options = {"use_cache": False, "output_hidden_states": True}
    output = model(inputs_embeds=model.get_input_embeddings()(ids), **options)
    assert CACHE not in output
    assert worst_token(output.hidden_states[1], stock(ids, **options).hidden_states[1]) < LIMIT
    assert [usage.used for usage in nki.cache.blocks().values()] == [0]


def test_a_bf16_model_is_as_close_to_float32_as_stock_bf16():
    exact, ids = small("gpt_oss"), tokens(1, 40)
    stock, expected = copy.deepcopy(exact).bfloat16(), exact(ids).logits
    logits = with_kernels(stock)[0](ids).logits
    assert logits.dtype == torch.bfloat16
    assert worst_token(logits, expected) < 1.5 * worst_token(stock(ids).logits, expected)


def test_a_base_model_in_inference_mode_on_two_cores():
    model, ids = small("qwen2").base_model, tokens(1, 20)
    expected = model(ids).last_hidden_state
    with torch.inference_mode():
        use_nki_attention(model, backend=resolve("simulator", target="trn2"))
        assert worst_token(model(ids).last_hidden_state, expected) < LIMIT
    assert worst_token(model(ids).last_hidden_state, expected) < LIMIT


def test_the_cache_grows_under_a_live_sequence():
    stock, ids = small(num_hidden_layers=1), tokens(3, 400)
    model, nki = with_kernels(stock)
    past, before = model(ids[:1, :20])[CACHE], sum(nki.cache.memory().values())
    assert worst_token(model(ids).logits, stock(ids).logits) < LIMIT
    assert sum(nki.cache.memory().values()) == 2 * before
    assert (
        worst_token(feed(model, ids[:1], [20, 22], past), stock(ids[:1]).logits[:, 20:22]) < LIMIT
    )


def test_a_cache_can_be_copied_cropped_and_repeated():
    stock, ids = small(), tokens(2, 40)
    ids[1, :30] = ids[0, :30]
    (model, _), expected = with_kernels(stock), stock(ids).logits
    past = model(ids[:1, :35])[CACHE]
    other = copy.deepcopy(past)
    other.crop(-5)
    other.batch_repeat_interleave(2)
    assert worst_token(feed(model, ids, [30, 38], other), expected[:, 30:38]) < LIMIT
    assert worst_token(feed(model, ids[:1], [35, 40], past), expected[:1, 35:]) < LIMIT


def test_remove_gives_back_the_stock_model_however_often_it_was_patched():
    model, ids = small(), tokens(1, 12)
    expected, keys = model(ids).logits, list(model.state_dict())
    first = use_nki_attention(model, backend="simulator")
    second = use_nki_attention(model, "float8_e4m3", backend="simulator")
    first.remove()
    assert not torch.equal(model(ids).logits, expected) and list(model.state_dict()) == keys
    second.remove()
    assert torch.equal(model(ids).logits, expected)


def test_a_copy_of_a_patched_model_has_its_own_cache():
    (model, nki), ids = with_kernels(small()), tokens(1, 40)
    logits = copy.deepcopy(model)(ids).logits
    assert nki.resume(ids).get_seq_length() == 0
    assert torch.equal(logits, model(ids).logits)


def test_torch_compile_steps_around_the_kernels():
    (model, _), ids = with_kernels(small()), tokens(1, 3)
    assert torch.equal(torch.compile(model, backend="eager")(ids).logits, model(ids).logits)
