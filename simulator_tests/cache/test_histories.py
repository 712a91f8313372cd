"""Random histories against a model that keeps each request as a plain list of tokens.

A token's K and V are a fingerprint of its whole prefix. Steps go through the block tables as a
kernel does: they read the window, then write the new tokens and junk for their padding.
"""

import contextlib
import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nkilib.cache import (
    KVLayerSpec,
    LengthError,
    PoolExhaustedError,
    SlotError,
    SpecError,
    WindowError,
)
from nkilib.reference import read_cache
from nkilib.workload.slots import write_slots
from simulator_tests.cache.support import (
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    append,
    held,
    make,
    refused,
    rows,
)

BLOCK, BLOCKS, SLOTS, LONGEST = 4, 20, 3, 60
STACKS = [
    [FULL],
    [FULL, SLIDING],
    [FULL, KVLayerSpec(window=6), KVLayerSpec(window=1)],
    [FULL, KVLayerSpec(window=5, layout=Layout.Continuous)],
    [FULL, SLIDING, HYBRID],
    [FULL, KVLayerSpec(layout=Layout.Continuous)],
]
TOKENS = st.lists(st.integers(0, 1), max_size=3) | st.lists(
    st.integers(0, 1), min_size=9, max_size=14
)
has_requests = precondition(lambda self: self.stored)


def fingerprints(tokens):
    return [1 + zlib.crc32(bytes(tokens[: n + 1])) % 2**23 for n in range(len(tokens))]


