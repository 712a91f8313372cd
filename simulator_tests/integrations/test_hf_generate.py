"""`model.generate(...)` on the kernels."""

from itertools import product

import pytest
import torch

from nkilib.cache import KVCache
from nkilib.launch import observe
from simulator_tests.integrations.hf_models import (
    CACHE,
    VOCABULARY,
    small,
    tokens,
    with_kernels,
    worst_token,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


def generate(model, ids, mask=None, count=4, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    details = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, **details, **options)


def error_against(stock, output, mask):
    """Stock follows the generated tokens, so that a near tie between two cannot fail a test."""
    logits = torch.stack(output.logits, 1)
    mask = torch.nn.functional.pad(mask, (0, logits.shape[1]), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = stock(output.sequences, mask, positions).logits[:, -logits.shape[1] - 1 : -1]
    return worst_token(logits, expected)


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "no cache", "samples"],
)
def test_a_batch_padded_on_the_left(family, options):
    stock, ids = small(family), tokens(2, 18)
    mask = (torch.arange(18) >= torch.tensor([[0], [13]])).long()
    output = generate(with_kernels(stock)[0], ids, mask, count=3, **options)
    copies = options.get("num_return_sequences", 1)
    assert len(output.sequences.unique(dim=0)) == 2 * copies
    assert error_against(stock, output, mask.repeat_interleave(copies, 0)) < 0.02


def test_decoding_recycles_a_window_several_times():
    stock, ids = small("gpt_oss"), tokens(1, 30)
    output = generate(with_kernels(stock)[0], ids, count=70)
    assert error_against(stock, output, torch.ones_like(ids)) < 0.02


def test_beam_search_scores_each_beam_as_stock_does():
    stock, ids = small("gpt_oss"), tokens(2, 30)
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True}
    output = generate(with_kernels(stock)[0], ids, count=5, **options)
    assert (output.beam_indices[:, 2:] != output.beam_indices[:, 1:-1]).any(), "no beam moved"
    steps = stock(output.sequences).logits[:, 29:-1].log_softmax(-1)
    expected = steps.gather(2, output.sequences[:, 30:, None]).mean(dim=(1, 2))
    assert (output.sequences_scores - expected).abs().max() < 0.002


def drafting(way, family):
    if way == "lookup":
        return {"prompt_lookup_num_tokens": 5, "eos_token_id": 0}
    if way == "early exit":
        return {"assistant_early_exit": 1}
    assistant = with_kernels(small(family, num_hidden_layers=1))[0]
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    return {"assistant_model": assistant}


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *product(["gpt_oss", "mistral"], ["lookup", "assistant"]),
        ("mistral", "early exit"),  # GPT-OSS runs all its layers regardless
        ("llama", "lookup"),
    ],
)
def test_rejected_drafts_are_taken_back_and_never_resumed(monkeypatch, family, way):
    stock, counts, rewind = small(family), [], KVCache.rewind
    # Every token has been seen, so that lookup has a guess. The drafts cross a block's end.
    ids = torch.cat([torch.arange(VOCABULARY - 1, 0, -1), tokens(30)])[None]
    model, nki = with_kernels(stock)
    monkeypatch.setattr(KVCache, "rewind", lambda *call: (counts.append(call[2]), rewind(*call)))
    output = generate(model, ids, count=6, **drafting(way, family))
    assert counts and error_against(stock, output, torch.ones_like(ids)) < 0.02
    ids = output.sequences
    del output
    past = nki.resume(ids)
    assert past.get_seq_length() == 128
    output = generate(model, ids, count=3, **{CACHE: past})
    assert error_against(stock, output, torch.ones_like(ids)) < 0.02


def test_an_early_exit_leaves_nothing_for_the_whole_model():
    stock, ids = small(num_hidden_layers=4), tokens(1, 70)
    model, nki = with_kernels(stock)
    model.config.num_hidden_layers = 2
    past = model(ids[:, :69])[CACHE]
    model.config.num_hidden_layers = 4
    with pytest.raises(ValueError, match="layer 2 did not run"):
        model(ids[:, 69:], **{CACHE: past})
    del past
    assert nki.resume(ids).get_seq_length() == 0
    model.generate(ids, max_new_tokens=3, assistant_early_exit=2)
    past = nki.resume(ids)
    assert past.get_seq_length() == 64
    assert worst_token(model(ids[:, 64:], **{CACHE: past}).logits, stock(ids).logits[:, 64:]) < 0.02


@pytest.mark.parametrize("family", ["gpt_oss", "mistral"])
def test_a_window_is_cropped_up_to_max_rewind_and_a_refusal_changes_no_row(family):
    stock, ids, mask = small(family), tokens(2, 130), torch.ones(2, 130, dtype=torch.long)
    mask[0, :60] = 0  # this row could lose all its tokens
    model, _ = with_kernels(stock, max_rewind=20)
    past = model(ids, mask)[CACHE]
    with pytest.raises(ValueError, match=r"cropping 70 tokens.*max_rewind is 20"):
        past.crop(-70)
    past.crop(-20)
    logits = model(ids[:, 110:], mask, **{CACHE: past}).logits
    assert worst_token(logits, stock(ids, mask).logits[:, 110:]) < 0.02


def test_repeated_calls_reuse_one_slot():
    (model, nki), ids = with_kernels(small("gpt_oss")), tokens(1, 6)
    outputs = [model.generate(ids, max_new_tokens=2) for _ in range(3)]
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert nki.cache.config.max_seqs == 1
    assert [usage.used for usage in nki.cache.blocks().values()] == [0, 0]


def test_the_next_turn_resumes_from_the_generated_tokens():
    stock, launches = small("gpt_oss"), []
    model, nki = with_kernels(stock)
    first_turn = model.generate(tokens(1, 62), max_new_tokens=4)
    ids = torch.cat([first_turn, tokens(1, 3, seed=1)], 1)
    past = nki.resume(ids)
    assert past.get_seq_length() == 64
    with observe(launches.append):
        output = generate(model, ids, **{CACHE: past})
    assert {launch.kernel.__name__ for launch in launches} == {"swa_fused_tkg"}
    assert error_against(stock, output, torch.ones_like(ids)) < 0.02


def test_a_shared_system_prompt_hits_on_windows_from_the_third_request():
    stock, hits = small("gpt_oss"), []
    model, nki = with_kernels(stock, max_rewind=0)
    for seed in (1, 2, 3):
        ids = torch.cat([tokens(1, 70), tokens(1, 55, seed=seed)], 1)
        past = nki.resume(ids)
        hits.append(past.get_seq_length())
        output = generate(model, ids, count=1, **{CACHE: past})
        assert error_against(stock, output, torch.ones_like(ids)) < 0.02
    assert hits[0] == 0 and hits[2] == 64
