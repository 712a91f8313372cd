"""Small caches, and K and V that say which tokens they came from."""

import contextlib
import pickle

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams

Kind, Layout = KVLayerSpec.Kind, KVLayerSpec.Layout
CONV = KVLayerSpec.ConvState(dim=3, width=4)
RECURRENT = KVLayerSpec.RecurrentState(heads=2, k_dim=3, v_dim=5)
FULL = KVLayerSpec()
SLIDING = KVLayerSpec(window=8)
CROSS = KVLayerSpec(kind=Kind.CrossAttentionKV)
HYBRID = KVLayerSpec(kind=Kind.HybridState, conv_states=[CONV], recurrent_state=RECURRENT)


def make(*specs, block_size=4, num_blocks=16, max_snapshots=8, **changes):
    paged = PagedParams(block_size, num_blocks, max_snapshots=max_snapshots)
    fields = {"num_kv_heads": 2, "head_dim": 4, "max_seqs": 2, "max_tokens_per_seq": 64}
    return KVCache.make(KVCacheConfig(**{**fields, "paged": paged, **changes}), list(specs))


def rows(values, heads=2, dim=4):
    """[tokens, heads, dim], each token filled with its value."""
    return np.asarray(values, np.float32)[:, None, None] * np.ones((heads, dim), np.float32)


def append(cache, slot, values):
    """Give every attention row K = value and V = -value, a token at a time."""
    for value in values:
        for layer, spec in enumerate(cache.specs):
            if spec.kind is Kind.AttentionKV:
                cache.update(layer, slot, rows([value]), -rows([value]))


def serve(cache, prompt):
    """Admit a prompt and store the rest of it. Returns the slot and the hit."""
    slot, cached = cache.admit(prompt)
    append(cache, slot, list(prompt)[cached:])
    return slot, cached


def held(cache, layer, slot, *span):
    k, v = (np.asarray(x, np.float32) for x in cache.read(layer, slot, *span))
    values = k[:, 0, 0]
    assert (k == rows(values)).all() and (v == -rows(values)).all()
    return values.tolist()


def take_step(cache, counts):
    with cache.step(counts) as step:
        return list(step)


@contextlib.contextmanager
def refused(cache, error, field, layer=None):
    """The block must raise `error` about this field and layer, and leave every byte as it was."""
    before = pickle.dumps(cache)
    with pytest.raises(error) as caught:
        yield
    assert (caught.value.field, caught.value.layer) == (field, layer)
    assert str(caught.value).startswith(field if layer is None else f"layer {layer}: {field}")
    assert pickle.dumps(cache) == before
