"""The cache's methods. Each checks everything first, so a refused call changes nothing."""

from collections import abc
from dataclasses import replace
from typing import Any

import numpy as np

from nkilib._host.checks import is_integer
from nkilib._host.devices import on_host
from nkilib._host.window import first_visible
from nkilib.cache.errors import (
    LengthError,
    SlotError,
    SpecError,
    WindowError,
    require_floats,
    whole_number,
)
from nkilib.cache.manager import Manager
from nkilib.cache.pool import BlockUsage
from nkilib.cache.resolve import resolve_layers
from nkilib.cache.sequence import Sequence, as_token_ids, root_key
from nkilib.cache.spec import KVCacheConfig, KVLayerSpec
from nkilib.cache.step import Step
from nkilib.cache.storage import CacheStorage, StateView, Stored


class KVCache:
    """The K, V and states of up to `max_seqs` sequences, for every layer. Not thread-safe."""

    def __init__(self, config: KVCacheConfig, specs: abc.Sequence[KVLayerSpec]) -> None:
        self._storage = CacheStorage(config, resolve_layers(config, specs))
        self.specs = tuple(specs)
        self._manager = Manager(self._storage)
        self._slots = self._manager.slots

    @classmethod
    def make(cls, config: KVCacheConfig, specs: abc.Sequence[KVLayerSpec]) -> "KVCache":
        """Check `specs`, one per layer, and allocate their tensors."""
        return cls(config, specs)

    @property
    def config(self) -> KVCacheConfig:
        """As given, with the limits that `grow` has raised."""
        return self._storage.config

    def admit(
        self, token_ids: Any = (), *, salt: str | bytes | int | None = None
    ) -> tuple[int, int]:
        """Take a slot for a prompt. Returns it, and how many leading tokens are already cached.

        At least one token is left to compute. Without ids, nothing is looked up or shared. Only
        sequences of equal `salt` share anything: pass the adapter's or the tenant's name.
        """
        self._manager.recover()
        self._require_sequences("admit")
        ids, root = as_token_ids(token_ids), root_key(salt)
        self._storage.check_length(len(ids))
        sequence = Sequence(self._slots.next_free(), ids, root)
        try:
            self._manager.admit(sequence)
            return sequence.slot, sequence.length
        except BaseException:
            self._manager.abandon(sequence.slot)
            raise

    def fork(self, slot: int) -> int:
        """Take a slot for a copy of a sequence, which can then continue differently."""
        self._manager.recover()
        self._require_sequences("fork")
        source, copy = self._slots.require_idle(self._slots.usable(slot)), self._slots.next_free()
        self._slots.level(slot)
        if copy in self._slots.borrowed:
            self._slots.require_no_step()
        self._storage.check_copy(source.length)
        try:
            self._manager.fork(source, copy)
            return copy
        except BaseException:
            self._manager.abandon(copy)
            raise

    def grow(self, max_seqs: int | None = None, num_blocks: int | None = None) -> None:
        """Raise either limit, keeping every sequence. The tensors that it enlarges move."""
        self._manager.recover()
        self._slots.require_no_step()
        config, pages = self.config, self._storage.pages
        if max_seqs is not None:
            config = replace(config, max_seqs=whole_number("max_seqs", max_seqs, config.max_seqs))
        if num_blocks is not None:
            if not (pages and config.paged):
                raise SpecError("num_blocks", "is given, but no paged layer has full attention")
            blocks = whole_number("num_blocks", num_blocks, pages.num_blocks)
            config = replace(config, paged=replace(config.paged, num_blocks=blocks))
        self._manager.grow(config)

    def retire(self, slot: int, token_ids: Any = None) -> None:
        """Free a slot, and keep what a later prompt could resume from.

        `token_ids` is the whole sequence, prompt and generated tokens. Without it the cache knows
        only the prompt.
        """
        self._manager.recover()
        self._require_sequences("retire")
        sequence, ids = self._slots.require_idle(self._slots.admitted(slot)), None
        if token_ids is not None:
            ids, known = as_token_ids(token_ids), sequence.token_ids[: sequence.length]
            if not np.array_equal(ids[: len(known)], known):
                problem = f"does not begin with slot {slot}'s prompt; pass the whole sequence"
                raise SpecError("token_ids", problem)
        self._manager.retire(sequence, ids)

    def step(self, counts: abc.Mapping[int, int]) -> Step:
        """Append `counts[slot]` tokens to each slot, in a `with` block that runs every layer once.

        If the block raises, the tokens are taken back. A slot whose window or state may have
        been overwritten by then must be retired and admitted again.
        """
        self._manager.recover()
        self._require_sequences("step")
        if not isinstance(counts, abc.Mapping) or not counts:
            raise SpecError("counts", f"is {counts!r}; pass {{slot: new tokens}} for 1 or more")
        admitted = self._slots.admitted
        checked = {admitted(s).slot: whole_number("count", n, 1) for s, n in counts.items()}
        step = Step(self._manager, checked)
        self._manager.lengths_after(step)
        return step

    def checkpoints(self, slot: int) -> list[int]:
        """The lengths, still ahead in its prompt, at which a slot's snapshots are to be taken.

        A state layer can be saved only where a step ends, so end its steps at these.
        """
        self._manager.recover()
        sequence = self._slots.admitted(slot)
        return [length for length in sequence.pending if length > sequence.length]

    def rewind(self, slot: int, count: int) -> None:
        """Drop a slot's last `count` tokens, and whatever `update` gave to only some layers."""
        self._manager.recover()
        sequence = self._slots.require_idle(self._slots.usable(slot))
        length = sequence.length - whole_number("count", count, 0)
        if length < 0:
            raise LengthError("count", f"is {count}; slot {slot} has only {sequence.length} tokens")
        if length == sequence.longest:
            return
        if self._storage.states:
            problem = "is a state kind, which cannot go back; retire the slot and admit it again"
            raise SpecError("kind", problem, min(self._storage.states))
        for layer, ring in sorted(self._storage.windows.items()):
            floor = ring.shortest_length(sequence.oldest(ring, sequence.length_of(layer)))
            if length < floor:
                problem = (
                    f"of {ring.window} has recycled what a rewind to {length} tokens needs; "
                    f"keep at least {floor}, raise max_rewind, or retire and admit it again"
                )
                raise WindowError("window", problem, layer)
        self._storage.check_truncate(sequence.slot, length)
        self._manager.rewind(sequence, length)

    def update(self, layer: int, slot: int, k: Any, v: Any) -> None:
        """Append K and V [tokens, kv_heads, dim] to one layer, without a kernel.

        The slot's length advances once every attention layer has the tokens. Inside a step, this
        writes the step's own tokens.
        """
        self._manager.recover()
        stored = self._storage.appended_layer(layer)
        sequence = self._slots.usable(slot)
        keys, values = _tokens_for(stored, layer, k, v)
        stop, window = sequence.length_of(layer) + len(keys), stored.spec.window
        if stored.spec.is_paged and 0 < window < len(keys):
            problem = f"is {window}, but the update has {len(keys)} tokens; split it, or use step()"
            raise WindowError("window", problem, layer)
        if not self._slots.stepping:
            self._storage.check_room({sequence.slot: stop}, layer)
        elif stop > self._slots.stepping.get(slot, 0):
            problem = f"would take slot {slot} to {stop} tokens; count them in the open step"
            raise LengthError("k", problem, layer)
        self._manager.append(sequence, int(layer), keys, values)

    def read(
        self, layer: int, slot: int, start: int | None = None, stop: int | None = None
    ) -> tuple[Any, Any]:
        """Copies of K and V [tokens, kv_heads, dim] at positions start:stop. FP8 gives float32.

        The default is the whole sequence, or its last `window` tokens.
        """
        self._manager.recover()
        stored = self._storage.token_layer(layer)
        length, window, oldest = self.length(slot, layer), stored.spec.window, 0
        if stored.spec.is_cross:
            if not length:
                raise SlotError("slot", f"{slot} has no encoder K and V; fill() it first", layer)
        else:
            sequence, step = self._slots.usable(slot), self._manager.step
            oldest = sequence.oldest(stored.addressing, length)
            if step is not None and layer not in sequence.ahead:
                oldest = max(oldest, step._first_intact(layer, slot))
                if oldest > stored.addressing.first_seen(length):
                    problem = f"of {window} is being recycled by the open step; read after it"
                    raise WindowError("window", problem, layer)
        default = first_visible(length - 1, window)
        start = default if start is None else whole_number("start", start, 0, layer)
        stop = length if stop is None else whole_number("stop", stop, 0, layer)
        if min(start, stop) < oldest:
            problem = f"of {window} has recycled position {min(start, stop)}; read from {oldest} on"
            raise WindowError("window", problem, layer)
        if not start <= stop <= length:
            problem = f"is {start}:{stop}; it must lie within the slot's {length} tokens"
            raise LengthError("start:stop", problem, layer)
        return stored.k.read(int(slot), start, stop), stored.v.read(int(slot), start, stop)

    def fill(self, layer: int, slot: int, k: Any, v: Any) -> None:
        """Write an encoder's K and V [tokens, kv_heads, dim] to a cross-attention layer, once."""
        self._manager.recover()
        stored = self._storage.token_layer(layer)
        if not stored.spec.is_cross:
            raise SpecError("kind", "is AttentionKV, which is appended; use update()", layer)
        slot = self._cross_slot(slot)
        keys, values = _tokens_for(stored, layer, k, v)
        self._storage.check_length(len(keys), layer)
        if self.length(slot, layer):
            problem = f"{slot} is already filled; clear() it before the next encoder pass"
            raise SlotError("slot", problem, layer)
        self._storage.write(layer, slot, 0, keys, values)
        self._slots.filled.setdefault(slot, {})[layer] = len(keys)

    def clear(self, slot: int) -> None:
        """Forget a slot's encoder K and V in every cross-attention layer."""
        self._manager.recover()
        if not self._storage.has_cross:
            raise SpecError("kind", "is CrossAttentionKV in no layer; free a slot with retire()")
        self._slots.filled.pop(self._cross_slot(slot), None)

    def length(self, slot: int, layer: int | None = None) -> int:
        """The tokens that a slot has, in all layers or in one. An open step does not count."""
        self._manager.recover()
        if layer is None:
            self._require_sequences("length without a layer")
            return self._slots.admitted(slot).length
        stored = self._storage.tokens.get(self._storage.layer_index(layer))
        if stored and stored.spec.is_cross:
            return self._slots.filled.get(self._cross_slot(slot), {}).get(layer, 0)
        return self._slots.admitted(slot).length_of(layer)

    def planes(self, layer: int) -> tuple[Any, Any]:
        """A layer's K and V tensors themselves, laid out as `LAYOUT_VERSION` says."""
        self._manager.recover()
        stored = self._storage.token_layer(layer)
        return stored.k.tensor, stored.v.tensor

    def state(self, layer: int) -> StateView:
        """A state layer's slabs themselves. Inside a step, this is `step[layer]`."""
        self._manager.recover()
        if self._storage.layer_index(layer) not in self._storage.states:
            raise SpecError("kind", "holds K and V, not a state; use read() or planes()", layer)
        step = self._manager.step
        return self._storage.states[layer] if step is None else step[layer]

    def memory(self) -> dict[str, int]:
        """The bytes that each pool has allocated, by name."""
        self._manager.recover()
        pools, prefixes = self._storage.memory(), self._manager.prefixes
        if prefixes and (nbytes := prefixes.snapshots.nbytes):
            pools["snapshots"] = nbytes
        return pools

    def blocks(self) -> dict[str, BlockUsage]:
        """The used, cached and free blocks of each paged pool, named as in `memory`."""
        self._manager.recover()
        return self._storage.blocks(list(self._slots.lengths().values()))

    def _require_sequences(self, call: str) -> None:
        if self._storage.is_cross_only:
            problem = f"is CrossAttentionKV, to which {call} does not apply; use fill() and clear()"
            raise SpecError("kind", problem, 0)

    def _cross_slot(self, slot: Any) -> int:
        """A cache of cross-attention layers alone borrows the slot numbers of its decoder's."""
        if not self._storage.is_cross_only:
            return self._slots.admitted(slot).slot
        if not is_integer(slot) or not 0 <= slot < self.config.max_seqs:
            raise SlotError("slot", f"is {slot!r}; use 0 to {self.config.max_seqs - 1}")
        return int(slot)


def _tokens_for(stored: Stored, layer: int, k: Any, v: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check K and V against a layer's geometry, and bring them to the host."""
    for name, given, plane in (("k", k, stored.k), ("v", v, stored.v)):
        require_floats(name, given, layer)
        if tuple(given.shape[1:]) != plane.token or not 0 < len(given) == len(k):
            problem = (
                f"has shape {tuple(given.shape)}; it must be [tokens, {plane.token[0]}, "
                f"{plane.token[1]}], with the same 1 or more tokens in k and v"
            )
            raise SpecError(name, problem, layer)
    return on_host(k), on_host(v)
