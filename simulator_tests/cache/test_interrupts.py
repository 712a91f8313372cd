"""Ctrl-C at every line that the cache runs for a call. It must stay usable and lose no block."""

import contextlib
import inspect
import itertools
import os
import pickle
import sys
from pathlib import Path

import pytest

import nkilib.cache
from nkilib.cache import KVLayerSpec, SlotError
from simulator_tests.cache.support import (
    FULL,
    HYBRID,
    SLIDING,
    Layout,
    assert_blocks_are_conserved,
    assert_cold,
    fingerprints,
    make,
    prefill,
    rows,
    run_step,
)

FOLDER = str(Path(nkilib.cache.__file__).parent)
# By default each line is interrupted once, on its last pass, when a loop has done the most.
EVERY_PASS = bool(os.environ.get("NKILIB_INTERRUPT_EVERY_PASS"))
SYSTEM = list(range(9))
FIRST, SECOND = SYSTEM + list(range(100, 112)), SYSTEM + list(range(200, 215))


class Interrupter:
    """Raises at one of the lines and calls in the cache's files, which it counts."""

    def __init__(self, fails_at=None):
        self.fails_at, self.places = fails_at, []

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        if event in ("call", "line"):
            self.places.append((frame.f_code, frame.f_lineno))
            # Python ignores what a generator raises while it is being collected.
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            if len(self.places) == self.fails_at and not is_generator:
                raise KeyboardInterrupt
        return self

    def run(self, action, cache):
        previous = sys.gettrace()
        sys.settrace(self)
        try:
            action(cache)
        except KeyboardInterrupt as interrupt:
            return interrupt  # with its frames, as a debugger or a notebook would keep them
        finally:
            sys.settrace(previous)
        return None


def update(cache):
    marks = fingerprints([*FIRST, 1, 2, 3, 4])[-4:]
    for layer, spec in enumerate(cache.specs):
        if spec != HYBRID:
            cache.update(layer, 0, rows(marks), -rows(marks))


def failing_step(cache):
    with contextlib.suppress(ZeroDivisionError), cache.step({0: 4, 1: 1}):
        raise ZeroDivisionError


ACTIONS = {
    "admit": lambda cache: cache.admit([*FIRST, 1]),
    "fork": lambda cache: cache.fork(0),
    "retire": lambda cache: cache.retire(0, FIRST),
    "rewind": lambda cache: cache.rewind(2, 2),
    "grow": lambda cache: cache.grow(6, 40),
    "update": update,
    "failing step": failing_step,
    "step": lambda cache: run_step(cache, {0: fingerprints([*FIRST, 1]), 1: fingerprints(SECOND)}),
}
STACKS = {
    "window": [FULL, KVLayerSpec(window=4)],
    "state": [FULL, HYBRID],
    "continuous": [FULL, SLIDING, KVLayerSpec(layout=Layout.Continuous)],
}


@pytest.mark.parametrize(
    ("stack", "name"),
    [
        *itertools.product(["window"], ACTIONS),
        *itertools.product(["state"], ["admit", "step", "grow"]),
        ("continuous", "grow"),
    ],
)
def test_an_interrupt_anywhere_leaves_the_cache_usable(stack, name):
    options = {"max_rewind": 2} if stack == "window" else {}
    cache = make(*STACKS[stack], max_seqs=4, num_blocks=30, kv_dtype="float32", **options)
    prefill(cache, FIRST)
    cache.admit(SECOND)
    cache.fork(0)
    saved, counter = pickle.dumps(cache), Interrupter()
    counter.run(ACTIONS[name], cache)
    last_passes = {place: number for number, place in enumerate(counter.places, 1)}
    assert len(last_passes) > 40
    for number in range(1, len(counter.places) + 1) if EVERY_PASS else last_passes.values():
        cache = pickle.loads(saved)
        interrupt = Interrupter(number).run(ACTIONS[name], cache)
        if interrupt:
            check_recovery(cache, name)


def check_recovery(cache, name):
    assert_blocks_are_conserved(cache)
    with pytest.raises(SlotError):
        cache.length(3)  # its number never reached the caller
    if name == "step":
        assert (cache.length(0), cache.length(1)) in ((len(FIRST), 0), (22, len(SECOND)))
    for slot, tokens in enumerate(([*FIRST, 1, 2, 3, 4, 5, 6], [*SECOND, 1], [*FIRST, 7])):
        try:
            cache.rewind(slot, 0)
        except SlotError as error:
            is_spoilt = "failed" in str(error)
            assert name in (("step", "failing step", "update") if is_spoilt else ("retire",))
            if not is_spoilt:
                continue
        else:
            length = cache.length(slot)
            assert_cold(cache, slot, fingerprints(tokens[:length]))
            if slot == 2:  # other tokens than before, which would show in a block still shared
                tokens = [*tokens[:length], 8]
            run_step(cache, {slot: fingerprints(tokens)})
        cache.retire(slot)
    for prompt in ([*FIRST, 1], [*SYSTEM, 9]):
        slot, cached = cache.admit(prompt)
        assert_cold(cache, slot, fingerprints(prompt[:cached]))
        cache.retire(slot)
    assert not assert_blocks_are_conserved(cache)
    slots = range(cache.config.max_seqs)
    assert [cache.admit()[0] for _ in slots] == list(slots)


def test_an_interrupt_while_continuous_layers_deepen():
    for number in itertools.count(1):
        cache = make(FULL, paged=None, max_tokens_per_seq=256, kv_dtype="float32")
        slot, _ = prefill(cache, FIRST)
        interrupter = Interrupter(number)
        interrupter.run(lambda cache: run_step(cache, {0: fingerprints(FIRST * 7)}), cache)
        run_step(cache, {slot: fingerprints(FIRST * 8)})
        assert_cold(cache, slot, fingerprints(FIRST * 8))
        if len(interrupter.places) < number:
            break


def test_a_step_also_works_without_a_with_statement():
    cache = make(FULL)
    slot, _ = cache.admit()
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(cache.step({slot: 2}))[0].layer == 0
    step = cache.step({slot: 3})
    assert hasattr(step, "__exit__")
    step.__enter__()
    assert hasattr(step, "__exit__") and step[0].layer == 0
    step.__exit__(None, None, None)
    assert cache.length(slot) == 5
