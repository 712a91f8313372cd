"""A model that changes under the kernels gives stock's logits, or is refused by name."""

import copy
import functools

import pytest
import torch
from torch.nn.utils import parametrize, prune
from transformers import AttentionInterface

from nkilib.errors import ConfigError
from nkilib.integrations.hf import NkiAttention, use_nki_attention
from simulator_tests.integrations.hf_models import CACHE, small, tokens, with_kernels, worst_token

pytestmark = pytest.mark.usefixtures("no_gradients")
IDS = tokens(1, 40)


def attention(model):
    return model.model.layers[0].self_attn


def resumed_error(model, nki, stock, ids=IDS):
    """The length of the hit, and the error of the rest against a cold run of stock."""
    past = nki.resume(ids)
    hit = past.get_seq_length()
    logits = model(ids[:, hit:], **{CACHE: past}).logits
    return hit, worst_token(logits, stock(ids).logits[:, hit:])


def swap_heads(model):
    weight = attention(model).q_proj.weight.data
    weight.copy_(weight.roll(64, 0))


EDITS = {
    "data": lambda m: attention(m).v_proj.weight.data.add_(0.1 * torch.eye(64, 128)),
    "numpy": lambda m: attention(m).k_proj.weight.detach().numpy()[:, 1::2].__imul__(-1),
    "same values, moved": swap_heads,
    "new parameter": lambda m: setattr(
        attention(m).o_proj, "bias", torch.nn.Parameter(torch.ones(128))
    ),
    "sinks": lambda m: attention(m).sinks.data.add_(5),
    "scaling": lambda m: setattr(attention(m), "scaling", torch.tensor(0.4)),
    "state dict": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "embedding": lambda m: m.get_input_embeddings().weight.data[::2].neg_(),
    "mlp": lambda m: m.model.layers[0].mlp.experts.down_proj.data.mul_(300),
    "norm's setting": lambda m: setattr(m.model.layers[1].input_layernorm, "variance_epsilon", 1),
    "rope": lambda m: m.model.rotary_emb.inv_freq.data.mul_(2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed_and_earlier_prefixes_are_not_reused(edit):
    stock = small("gpt_oss")
    model, nki = with_kernels(stock)
    before = model(IDS).logits
    for each in (stock, model):
        EDITS[edit](each)
    assert worst_token(before, stock(IDS).logits) > 0.05
    for expected_hit in (0, 32):
        hit, error = resumed_error(model, nki, stock)
        assert hit == expected_hit and error < 0.03


def test_layers_that_the_caller_built_are_used_and_a_change_is_refused():
    stock = small()
    model, first = with_kernels(stock)
    layers = [first._layers[index] for index in range(len(model.model.layers))]
    first.remove()
    attentions = [layer.self_attn for layer in model.model.layers]
    nki = NkiAttention(model.base_model, attentions, layers, first.cache, None)
    assert resumed_error(model, nki, stock)[1] < 0.03
    swap_heads(model)
    with pytest.raises(ConfigError, match="layers given no longer match"):
        model(IDS)


def test_tokens_fed_under_an_edit_that_is_undone_are_not_shared():
    stock, ids = small(), tokens(1, 100)
    model, nki = with_kernels(stock)
    past = {CACHE: nki.resume(ids)}
    for start, stop in ((0, 40), (40, 41), (41, 100)):
        model(ids[:, start:stop], **past)
        if stop < 100:
            model.model.layers[0].input_layernorm.weight.data.neg_()
    del past
    hit, error = resumed_error(model, nki, stock, ids)
    assert hit == 32 and error < 0.02


def test_an_edit_between_resume_and_the_call_is_refused():
    model, nki = with_kernels(small())
    model(IDS)
    past = nki.resume(IDS)
    EDITS["embedding"](model)
    with pytest.raises(ConfigError, match=r"call resume\(\) again"):
        model(IDS[:, 32:], **{CACHE: past})


def test_an_edit_under_fp8_scales_is_refused_and_a_copy_is_no_edit():
    model = copy.deepcopy(with_kernels(small(), "float8_e4m3")[0])
    model.train()(IDS)
    EDITS["data"](model)
    with pytest.raises(ConfigError, match="layer 0's attention weights have changed"):
        model(IDS)


def test_without_check_weights_no_weight_is_read():
    model, nki = with_kernels(small(), check_weights=False)
    before = model(IDS).logits
    EDITS["data"](model)
    assert torch.equal(model(IDS).logits, before) and nki.resume(IDS).get_seq_length() == 32


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 8.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 32,
            "long_factor": [4.0] * 32,
            "original_max_position_embeddings": 80,
            "factor": 1.0,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_that_switches_at_a_length_keeps_its_prefixes_apart(rope):
    stock, ids = small(rope_scaling=rope, max_position_embeddings=80), tokens(1, 100)
    model, nki = with_kernels(stock, max_tokens_per_seq=200)
    for length, expected_hit in ((100, 0), (70, 0), (100, 96), (75, 64)):
        hit, error = resumed_error(model, nki, stock, ids[:, :length])
        assert hit == expected_hit and error < 0.02

    # A long prompt in chunks starts on the short frequencies, and so serves no cold run.
    ids = tokens(1, 100, seed=1)
    past = {CACHE: nki.resume(ids)}
    for chunk in ids.split(70, 1):
        model(chunk, **past)
    del past
    assert nki.resume(ids).get_seq_length() == 0


def wrap_forward(owner, patch):
    forward = owner.forward
    patch.setattr(owner, "forward", functools.wraps(forward)(lambda *a, **k: forward(*a, **k)))


def own_implementation(name, model, patch):
    patch.setitem(AttentionInterface._global_mapping, name, lambda *_, **__: None)
    model.config._attn_implementation = name


def hook_on_all_modules(_, patch):
    patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda *_: None)


@pytest.mark.parametrize(
    ("attach", "words"),
    [
        (lambda m, _: attention(m).o_proj.register_forward_hook(print), "hook on layer 0.*o_proj"),
        (lambda m, _: attention(m).v_proj.register_forward_pre_hook(lambda *_: None), "v_proj"),
        (lambda m, _: prune.l1_unstructured(attention(m).q_proj, "weight", 0.5), "hook.*q_proj"),
        (lambda m, p: wrap_forward(attention(m).k_proj, p), "replaced forward.*k_proj"),
        (lambda m, p: wrap_forward(type(attention(m)), p), "LlamaAttention.forward has been"),
        (lambda m, p: wrap_forward(torch.nn.Linear, p), "Linear.forward has been"),
        (
            lambda m, p: p.setattr(f"{type(m).__module__}.apply_rotary_pos_emb", lambda *a: a[:2]),
            "apply_rotary_pos_emb has been",
        ),
        (
            lambda m, _: parametrize.register_parametrization(
                attention(m).v_proj, "weight", torch.nn.Tanh()
            ),
            "v_proj is a .*ParametrizedLinear",
        ),
        (
            lambda m, _: attention(m).add_module("o_proj", torch.nn.Sequential()),
            "o_proj is a .*Sequential",
        ),
        (lambda m, _: setattr(attention(m), "is_causal", False), "bidirectional"),
        *(
            (functools.partial(own_implementation, name), f"attn_implementation is '{name}'")
            for name in ("mine", "my_sdpa", "sdpa")
        ),
        (hook_on_all_modules, "hook on all modules"),
    ],
)
def test_code_that_the_kernels_would_skip_is_refused_before_and_after(monkeypatch, attach, words):
    fresh, (model, _) = small(), with_kernels(small())
    for each in (fresh, model):
        attach(each, monkeypatch)
    with pytest.raises(ConfigError, match=words):
        model(IDS)
    with pytest.raises(ConfigError, match=words):
        use_nki_attention(fresh, backend="simulator")


def test_a_hook_that_replaces_a_layers_mask_is_refused():
    def unmask(_, args, kwargs):
        return args, kwargs | {"attention_mask": torch.zeros(1, 1, 40, 40)}

    model, _ = with_kernels(small())
    attention(model).register_forward_pre_hook(unmask, with_kwargs=True)
    with pytest.raises(ConfigError, match="layer 0's attention_mask was replaced"):
        model(IDS)


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("feed.Feed.record", lambda model, past: model(IDS[:, 4:6].repeat(2, 1), **{CACHE: past})),
        ("slots.BatchSlots.fork", lambda _, past: past.batch_select_indices([0, 0])),
    ],
)
def test_a_cache_that_ctrl_c_left_half_changed_is_refused(monkeypatch, method, call):
    def interrupt(*_):
        raise KeyboardInterrupt

    stock, ids = small(), IDS.repeat(2, 1)
    model, _ = with_kernels(stock)
    past = model(ids[:, :4])[CACHE]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"nkilib.integrations.hf.{method}", interrupt)
        call(model, past)
    with pytest.raises(ConfigError, match="interrupted call"):
        model(ids[:, 4:8], **{CACHE: past})
    other = model(IDS[:, :4])[CACHE]  # may take a slot that `past` still lists
    past.reset()
    assert (
        worst_token(model(IDS[:, 4:8], **{CACHE: other}).logits, stock(IDS).logits[:, 4:8]) < 0.02
    )


