"""Random histories through the real kernels, with every output checked against a cold run.

The cache's own histories are many, and stand in for the kernels with fingerprints. These are few;
NKILIB_KERNEL_HISTORIES asks for more.
"""

import os
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams
from nkilib.launch import resolve
from nkilib.layers import AttentionLayer
from simulator_tests.layers.support import ROPE, D, embed, random_weights, reference, worst_token

pytestmark = pytest.mark.filterwarnings("ignore:the output has NaN")
WINDOWS, SLOTS, LONGEST, MAX_REWIND = (24, 0), 3, 160, 4
SYSTEM_PROMPT = list(range(37))
HISTORIES = int(os.environ.get("NKILIB_KERNEL_HISTORIES", "3"))


@dataclass
class Request:
    salt: int
    prompt: list
    ids: list = field(default_factory=list)  # in the cache

    def hidden(self, ids):
        """The salt stands for an adapter, and changes K and V."""
        return embed([1000 * self.salt + token for token in ids])


class History:
    def __init__(self, seed, target, kv_dtype):
        self.rng = np.random.default_rng(seed)
        scales = {} if kv_dtype == "bfloat16" else {"k_scale": 0.05, "v_scale": 0.03}
        self.limit = 0.08 if scales else 0.02
        paged = PagedParams(16, num_blocks=SLOTS * LONGEST // 16)
        config = KVCacheConfig(
            1, D, SLOTS, LONGEST, paged, kv_dtype=kv_dtype, max_rewind=MAX_REWIND, **scales
        )
        self.cache = KVCache.make(config, [KVLayerSpec(window=window) for window in WINDOWS])
        launcher = resolve("simulator", target=target)
        self.layers = [AttentionLayer(random_weights(w), backend=launcher) for w in WINDOWS]
        self.live, self.earlier, self.seen = {}, [SYSTEM_PROMPT], Counter()

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def fresh(self, count):
        return self.rng.integers(0, 1000, count).tolist()

    def admit(self):
        start = self.pick([SYSTEM_PROMPT, *self.earlier[-2:]])[:90]
        request = Request(self.pick([0, 0, 0, 1]), start + self.fresh(self.pick([1, 5, 50])))
        slot, cached = self.cache.admit(request.prompt, salt=request.salt)
        request.ids = request.prompt[:cached]
        self.live[slot] = request
        self.earlier.append(request.prompt)
        self.seen["hit"] += cached > 0

    def fork(self):
        source = self.pick(list(self.live))
        self.live[self.cache.fork(source)] = replace(self.live[source], prompt=[])

    def retire(self, slot):
        self.earlier.append(self.live.pop(slot).ids)
        self.cache.retire(slot, self.earlier[-1])

    def step(self):
        new, drafts = {}, {}
        for slot, request in self.live.items():
            new[slot] = request.prompt[len(request.ids) :][: self.pick([7, 30, 200, 200])]
            if not new[slot]:
                drafts[slot] = self.pick(range(MAX_REWIND + 1))
                new[slot] = self.fresh(1 + drafts[slot])
        fault, victim = self.pick([None] * 4 + ["skip", "inf"]), self.pick(list(new))
        hidden = {slot: self.live[slot].hidden(ids) for slot, ids in new.items()}
        if fault == "inf":
            hidden[victim][-1, 0] = np.inf
        with self.cache.step({slot: len(ids) for slot, ids in new.items()}) as step:
            inputs = np.concatenate([*hidden.values()]), *ROPE.tables(step.positions, D)
            for index in [self.pick([0, 1])] if fault == "skip" else [0, 1]:
                parts = np.split(self.layers[index](*inputs, step[index]), np.cumsum(step.counts))
                for slot, output in zip(new, parts, strict=False):
                    if fault == "inf" and slot == victim:
                        assert not np.isfinite(output[-1].astype(np.float32)).any()
                    else:
                        self.check(index, self.live[slot], new[slot], output)
        self.seen[fault] += 1
        for slot, ids in new.items():
            request = self.live[slot]
            faulty = len(ids) if fault == "skip" else int(fault == "inf" and slot == victim)
            wrong = self.pick(range(drafts.get(slot, 0) + 1))
            request.ids = request.ids + ids[: len(ids) - wrong]
            self.cache.rewind(slot, wrong)
            self.seen["rewind"] += wrong > 0
            if faulty > wrong or len(request.ids) > LONGEST - 1 - MAX_REWIND:
                self.retire(slot)  # with its ids, which later prompts will ask for

    def check(self, index, request, ids, output):
        cold = reference(
            self.layers[index].weights, request.hidden(request.ids + ids), WINDOWS[index]
        )
        assert worst_token(output, cold.output[0, -len(ids) :]) < self.limit
        self.seen["tokens"] += len(ids)

    def run(self, steps):
        for _ in range(steps):
            if self.live and self.rng.random() < 0.4:
                self.retire(self.pick(list(self.live)))
            if len(self.live) < SLOTS:
                (self.fork if self.live and self.rng.random() < 0.15 else self.admit)()
            self.step()


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_every_output_is_a_cold_runs(seed):
    history = History(
        seed, ("trn1", "trn2")[seed % 2], "float8_e4m3" if seed % 3 == 2 else "bfloat16"
    )
    history.run(steps=30)
    assert seed >= 3 or all(history.seen[event] for event in ("hit", "rewind", "skip", "inf"))
