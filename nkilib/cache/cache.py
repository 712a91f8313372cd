"""The cache's verbs. Each checks everything first, so a refused call changes nothing."""

from collections import abc
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from nkilib.cache.addressing import Ring
from nkilib.cache.errors import (
    LengthError,
    PoolExhaustedError,
    SlotError,
    SpecError,
    WindowError,
    is_integer,
    whole_number,
)
from nkilib.cache.pool import BlockUsage
from nkilib.cache.prefix import PrefixCache
from nkilib.cache.rows import resolve_rows
from nkilib.cache.sequence import Sequence, as_token_ids, root_key
from nkilib.cache.spec import KVCacheConfig, KVLayerSpec
from nkilib.cache.step import Step
from nkilib.cache.storage import StateView, Storage, Stored
from nkilib.cache.tensors import on_host, require_floats


class KVCache:
    """The K, V and states of up to `max_seqs` sequences, for every layer. Not thread-safe."""

    def __init__(self, config: KVCacheConfig, specs: abc.Sequence[KVLayerSpec]) -> None:
        self._storage = storage = Storage(config, resolve_rows(config, specs))
        self.config = config
        self.specs = tuple(specs)
        self._prefixes = PrefixCache.of(storage)
        self._sequences: dict[int, Sequence] = {}
        self._filled: dict[int, dict[int, int]] = {}  # slot: {cross layer: encoder length}
        self._stepping: dict[int, int] = {}  # slot: its length once the open step ends
        self._step: Step | None = None
        self._is_cross_only = not storage.appended and not storage.states

    @classmethod
    def make(cls, config: KVCacheConfig, specs: abc.Sequence[KVLayerSpec]) -> "KVCache":
        """Check `specs`, one per layer, and allocate their rows."""
        return cls(config, specs)

    def admit(
        self, token_ids: Any = (), *, salt: str | bytes | int | None = None
    ) -> tuple[int, int]:
        """Take a slot for a prompt. Returns it, and how many leading tokens are already cached.

        At least one token is left to compute. Without ids, nothing is looked up or shared. Only
        sequences of equal `salt` share anything: pass the adapter's or the tenant's name.
        """
        self._require_sequences("admit")
        ids, root = as_token_ids(token_ids), root_key(salt)
        self._storage.check_length(len(ids))
        slot = self._free_slot()
        for slab in self._storage.slabs:
            slab[slot] = 0
        self._sequences[slot] = sequence = Sequence(slot, ids, root)
        if self._prefixes:
            self._prefixes.restore(sequence)
        return slot, sequence.length

    def fork(self, slot: int) -> int:
        """Take a slot for a copy of a sequence, which can then continue differently."""
        self._require_sequences("fork")
        source, copy = self._idle(self._usable(slot)), self._free_slot()
        self._require_level(source)
        self._storage.copy(source.slot, copy, source.length)
        self._sequences[copy] = sequence = replace(deepcopy(source), slot=copy)
        sequence.forget_from(source.length, self._key_block)
        if source.slot in self._filled:
            self._filled[copy] = dict(self._filled[source.slot])
        return copy

    def grow(self, max_seqs: int | None = None, num_blocks: int | None = None) -> None:
        """Raise either limit, keeping every sequence. The tensors that it enlarges move."""
        self._require_no_step()
        config, pages = self.config, self._storage.pages
        if max_seqs is not None:
            config = replace(config, max_seqs=whole_number("max_seqs", max_seqs, config.max_seqs))
        if num_blocks is not None:
            if not (pages and config.paged):
                raise SpecError("num_blocks", "is given, but no paged row has full attention")
            blocks = whole_number("num_blocks", num_blocks, pages.num_blocks)
            config = replace(config, paged=replace(config.paged, num_blocks=blocks))
        self._storage.enlarge(config)
        self.config = config

    def retire(self, slot: int, token_ids: Any = None) -> None:
        """Free a slot, and keep what a later prompt could resume from.

        `token_ids` is the whole sequence, prompt and generated tokens. Without it the cache knows
        only the prompt, which a window may have left behind.
        """
        self._require_sequences("retire")
        sequence = self._idle(self._admitted(slot))
        if token_ids is not None:
            ids, known = as_token_ids(token_ids), sequence.token_ids[: sequence.length]
            if not np.array_equal(ids[: len(known)], known):
                problem = f"does not begin with slot {slot}'s prompt; pass the whole sequence"
                raise SpecError("token_ids", problem)
            sequence.forget_from(len(known), self._key_block)
            sequence.token_ids = ids
        if self._prefixes and not sequence.is_spoilt:
            self._prefixes.publish(sequence)
            self._prefixes.keep_tail(sequence)
        self._storage.release(sequence.slot, 0)
        self._filled.pop(sequence.slot, None)
        del self._sequences[sequence.slot]

    def step(self, counts: abc.Mapping[int, int]) -> Step:
        """Append `counts[slot]` tokens to each slot, in a `with` block that runs every layer once.

        If the block raises, the tokens are taken back. A slot whose window or state may have
        been overwritten by then must be retired and admitted again.
        """
        self._require_sequences("step")
        if not isinstance(counts, abc.Mapping) or not counts:
            raise SpecError("counts", f"is {counts!r}; pass {{slot: new tokens}} for 1 or more")
        checked = {self._admitted(s).slot: whole_number("count", n, 1) for s, n in counts.items()}
        step = Step(self._storage, checked, self._begin, self._end)
        self._lengths_after(step)
        return step

    def _lengths_after(self, step: Step) -> dict[int, int]:
        self._require_no_step()
        lengths = {}
        for slot, count in zip(step.slots, step.counts, strict=True):
            sequence = self._usable(slot)
            self._require_level(sequence)
            lengths[slot] = sequence.length + count
        self._storage.check_room(lengths)
        return lengths

    def _begin(self, step: Step) -> list[int]:
        lengths = self._lengths_after(step)  # again: the cache may have changed since `step()`
        self._storage.make_room(lengths)
        self._stepping, self._step = lengths, step
        return [self._sequences[slot].length for slot in lengths]

    def _end(self, step: Step, succeeded: bool) -> None:
        lengths, self._stepping, self._step = self._stepping, {}, None
        for slot, length in lengths.items():
            sequence = self._sequences[slot]
            sequence.ahead.clear()
            if succeeded:
                self._advance(sequence, length)
                continue
            self._storage.release(slot, sequence.length)
            self._storage.raise_floors(sequence, length)
            sequence.is_spoilt = bool(self._storage.slabs) or any(
                ring.may_overwrite(sequence.length, length) for ring in self._storage.rings
            )

    def _advance(self, sequence: Sequence, length: int) -> None:
        has_new_ids = sequence.length < len(sequence.token_ids)
        sequence.length = length
        if self._prefixes and has_new_ids:
            self._prefixes.publish(sequence)

    def rewind(self, slot: int, count: int) -> None:
        """Drop a slot's last `count` tokens, and whatever `update` gave to only some rows."""
        sequence = self._idle(self._usable(slot))
        length = sequence.length - whole_number("count", count, 0)
        if length < 0:
            raise LengthError("count", f"is {count}; slot {slot} has only {sequence.length} tokens")
        if length == sequence.longest:
            return
        if self._storage.states:
            problem = "is a state kind, which cannot go back; retire the slot and admit it again"
            raise SpecError("kind", problem, min(self._storage.states))
        for layer, stored in self._storage.tokens.items():
            ring = stored.addressing
            oldest = self._storage.oldest(sequence, ring, sequence.length_of(layer))
            floor = ring.shortest_length(oldest) if isinstance(ring, Ring) else 0
            if length < floor:
                problem = (
                    f"of {stored.row.window} has recycled what a rewind to {length} tokens needs; "
                    f"keep at least {floor}, raise max_rewind, or retire and admit it again"
                )
                raise WindowError("window", problem, layer)
        self._storage.truncate(sequence.slot, length)
        self._storage.raise_floors(sequence, sequence.longest)
        sequence.forget_from(length, self._key_block)
        sequence.length = length
        sequence.ahead.clear()

    def update(self, layer: int, slot: int, k: Any, v: Any) -> None:
        """Append K and V [tokens, kv_heads, dim] to one row, without a kernel.

        The slot's length advances once every attention row has the tokens. Inside a step, this
        writes the step's own tokens.
        """
        stored = self._storage.appended_row(layer)
        sequence = self._usable(slot)
        keys, values = _tokens_for(stored, layer, k, v)
        slot, start, window = sequence.slot, sequence.length_of(layer), stored.row.window
        stop = start + len(keys)
        if stored.row.is_paged and 0 < window < len(keys):
            problem = f"is {window}, but the update has {len(keys)} tokens; split it, or use step()"
            raise WindowError("window", problem, layer)
        if not self._stepping:
            self._storage.check_room({slot: stop}, layer)
            self._storage.make_room({slot: stop})
        elif stop > self._stepping.get(slot, 0):
            problem = f"would take slot {slot} to {stop} tokens; count them in the open step"
            raise LengthError("k", problem, layer)
        first = max(start, stored.addressing.first_kept(stop))
        stored.k.write(slot, first, keys[first - start :])
        stored.v.write(slot, first, values[first - start :])
        sequence.ahead[layer] = stop
        if not self._stepping and len(sequence.ahead) == len(self._storage.appended):
            self._advance(sequence, min(sequence.ahead.values()))
            sequence.ahead = {row: n for row, n in sequence.ahead.items() if n > sequence.length}

    def read(
        self, layer: int, slot: int, start: int | None = None, stop: int | None = None
    ) -> tuple[Any, Any]:
        """Copies of K and V [tokens, kv_heads, dim] at positions start:stop. FP8 gives float32.

        The default is the whole sequence, or its last `window` tokens.
        """
        stored = self._storage.token_row(layer)
        length, window = self.length(slot, layer), stored.row.window
        if stored.row.is_cross:
            if not length:
                raise SlotError("slot", f"{slot} has no encoder K and V; fill() it first", layer)
        elif layer not in self._usable(slot).ahead and self._is_being_recycled(layer, slot):
            problem = f"of {window} is being recycled by the open step; read before or after it"
            raise WindowError("window", problem, layer)
        default = max(0, length - window) if window else 0
        start = default if start is None else whole_number("start", start, 0, layer)
        stop = length if stop is None else whole_number("stop", stop, 0, layer)
        oldest = 0
        if window:
            oldest = self._storage.oldest(self._admitted(slot), stored.addressing, length)
        if min(start, stop) < oldest:
            problem = f"of {window} has recycled position {min(start, stop)}; read from {oldest} on"
            raise WindowError("window", problem, layer)
        if not start <= stop <= length:
            problem = f"is {start}:{stop}; it must lie within the slot's {length} tokens"
            raise LengthError("start:stop", problem, layer)
        return stored.k.read(int(slot), start, stop), stored.v.read(int(slot), start, stop)

    def fill(self, layer: int, slot: int, k: Any, v: Any) -> None:
        """Write an encoder's K and V [tokens, kv_heads, dim] to a cross-attention row, once."""
        stored = self._storage.token_row(layer)
        if not stored.row.is_cross:
            raise SpecError("kind", "is AttentionKV, which is appended; use update()", layer)
        slot = self._cross_slot(slot)
        keys, values = _tokens_for(stored, layer, k, v)
        self._storage.check_length(len(keys), layer)
        if self.length(slot, layer):
            problem = f"{slot} is already filled; clear() it before the next encoder pass"
            raise SlotError("slot", problem, layer)
        stored.k.write(slot, 0, keys)
        stored.v.write(slot, 0, values)
        self._filled.setdefault(slot, {})[layer] = len(keys)

    def clear(self, slot: int) -> None:
        """Forget a slot's encoder K and V in every cross-attention row."""
        if not self._storage.has_cross:
            raise SpecError("kind", "is CrossAttentionKV in no row; free a slot with retire()")
        self._filled.pop(self._cross_slot(slot), None)

    def length(self, slot: int, layer: int | None = None) -> int:
        """The tokens that a slot has taken, in all rows or in one. An open step does not count."""
        if layer is None:
            self._require_sequences("length without a layer")
            return self._admitted(slot).length
        stored = self._storage.tokens.get(self._storage.layer_index(layer))
        if stored and stored.row.is_cross:
            return self._filled.get(self._cross_slot(slot), {}).get(layer, 0)
        return self._admitted(slot).length_of(layer)

    def planes(self, layer: int) -> tuple[Any, Any]:
        """A row's K and V tensors themselves, laid out as `LAYOUT_VERSION` says."""
        stored = self._storage.token_row(layer)
        return stored.k.tensor, stored.v.tensor

    def state(self, layer: int) -> StateView:
        """A state row's slabs themselves."""
        if self._storage.layer_index(layer) not in self._storage.states:
            raise SpecError("kind", "holds K and V, not a state; use read() or planes()", layer)
        return self._storage.states[layer]

    def memory(self) -> dict[str, int]:
        """The bytes that each pool has allocated, by name."""
        pools = self._storage.memory()
        if self._prefixes and self._prefixes.nbytes:
            pools["snapshots"] = self._prefixes.nbytes
        return pools

    def blocks(self) -> dict[str, BlockUsage]:
        """The used, cached and free blocks of each paged pool, named as in `memory`."""
        lengths = [self._stepping.get(s.slot, s.longest) for s in self._sequences.values()]
        return self._storage.blocks(lengths)

    @property
    def _key_block(self) -> int:
        return self._prefixes.block_size if self._prefixes else 1

    def _is_being_recycled(self, layer: int, slot: int) -> bool:
        return self._step is not None and self._step._may_have_overwritten(layer, slot)

    def _require_sequences(self, verb: str) -> None:
        if self._is_cross_only:
            problem = f"is CrossAttentionKV, to which {verb} does not apply; use fill() and clear()"
            raise SpecError("kind", problem, 0)

    def _require_no_step(self) -> None:
        if self._stepping:
            raise SlotError("step", "is already open; leave its `with` block first")

    def _require_level(self, sequence: Sequence) -> None:
        if sequence.ahead:
            problem = f"{sequence.slot} has more tokens here than in other rows; update() those too"
            raise SlotError("slot", problem, min(sequence.ahead))

    def _free_slot(self) -> int:
        slots = self.config.max_seqs
        slot = next((slot for slot in range(slots) if slot not in self._sequences), None)
        if slot is None:
            problem = f"is {slots} and every slot is taken; retire a sequence or raise it"
            raise PoolExhaustedError("max_seqs", problem)
        return slot

    def _admitted(self, slot: Any) -> Sequence:
        if not is_integer(slot) or slot not in self._sequences:
            raise SlotError("slot", f"{slot!r} is unknown or retired; use one that admit() gave")
        return self._sequences[slot]

    def _usable(self, slot: Any) -> Sequence:
        sequence = self._admitted(slot)
        if sequence.is_spoilt:
            storage = self._storage
            problem = (
                f"{slot} was in a failed step that may have overwritten its window or state; "
                "retire it and admit it again"
            )
            layers = [*storage.states, *map(storage.first_layer, storage.rings)]
            raise SlotError("slot", problem, min(layers))
        return sequence

    def _idle(self, sequence: Sequence) -> Sequence:
        if sequence.slot in self._stepping:
            raise SlotError("slot", f"{sequence.slot} is in a step; leave its `with` block first")
        return sequence

    def _cross_slot(self, slot: Any) -> int:
        """A cache of cross-attention rows alone borrows the slot numbers of its decoder's."""
        if not self._is_cross_only:
            return self._admitted(slot).slot
        if not is_integer(slot) or not 0 <= slot < self.config.max_seqs:
            raise SlotError("slot", f"is {slot!r}; use 0 to {self.config.max_seqs - 1}")
        return int(slot)


def _tokens_for(stored: Stored, layer: int, k: Any, v: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check K and V against a row's geometry, and bring them to the host."""
    for name, given, plane in (("k", k, stored.k), ("v", v, stored.v)):
        require_floats(name, given, layer)
        if tuple(given.shape[1:]) != plane.token or not 0 < len(given) == len(k):
            problem = (
                f"has shape {tuple(given.shape)}; it must be [tokens, {plane.token[0]}, "
                f"{plane.token[1]}], with the same 1 or more tokens in k and v"
            )
            raise SpecError(name, problem, layer)
    return on_host(k), on_host(v)