def test_a_decoder_whose_forward_was_replaced_shares_nothing(monkeypatch):
    wrap_forward((model := small()).model, monkeypatch)
    nki = use_nki_attention(model, backend="simulator")
    model(IDS)
    assert nki.resume(IDS).get_seq_length() == 0


def test_an_attention_whose_forward_was_replaced_is_refused(monkeypatch):
    wrap_forward(attention(model := small()), monkeypatch)
    with pytest.raises(ConfigError, match="replaced forward on layer 0's self_attn"):
        use_nki_attention(model, backend="simulator")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m.config, "sliding_window", 8), "sliding_window or layer_types"),
        (lambda m: setattr(m.model, "layers", m.model.layers[::-1]), "removed or moved"),
        (lambda m: m.model.layers[0].add_module("self_attn", attention(small())), "or moved"),
    ],
)
def test_a_changed_structure_is_refused(change, words):
    model, _ = with_kernels(small("mistral"))
    change(model)
    with pytest.raises(ConfigError, match=words):
        model(IDS)


def test_a_hook_elsewhere_runs_and_nothing_is_shared_with_it(caplog):
    stock = small()
    model, nki = with_kernels(stock)
    model(IDS, output_hidden_states=True)  # transformers' own hooks stay, and are harmless
    hooks = [
        attention(each).register_forward_hook(lambda _, __, out: (-out[0], None))
        for each in (stock, model)
    ]
    longer = torch.cat([IDS, IDS], 1)
    hit, error = resumed_error(model, nki, stock, longer)
    assert hit == 0 and error < 0.02 and "hook on layers.0.self_attn" in caplog.text
    for hook in hooks:
        hook.remove()
    hit, error = resumed_error(model, nki, stock, longer)
    assert hit == 32 and error < 0.02
