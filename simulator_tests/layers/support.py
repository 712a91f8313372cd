"""Random layers, and what a cold float64 run over a whole sequence gives for them."""

import ml_dtypes
import numpy as np

from nkilib.layers import AttentionWeights, Rope
from nkilib.reference import attention_block

BF16 = ml_dtypes.bfloat16
HIDDEN, D = 64, 64
ROPE = Rope()


def random_weights(seed=0, q_heads=2, kv_heads=1):
    rng = np.random.default_rng(seed)
    columns = (q_heads + 2 * kv_heads) * D
    return AttentionWeights(
        rng.normal(0, 0.8 * HIDDEN**-0.5, (HIDDEN, columns)),
        rng.normal(0, (q_heads * D) ** -0.5, (q_heads * D, HIDDEN)),
        q_heads,
        kv_heads,
        qkv_bias=rng.normal(0, 0.05, columns),
        op_bias=rng.normal(0, 0.02, HIDDEN),
        sink=rng.uniform(0, 2, q_heads),
    )


def embed(token_ids):
    rows = [np.random.default_rng(int(token)).standard_normal(HIDDEN) for token in token_ids]
    return np.array(rows).astype(BF16)


def reference(weights, hidden, window, past=None):
    """The block over hidden [S, H]. `past` is float K and V [prior, Hkv, d] from position 0."""
    keys, values = past or (np.zeros((0, weights.num_kv_heads, D)),) * 2
    prior = len(keys)
    cos, sin = ROPE.tables(prior + np.arange(len(hidden))[None], D)
    return attention_block(
        hidden[None], weights.qkv_weight, weights.op_weight, keys[:, :, None], values[:, :, None],
        np.arange(prior)[None], cos, sin, weights.sink, np.array([[prior]]), weights.qkv_bias,
        weights.op_bias, D**-0.5, window, 1, weights.num_q_heads, weights.num_kv_heads, D,
    )  # fmt: skip


def worst_token(actual, expected):
    """The largest relative L2 error of any token."""
    assert actual.shape == expected.shape
    actual, expected = (x.astype(np.float64).reshape(len(x), -1) for x in (actual, expected))
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def run(cache, layer, new_hidden, row=0):
    """One step of one layer over {slot: hidden [S, H]}. Returns the packed output."""
    with cache.step({slot: len(hidden) for slot, hidden in new_hidden.items()}) as step:
        cos, sin = ROPE.tables(step.positions, D)
        return layer(np.concatenate(list(new_hidden.values())), cos, sin, step[row])
