"""Small caches, and K and V that say which tokens they came from."""

import contextlib
import pickle
import zlib
from collections import Counter

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams
from nkilib.reference import read_cache
from nkilib.workload.slots import write_slots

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
    """Give every attention layer K = value and V = -value, a token at a time."""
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
    assert np.array_equal(k, rows(values), True) and np.array_equal(v, -rows(values), True)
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


def fingerprints(tokens, salt=None):
    """What a cold run stores for each token: a number that depends on all that came before."""
    marks, mark = [], zlib.crc32(repr(salt).encode())
    for token in tokens:
        mark = zlib.crc32(str(token).encode(), mark)
        marks.append(1 + mark % 2**23)
    return marks


def run_kernel(view, row, marks, padding=0):
    """Use a float32 layer's tables as a kernel does: read the window, write tokens and padding."""
    table, prior = view.block_tables[row], int(view.prior_tokens[row, 0])
    seen = np.arange(max(0, prior - view.window + 1) if view.window else 0, prior)
    stored = read_cache(view.k_cache, table, seen)[:, 0, 0]
    assert np.array_equal(stored, np.array(marks)[seen], equal_nan=True)
    new = rows(marks[prior:] + [np.nan] * padding)[: len(table) * view.block_size - prior]
    write_slots(view.k_cache, table, prior + np.arange(len(new)), new)
    write_slots(view.v_cache, table, prior + np.arange(len(new)), -new)


def run_step(cache, marks):
    """One step that takes each slot to `marks[slot]`. A state is its last token's mark."""
    with cache.step({slot: len(m) - cache.length(slot) for slot, m in marks.items()}) as step:
        for view, spec in zip(step, cache.specs, strict=True):
            for row, (slot, each) in enumerate(marks.items()):
                if spec == HYBRID:
                    view.recurrent_state[slot] = each[-1]
                else:
                    run_kernel(view, row, each, padding=3)


def assert_cold(cache, slot, marks):
    """The slot holds exactly what a cold run over these tokens would."""
    assert cache.length(slot) == len(marks)
    for layer, spec in enumerate(cache.specs):
        if spec == HYBRID:
            state = np.unique(cache.state(layer).recurrent_state[slot])
            assert np.array_equal(state, [0, *marks][-1:], equal_nan=True)
        else:
            assert np.array_equal(held(cache, layer, slot), marks[-spec.window :], equal_nan=True)


def prefill(cache, prompt, chunk=10**6):
    """Admit a prompt, check its hit, and run the rest in steps. Returns the slot and the hit."""
    (slot, cached), marks = cache.admit(prompt), fingerprints(prompt)
    assert_cold(cache, slot, marks[:cached])
    for start in range(cached, len(marks), chunk):
        run_step(cache, {slot: marks[: start + chunk]})
    assert_cold(cache, slot, marks)
    return slot, cached


def assert_blocks_are_conserved(cache):
    """Returns how many slots hold each full-attention block."""
    cache.blocks()
    pages = cache._storage.pages
    slots = range(cache.config.max_seqs)
    owners = Counter(block for slot in slots for block in pages.beyond(slot, 0))
    every = list(range(pages.num_blocks))
    assert sorted([*owners, *pages.pool._free, *pages.pool._cached]) == every
    assert pages.pool.references == [owners[block] for block in every]
    assert pages.pool._by_key == {key: block for block, key in pages.pool._keys.items()}
    return owners