def blocks_for(tokens):
    return -(-tokens // BLOCK)


class Histories(RuleBasedStateMachine):
    @initialize(specs=st.sampled_from(STACKS))
    def start(self, specs):
        sizes = {"max_seqs": SLOTS, "max_tokens_per_seq": LONGEST, "num_blocks": BLOCKS}
        self.cache = make(*specs, **sizes, max_snapshots=2, kv_dtype="float32")
        self.attention = [layer for layer, spec in enumerate(specs) if spec is not HYBRID]
        self.state = self.cache.state(2).recurrent_state if HYBRID in specs else None
        self.stored, self.waiting = {}, {}  # per slot: tokens in the cache, and the prompt's rest
        self.spoilt = set()
        self.finished = [[]]

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.stored)))

    @rule(data=st.data(), suffix=TOKENS, cut=st.sampled_from([0, 0, 1, 5]), prefills=st.booleans())
    def admit(self, data, suffix, cut, prefills):
        earlier = data.draw(st.sampled_from([*self.finished[-2:], *self.stored.values()]))
        prompt = (earlier[: len(earlier) - cut] + suffix)[:LONGEST]
        if len(self.stored) == SLOTS:
            with refused(self.cache, PoolExhaustedError, "max_seqs"):
                self.cache.admit(prompt)
            return
        slot, cached = self.cache.admit(prompt)
        assert slot not in self.stored and cached < max(1, len(prompt))
        self.stored[slot], self.waiting[slot] = prompt[:cached], prompt[cached:]
        if prefills:
            self.store(slot, len(prompt) - cached)

    @has_requests
    @rule(data=st.data(), padding=st.integers(0, 9), fails=st.sampled_from([False] * 5 + [True]))
    def step(self, data, padding, fails):
        slots = st.sampled_from(sorted(self.stored))
        counts = data.draw(st.dictionaries(slots, st.integers(1, 25), min_size=1))
        if refusal := self.refusal(counts):
            with refused(self.cache, *refusal):
                self.cache.step(counts)
            return
        after = {slot: self.extended(slot, count) for slot, count in counts.items()}
        with contextlib.suppress(InterruptedError), self.cache.step(counts) as step:
            for row, (slot, tokens) in enumerate(after.items()):
                for layer in self.attention:
                    self.run_kernel(step[layer], row, len(self.stored[slot]), tokens, padding)
                self.set_state(slot, tokens)
            if fails:
                raise InterruptedError
        for slot, tokens in after.items():
            if not fails:
                self.stored[slot], self.waiting[slot] = tokens, self.waiting[slot][counts[slot] :]
                continue
            try:
                self.cache.rewind(slot, 0)
            except SlotError:
                assert self.state is not None or any(spec.window for spec in self.cache.specs)
                self.spoilt.add(slot)

    def extended(self, slot, count):
        return self.stored[slot] + (self.waiting[slot] + [slot % 2] * count)[:count]

    def set_state(self, slot, tokens):
        if self.state is not None:
            self.state[slot] = fingerprints(tokens)[-1]

    def refusal(self, counts):
        spans = [(len(self.stored[slot]), len(self.stored[slot]) + n) for slot, n in counts.items()]
        if self.spoilt & set(counts):
            return SlotError, "slot", 1
        if max(stop for _, stop in spans) > LONGEST:
            return LengthError, "max_tokens_per_seq"
        needed = sum(blocks_for(stop) - blocks_for(start) for start, stop in spans)
        if needed > BLOCKS - len(self.owners()):
            return PoolExhaustedError, "num_blocks", 0
        return None

    def run_kernel(self, view, row, prior, tokens, padding):
        table, marks = view.block_tables[row], fingerprints(tokens)
        assert view.prior_tokens[row, 0] == prior
        seen = np.arange(max(0, prior - view.window + 1) if view.window else 0, prior)
        assert read_cache(view.k_cache, table, seen)[:, 0, 0].tolist() == [marks[p] for p in seen]
        new = rows(marks[prior:] + [np.nan] * padding)[: len(table) * view.block_size - prior]
        positions = prior + np.arange(len(new))
        later = table[prior // view.block_size + 1 :]
        assert max(Counter(later[later >= 0].tolist()).values(), default=1) == 1
        if view.layer == 0:
            written = set(table[positions // BLOCK].tolist()) - {-1}
            assert all(self.owners()[block] == 1 for block in written)
        write_slots(view.k_cache, table, positions, new)
        write_slots(view.v_cache, table, positions, -new)

    @has_requests
    @rule(data=st.data(), count=st.integers(1, 6))
    def update(self, data, count):
        self.store(self.pick(data), count)

    def store(self, slot, count):
        if not count or self.refusal({slot: count}):
            return
        tokens = self.extended(slot, count)
        append(self.cache, slot, fingerprints(tokens)[-count:])
        self.set_state(slot, tokens)
        self.stored[slot], self.waiting[slot] = tokens, self.waiting[slot][count:]

    @has_requests
    @rule(data=st.data(), count=st.integers(1, 9))
    def rewind(self, data, count):
        slot = self.pick(data)
        length = len(self.stored[slot])
        sizes = [
            (s.window, 16 if s.layout is Layout.Continuous else BLOCK) for s in self.cache.specs
        ]
        is_recycled = any(
            window and max(0, length - count - window) // size < max(0, length - window) // size
            for window, size in sizes
        )
        errors = [
            (slot in self.spoilt, SlotError),
            (count > length, LengthError),
            (self.state is not None, SpecError),
            (is_recycled, WindowError),
        ]
        if error := next((error for applies, error in errors if applies), None):
            with pytest.raises(error):
                self.cache.rewind(slot, count)
            return
        try:
            self.cache.rewind(slot, count)
        except PoolExhaustedError:
            assert len(self.owners()) == BLOCKS  # none is left to copy a shared block into
        else:
            dropped = self.stored[slot][-count:]
            self.finished.append(self.stored[slot])  # a later prompt may ask for what was dropped
            self.stored[slot] = self.stored[slot][:-count]
            self.waiting[slot] = [1 - token for token in dropped]
            self.store(slot, data.draw(st.integers(0, count)))

    @has_requests
    @rule(data=st.data(), names_tokens=st.booleans())
    def retire(self, data, names_tokens):
        slot = self.pick(data)
        self.finished.append(self.stored.pop(slot))
        self.cache.retire(slot, self.finished[-1] if names_tokens else None)
        self.spoilt.discard(slot)
        with refused(self.cache, SlotError, "slot"):
            self.cache.retire(slot)

    def owners(self):
        pages = self.cache._storage.pages
        return Counter(block for slot in range(SLOTS) for block in pages.beyond(slot, 0))

    @invariant()
    def every_block_is_free_or_owned_exactly_once(self):
        pages, owners = self.cache._storage.pages, self.owners()
        assert sorted([*owners, *pages.pool._free, *pages.pool._cached]) == list(range(BLOCKS))
        assert pages.pool.references == [owners[block] for block in range(BLOCKS)]
        prefixes = {}
        for slot in range(SLOTS):
            tokens = self.stored.get(slot, [])
            assert len(pages.beyond(slot, 0)) == blocks_for(len(tokens))
            for column, block in enumerate(pages.beyond(slot, 0), 1):
                prefix = tokens[: column * BLOCK]
                assert prefixes.setdefault(block, prefix) == prefix
                is_private = owners[block] == 1 and block not in pages.pool._keys
                assert is_private or len(prefix) == column * BLOCK

    @invariant()
    def each_request_reads_its_own_tokens(self):
        for slot, tokens in self.stored.items():
            assert self.cache.length(slot) == len(tokens)
            if slot in self.spoilt:
                continue
            marks = fingerprints(tokens)
            for layer in self.attention:
                assert held(self.cache, layer, slot) == marks[-self.cache.specs[layer].window :]
            assert self.state is None or (self.state[slot] == [0, *marks][-1]).all()

    @invariant()
    def windows_stay_within_their_bound(self):
        for spec in self.cache.specs:
            if spec.window and spec.layout is Layout.Auto:
                usage = self.cache.blocks()[f"paged window {spec.window}, 2 x 4"]
                covering = [
                    {position // BLOCK for position in range(len(tokens))[-spec.window :]}
                    for tokens in self.stored.values()
                ]
                bound = blocks_for(spec.window) + 1
                assert usage.used == sum(map(len, covering)) <= len(self.stored) * bound
                assert sum(usage) == SLOTS * bound


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=120, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
