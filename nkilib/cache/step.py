"""One forward pass over some sequences: planned once, then read by every layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nkilib.cache.addressing import Addressing, Appends, Ring, blocks_for, context_bucket
from nkilib.cache.errors import SlotError, SpecError
from nkilib.cache.storage import Storage


class Piece(NamedTuple):
    """New tokens start:stop of the step's sequence number `row`."""

    row: int
    start: int
    stop: int


@dataclass(eq=False, slots=True)  # not frozen: that would double the cost of making one per layer
class LayerView:
    """The cache's share of one layer's kernel arguments. Rows follow the order of the step."""

    k_cache: Any  # the plane itself, not a copy
    v_cache: Any
    block_tables: Any  # [sequences, width] int32; like rows share one object
    prior_tokens: Any  # [sequences, 1] int32
    k_scale: Any  # [1, 1] float32, or None without FP8
    v_scale: Any
    block_size: int
    window: int  # the kernels' `sliding_window`
    layer: int
    step: "Step" = field(repr=False)


class Step:
    """What `KVCache.step` returns. Inside its `with` block, `step[i]` serves layer i.

    Attributes:
        slots: The sequences, in the order given.
        counts: The new tokens of each.
        priors: The tokens that each had when the step began.
    """

    def __init__(
        self,
        storage: Storage,
        counts: dict[int, int],
        begin: Callable[["Step"], list[int]],
        end: Callable[["Step", bool], None],
    ) -> None:
        self.slots = tuple(counts)
        self.counts = tuple(counts.values())
        self.priors: tuple[int, ...] = ()
        self._storage = storage
        self._begin = begin
        self._end = end
        self._is_open = False
        self._served: set[int] = set()
        self._tables: dict[Any, tuple[Any, Any]] = {}

    def __enter__(self) -> "Step":
        if self.priors:
            raise SlotError("step", "has been entered before; call cache.step() again")
        self.priors = tuple(self._begin(self))
        self._is_open = True
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._is_open = False
        self._end(self, error_type is None)

    def __len__(self) -> int:
        return self._storage.layers

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, layer: int) -> Any:
        """A `LayerView` for an attention row, and a `StateView` for a state row."""
        self._require_open()
        if state := self._storage.states.get(self._storage.layer_index(layer)):
            return state
        stored = self._storage.appended_row(layer)
        addressing, k, v = stored.addressing, stored.k, stored.v
        if addressing not in self._tables:
            self._tables[addressing] = self._whole_tables(addressing)
        tables, priors = self._tables[addressing]
        self._served.add(layer)
        size, window = addressing.block_size, stored.row.window
        return LayerView(
            k.tensor, v.tensor, tables, priors, k.scale, v.scale, size, window, layer, self
        )

    @property
    def positions(self) -> np.ndarray:
        """The position of every new token, one sequence after another: what RoPE needs."""
        self._require_open()
        spans = zip(self.priors, self.counts, strict=True)
        return np.concatenate([np.arange(prior, prior + count) for prior, count in spans])

    def launch_tables(
        self, layer: int, pieces: tuple[Piece, ...], batch: int, tokens: int
    ) -> tuple[Any, Any]:
        """`block_tables` and `prior_tokens` for part of the step, padded to [batch, tokens].

        Each piece is (row, start, stop), and a row's pieces must be launched in order. Rows past
        the pieces are idle. A window's tables count from its oldest block, so that their width
        does not grow with the context.
        """
        self._require_open()
        addressing = self._storage.appended_row(layer).addressing
        key = (addressing, tuple(pieces), batch, tokens)
        if key not in self._tables:
            self._check_pieces(pieces, batch, tokens)
            rows, starts, stops = np.array(pieces).T
            before = np.array(self.priors)[rows]
            origins = addressing.first_seen(before + starts)
            appends = Appends(np.array(self.slots)[rows], before + starts, before + stops, origins)
            span = addressing.span(int((appends.starts - origins).max()), tokens)
            self._tables[key] = self._arguments(addressing, appends, batch, span)
        return self._tables[key]

    def _may_have_overwritten(self, layer: int, slot: int) -> bool:
        """Whether a kernel that was given `step[layer]` could have reused the slot's window."""
        ring = self._storage.tokens[layer].addressing
        if layer not in self._served or slot not in self.slots:
            return False
        row = self.slots.index(slot)
        start, stop = self.priors[row], self.priors[row] + self.counts[row]
        return isinstance(ring, Ring) and ring.may_overwrite(start, stop)

    def _check_pieces(self, pieces: tuple[Piece, ...], batch: int, tokens: int) -> None:
        fit = all(
            0 <= row < len(self.counts)
            and 0 <= start < stop <= min(self.counts[row], start + tokens)
            for row, start, stop in pieces
        )
        if not fit or not 0 < len(pieces) == len({piece[0] for piece in pieces}) <= batch:
            problem = (
                f"is {pieces}; give 1 to {batch} pieces of different rows, each of 1 to {tokens} "
                f"tokens within the step's counts, {self.counts}"
            )
            raise SpecError("pieces", problem)

    def _whole_tables(self, addressing: Addressing) -> tuple[Any, Any]:
        starts = np.array(self.priors)
        appends = Appends(np.array(self.slots), starts, starts + self.counts, starts * 0)
        span = max(self.priors) + max(self.counts)
        if addressing not in self._storage.strips:  # their depth is a bucket already
            span = context_bucket(span)
        return self._arguments(addressing, appends, len(starts), span)

    def _arguments(
        self, addressing: Addressing, appends: Appends, batch: int, span: int
    ) -> tuple[Any, Any]:
        tables = addressing.tables(appends, blocks_for(span, addressing.block_size))
        priors = (appends.starts - appends.origins).astype(np.int32)[:, None]
        if idle := batch - len(tables):
            tables = np.pad(tables, ((0, idle), (0, 0)), constant_values=-1)
            priors = np.pad(priors, ((0, idle), (0, 0)))
        return self._storage.place.put(tables), self._storage.place.put(priors)

    def _require_open(self) -> None:
        if not self._is_open:
            raise SlotError("step", "is not open; use it inside `with cache.step(...) as step`")
