"""Random histories against a model that keeps each request as a plain list of tokens.

A token's K and V are a fingerprint of its salt and its whole prefix, which is what a cold run
would store. Steps go through the block tables as a kernel does: they read the window, then write
the new tokens and junk for their padding.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field, replace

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
from simulator_tests.cache.support import (
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    append,
    assert_blocks_are_conserved,
    assert_cold,
    fingerprints,
    make,
    refused,
    run_kernel,
)

BLOCK, BLOCKS, SLOTS, LONGEST = 4, 24, 3, 60
STACKS = [
    [FULL],
    [FULL, SLIDING],
    [FULL, KVLayerSpec(window=6), KVLayerSpec(window=1)],
    [FULL, KVLayerSpec(window=5, layout=Layout.Continuous)],
    [FULL, SLIDING, HYBRID],
    [FULL, KVLayerSpec(layout=Layout.Continuous)],
]
SYSTEM_PROMPT = [0, 1, 1] * 6
TOKENS = st.lists(st.integers(0, 1), max_size=3) | st.lists(
    st.integers(0, 1), min_size=9, max_size=22
)
FAULTS = st.sampled_from([None] * 7 + ["raises", "skips a layer", "non-finite"])
has_requests = precondition(lambda self: self.requests)


def blocks_for(tokens):
    return -(-tokens // BLOCK)


@dataclass
class Request:
    salt: str | None
    tokens: list = field(default_factory=list)  # in the cache
    waiting: list = field(default_factory=list)  # the rest of its prompt
    furthest: int = 0  # that it has ever been written to
    nan_from: int = LONGEST
    skipped_from: int = LONGEST  # the last layer holds junk from here on
    is_spoilt: bool = False

    @property
    def marks(self):
        marks = fingerprints(self.tokens, self.salt)
        return [np.nan if index >= self.nan_from else mark for index, mark in enumerate(marks)]

    def extended(self, count, filler):
        tokens = self.tokens + (self.waiting + [filler] * count)[:count]
        furthest = max(self.furthest, len(tokens))
        return replace(self, tokens=tokens, waiting=self.waiting[count:], furthest=furthest)


class Histories(RuleBasedStateMachine):
    @initialize(specs=st.sampled_from(STACKS), max_rewind=st.sampled_from([0, 2, 5]))
    def start(self, specs, max_rewind):
        self.max_rewind = 0 if HYBRID in specs else max_rewind
        sizes = {"max_seqs": SLOTS, "max_tokens_per_seq": LONGEST, "num_blocks": BLOCKS}
        options = {"max_snapshots": 4, "max_rewind": self.max_rewind, "kv_dtype": "float32"}
        self.cache = make(*specs, **sizes, **options)
        self.has_state = HYBRID in specs
        self.requests = {}
        self.finished = [[]]

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.requests)))

    @rule(
        data=st.data(),
        suffix=TOKENS,
        cut=st.sampled_from([0, 0, 1, 5]),
        salt=st.sampled_from([None, None, None, "other"]),
        prefills=st.sampled_from([None, "step", "step", "update"]),
    )
    def admit(self, data, suffix, cut, salt, prefills):
        live = [request.tokens for request in self.requests.values()]
        earlier = data.draw(st.sampled_from([SYSTEM_PROMPT, *self.finished[-2:], *live]))
        prompt = (earlier[: len(earlier) - cut] + suffix)[:LONGEST]
        if len(self.requests) == SLOTS:
            with refused(self.cache, PoolExhaustedError, "max_seqs"):
                self.cache.admit(prompt)
            self.retire(data, names_tokens=True)
        slot, cached = self.cache.admit(prompt, salt=salt)
        assert slot not in self.requests and cached < max(1, len(prompt))
        # A hit at the end of a sequence that was rewound has that much less to spare.
        furthest = cached + self.max_rewind if cached else 0
        self.requests[slot] = Request(salt, prompt[:cached], prompt[cached:], furthest)
        assert_cold(self.cache, slot, self.requests[slot].marks)
        if prefills == "update":
            self.store(slot, len(prompt) - cached)
        elif prefills and prompt:
            self.run({slot: len(prompt) - cached}, 2, data.draw(FAULTS))

    @rule(data=st.data(), first_step=st.integers(1, 20))
    def share_a_system_prompt(self, data, first_step):
        """Three requests part at the same place. With nothing else live, the third must hit."""
        while self.requests:
            self.retire(data, names_tokens=True)
        salt = f"tenant {len(self.finished)}"
        for number in range(3):
            prompt = SYSTEM_PROMPT + [2 + number] * 22
            slot, cached = self.cache.admit(prompt, salt=salt)
            self.requests[slot] = Request(salt, prompt[:cached], prompt[cached:], cached)
            if number < 2:
                self.run({slot: first_step}, 1, None)
                self.run({slot: len(self.requests[slot].waiting)}, 1, None)
                self.retire(data, names_tokens=False)
        is_served = not self.has_state or first_step == 16
        if is_served and self.cache.specs != tuple(STACKS[-1]):
            assert cached == 16

    @has_requests
    @rule(data=st.data(), padding=st.integers(0, 9), fault=FAULTS)
    def step(self, data, padding, fault):
        slots = st.sampled_from(sorted(self.requests))
        self.run(data.draw(st.dictionaries(slots, st.integers(1, 25), min_size=1)), padding, fault)

    def run(self, counts, padding, fault):
        if refusal := self.refusal(counts):
            with refused(self.cache, *refusal):
                self.cache.step(counts)
            return
        after = {slot: self.requests[slot].extended(n, slot % 2) for slot, n in counts.items()}
        if fault == "non-finite":
            slot, count = next(iter(counts.items()))
            after[slot].nan_from = min(
                after[slot].nan_from, len(after[slot].tokens) - count // 2 - 1
            )
        layers = range(len(self.cache.specs) - (fault == "skips a layer"))
        with contextlib.suppress(InterruptedError), self.cache.step(counts) as step:
            for layer in layers:
                for row, (slot, request) in enumerate(after.items()):
                    self.run_layer(step[layer], layer, row, slot, request, padding)
            if fault == "raises":
                raise InterruptedError
        for slot, request in after.items():
            before = self.requests[slot]
            if fault == "skips a layer":
                request.skipped_from = min(request.skipped_from, len(before.tokens))
            if fault != "raises":
                self.requests[slot] = request
                continue
            before.furthest = request.furthest
            try:
                self.cache.rewind(slot, 0)
            except SlotError:
                assert self.has_state or request.furthest - len(before.tokens) > self.max_rewind
                assert any(spec.window for spec in self.cache.specs)
                before.is_spoilt = True

    def run_layer(self, view, layer, row, slot, request, padding):
        if self.cache.specs[layer] is HYBRID:
            view.recurrent_state[slot] = request.marks[-1]
            return
        table, prior = view.block_tables[row], len(self.requests[slot].tokens)
        assert view.prior_tokens[row, 0] == prior
        later = table[prior // view.block_size + 1 :]
        assert max(Counter(later[later >= 0].tolist()).values(), default=1) == 1
        if layer == 0:
            owners = assert_blocks_are_conserved(self.cache)
            assert all(owners[block] == 1 for block in table[prior // BLOCK :] if block >= 0)
        if request.skipped_from == LONGEST or layer < len(self.cache.specs) - 1:
            run_kernel(view, row, request.marks, padding)

    def refusal(self, counts):
        lengths = {slot: len(self.requests[slot].tokens) for slot in counts}
        spans = [(lengths[slot], lengths[slot] + n) for slot, n in counts.items()]
        if any(self.requests[slot].is_spoilt for slot in counts):
            return SlotError, "slot", 1
        if max(stop for _, stop in spans) > LONGEST:
            return LengthError, "max_tokens_per_seq"
        needed = sum(blocks_for(stop) - blocks_for(start) for start, stop in spans)
        if needed > BLOCKS - len(assert_blocks_are_conserved(self.cache)):
            return PoolExhaustedError, "num_blocks", 0
        return None

    @has_requests
    @rule(data=st.data(), count=st.integers(1, 6))
    def update(self, data, count):
        self.store(self.pick(data), count)

    def store(self, slot, count):
        if not count or self.refusal({slot: count}):
            return
        self.requests[slot] = request = self.requests[slot].extended(count, slot % 2)
        append(self.cache, slot, request.marks[-count:])
        if self.has_state:
            self.cache.state(2).recurrent_state[slot] = request.marks[-1]

    @has_requests
    @rule(data=st.data(), fault=FAULTS)
    def draft(self, data, fault):
        """Speculative decoding: one real token and `max_rewind` guesses, some of them wrong."""
        slot = self.pick(data)
        self.run({slot: 1 + self.max_rewind}, 1, fault)
        self.take_back(slot, data.draw(st.integers(1, self.max_rewind or 1)))

    @has_requests
    @rule(data=st.data(), count=st.integers(1, 9), times=st.integers(1, 6))
    def rewind(self, data, count, times):
        slot = self.pick(data)
        for _ in range(times):
            self.take_back(slot, count)
        self.store(slot, data.draw(st.integers(0, count)))

    def take_back(self, slot, count):
        request = self.requests[slot]
        length = len(request.tokens) - count
        errors = [
            (request.is_spoilt, SlotError),
            (length < 0, LengthError),
            (self.has_state, SpecError),
        ]
        if error := next((error for applies, error in errors if applies), None):
            with pytest.raises(error):
                self.cache.rewind(slot, count)
            return
        try:
            self.cache.rewind(slot, count)
        except WindowError:
            assert request.furthest - length > self.max_rewind
        except PoolExhaustedError:  # none is left to copy a shared block into
            assert len(assert_blocks_are_conserved(self.cache)) == BLOCKS
        else:
            self.finished.append(request.tokens)  # a later prompt may ask for what was dropped
            request.waiting = [1 - token for token in request.tokens[length:]]
            request.tokens = request.tokens[:length]
            for fault in ("nan_from", "skipped_from"):
                if getattr(request, fault) >= length:
                    setattr(request, fault, LONGEST)

    @has_requests
    @rule(data=st.data())
    def fork(self, data):
        slot = self.pick(data)
        if not self.requests[slot].is_spoilt:
            with contextlib.suppress(PoolExhaustedError):
                self.requests[self.cache.fork(slot)] = replace(self.requests[slot], waiting=[])

    @has_requests
    @rule(data=st.data(), names_tokens=st.booleans())
    def retire(self, data, names_tokens):
        slot = self.pick(data)
        self.finished.append(self.requests.pop(slot).tokens)
        self.cache.retire(slot, self.finished[-1] if names_tokens else None)
        with refused(self.cache, SlotError, "slot"):
            self.cache.retire(slot)

    @invariant()
    def every_block_is_free_or_owned_exactly_once(self):
        pages, owners = self.cache._storage.pages, assert_blocks_are_conserved(self.cache)
        prefixes = {}
        for slot in range(SLOTS):
            request = self.requests.get(slot, Request(None))
            assert len(pages.beyond(slot, 0)) == blocks_for(len(request.tokens))
            for column, block in enumerate(pages.beyond(slot, 0), 1):
                prefix = request.tokens[: column * BLOCK]
                assert prefixes.setdefault(block, (request.salt, prefix)) == (request.salt, prefix)
                is_private = owners[block] == 1 and block not in pages.pool._keys
                assert is_private or len(prefix) == column * BLOCK

    @invariant()
    def each_request_reads_a_cold_runs_values(self):
        for slot, request in self.requests.items():
            assert self.cache.length(slot) == len(request.tokens)
            if not request.is_spoilt and request.skipped_from == LONGEST:
                assert_cold(self.cache, slot, request.marks)

    @invariant()
    def windows_stay_within_their_bound(self):
        for spec in self.cache.specs:
            if spec.window and spec.layout is Layout.Auto:
                usage = self.cache.blocks()[f"paged window {spec.window}, 2 x 4"]
                reach = spec.window + self.max_rewind
                covering = [
                    {position // BLOCK for position in range(len(request.tokens))[-reach:]}
                    for request in self.requests.values()
                ]
                bound = blocks_for(reach) + 1
                assert usage.used == sum(map(len, covering)) <= len(self.requests) * bound
                assert sum(usage) == SLOTS * bound


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=90, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
