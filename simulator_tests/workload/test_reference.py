"""The reference and the RoPE tables against transformers, which we did not write."""

import numpy as np
import pytest

from nkilib.errors import ConfigError
from nkilib.reference import attention_block, read_cache
from nkilib.rope import GPT_OSS_ROPE, Llama3Scaling, Rope, YarnScaling
from nkilib.workload import Workload, build_arguments
from nkilib.workload.slots import write_slots


def gpt_oss_attention(workload, arguments):
    """Run transformers' layer in float64, with its own RoPE and its own mask functions."""
    torch = pytest.importorskip("torch")
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    from transformers import masking_utils

    config = gpt_oss.GptOssConfig(
        hidden_size=workload.hidden,
        num_attention_heads=workload.q_heads,
        num_key_value_heads=workload.kv_heads,
        head_dim=workload.d_head,
        attn_implementation="eager",
    )
    given = {
        name: torch.from_numpy(value.astype(np.float64))
        for name, value in arguments.items()
        if name.endswith(("weight", "bias", "sink", "states"))
    }
    state = {
        "o_proj.weight": given["op_weight"].T,
        "o_proj.bias": given["op_bias"][0],
        "sinks": given["sink"][0],
    }
    widths = [n * workload.d_head for n in (workload.q_heads, *[workload.kv_heads] * 2)]
    weights, biases = given["qkv_weight"].T.split(widths), given["qkv_bias"][0].split(widths)
    for name, weight, bias in zip("qkv", weights, biases, strict=True):
        state |= {f"{name}_proj.weight": weight, f"{name}_proj.bias": bias}
    layer = gpt_oss.GptOssAttention(config, layer_idx=0).double().eval()
    layer.load_state_dict(state)

    positions = torch.arange(workload.tokens)
    sees = masking_utils.causal_mask_function
    if workload.window:
        sees = masking_utils.sliding_window_causal_mask_function(workload.window)
    mask = torch.where(sees(0, 0, positions[:, None], positions), 0.0, -torch.inf)
    rotary = gpt_oss.GptOssRotaryEmbedding(config)(given["hidden_states"], positions[None])
    with torch.no_grad():
        return layer(given["hidden_states"], rotary, mask.double())[0].numpy()


@pytest.mark.parametrize("window", [0, 1, 7, 128])
def test_matches_gpt_oss_attention(window):
    workload = Workload(tokens=300, hidden=96, q_heads=6, window=window)
    arguments = build_arguments(workload)
    wanted = gpt_oss_attention(workload, arguments)
    # transformers computes the RoPE angles in float32.
    np.testing.assert_allclose(attention_block(**arguments).output, wanted, atol=1e-4)


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("packed", [False, True])
def test_a_second_chunk_reads_the_first_from_the_paged_cache(window, packed):
    arguments = build_arguments(Workload(tokens=90, block_size=16, window=window))
    whole = attention_block(**arguments)
    blocks, prior = len(arguments["v_cache"]), 37
    v_cache = np.full((blocks, 2, 16, 64), np.nan)
    k_cache = np.full((blocks, 2, 8, 64, 2) if packed else v_cache.shape, np.nan)
    table = arguments["block_tables"][0]
    write_slots(k_cache, table, np.arange(prior), whole.keys[0, :prior] / 4)
    write_slots(v_cache, table, np.arange(prior), whole.values[0, :prior] / 8)
    for name in ("hidden_states", "cos_cache", "sin_cache"):
        arguments[name] = arguments[name][:, prior:]
    arguments.update(k_cache=k_cache, v_cache=v_cache, prior_tokens=np.array([[prior]]))
    arguments.update(k_scale=np.array([[4.0]]), v_scale=np.array([[8.0]]))
    np.testing.assert_allclose(
        attention_block(**arguments).output, whole.output[:, prior:], atol=1e-12
    )


def test_packed_k_keeps_two_tokens_in_the_last_axis():
    cache = np.arange(3 * 2 * 4 * 5 * 2, dtype=np.float32).reshape(3, 2, 4, 5, 2)
    held = read_cache(cache, np.array([-1, 2]), np.array([8 + 5, 3]))
    np.testing.assert_array_equal(held[0], cache[2, :, 2, :, 1])
    assert np.isnan(held[1]).all()


def test_refuses_a_prior_past_the_table_and_a_wrong_block_size():
    arguments = build_arguments(Workload())
    with pytest.raises(ConfigError, match="past block_tables"):
        attention_block(**{**arguments, "prior_tokens": np.array([[500]])})
    with pytest.raises(ConfigError, match="block_size is 64"):
        attention_block(**{**arguments, "block_size": 64})


YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "factor": 32.0}
LLAMA3 = {
    "rope_type": "llama3",
    "original_max_position_embeddings": 8192,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


@pytest.mark.parametrize("d_head", [64, 128])
@pytest.mark.parametrize(
    ("rope", "parameters"),
    [
        (Rope(), {"rope_type": "default"}),
        (GPT_OSS_ROPE, {**YARN, "truncate": False}),
        (Rope(1e6, YarnScaling(32.0, 4096)), YARN),
        (
            Rope(1e4, YarnScaling(32.0, 4096, beta_fast=16, beta_slow=2, attention_factor=1.1)),
            {**YARN, "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.1},
        ),
        (Rope(5e5, Llama3Scaling()), LLAMA3),
    ],
    ids=["plain", "gpt-oss", "yarn", "yarn-options", "llama3"],
)
def test_rope_matches_transformers(rope, parameters, d_head):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        head_dim=d_head,
        max_position_embeddings=131072,
        rope_parameters={**parameters, "rope_theta": rope.theta},
    )
    theirs = llama.LlamaRotaryEmbedding(config)
    np.testing.assert_allclose(rope.frequencies(d_head), theirs.inv_freq, rtol=1e-5)
    positions = np.array([[0, 1, 17], [200, 511, 1000]])
    wanted = theirs(torch.zeros(1), torch.from_numpy(positions))
    for ours, table in zip(rope.tables(positions, d_head), wanted, strict=True):
        np.testing.assert_allclose(ours, table, atol=3e-4)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Rope(theta=0), "theta"),
        (lambda: Rope().tables([0], 63), "d_head"),
        (lambda: YarnScaling(0, 4096), "factor"),
        (lambda: Llama3Scaling(high_freq_factor=1), "high_freq_factor"),
    ],
)
def test_rope_refusals_name_the_field(make, name):
    with pytest.raises(ConfigError, match=name):
        make()
