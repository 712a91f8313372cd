"""What transformers sees of our cache: one layer, inside an ordinary `DynamicCache`.

Filling the caller's own cache object keeps `generate`, and code that passes one cache to every
call, working unchanged.
"""

import copy
import weakref
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from nkilib.cache import WindowError
from nkilib.errors import ConfigError
from nkilib.integrations.hf.slots import BatchRow, BatchSlots


class Past(CacheLayerMixin):
    """A batch's slots, for all layers at once. They are retired when it is reset or dropped.

    Attributes:
        rows: Empty until the first tokens arrive.
        mask: [batch, columns], true where a column held a real token. Padding is not stored.
        skipped: The layers that lack some tokens, as after an early exit.
        is_resumed: All that it holds came from a prefix hit.
    """

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    def __init__(self, slots: BatchSlots) -> None:
        super().__init__()
        self.slots = slots
        self.rows: list[BatchRow] = []
        self.mask = np.zeros((0, 0), bool)
        self.skipped: frozenset[int] = frozenset()
        self.is_resumed = False
        weakref.finalize(self, slots.abandon, self.rows)

    @staticmethod
    def inside(holder: Any, slots: BatchSlots) -> "Past":
        """The one that a transformers cache holds, or a new one if that is empty or None."""
        if holder is None:
            return Past(slots)
        if type(holder) is not DynamicCache or getattr(holder, "offloading", False):
            raise ConfigError(
                f"the cache is a static, quantized or offloaded one ({type(holder).__name__}), and "
                "the kernels keep their own; pass none, and leave cache_implementation unset"
            )
        past = holder.layers[0] if holder.layers else None
        if isinstance(past, Past) and past.slots is slots:
            return past
        if holder.get_seq_length():
            raise ConfigError(
                "the cache was filled by another model, or before this call of use_nki_attention; "
                "run the prompt again without it"
            )
        return Past(slots)

    def put_in(self, holder: Any) -> Any:
        holder.layers = [self]
        return holder

    def continue_with(self, salt: bytes | None) -> None:
        """Before a call: a row of another salt must not publish its prompt under the old one."""
        for index, row in enumerate(self.rows):
            length = self.slots.cache.length(row.slot)
            if row.salt == salt:
                continue
            if self.is_resumed and length:
                raise ConfigError(
                    "the model or its RoPE frequencies are not those for which resume() found the "
                    "prefix; call resume() again, and pass the rest of the prompt in one call"
                )
            if length == 0 or len(row.ids) > length:
                self.rows[index] = self.slots.fork(row) if length else self.slots.admit([], salt)
                self.slots.abandon([row])

    def get_seq_length(self, *_: Any) -> int:
        return self.mask.shape[1]

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # its name in transformers 4

    def reset(self) -> None:
        self.slots.abandon(self.rows)
        self.mask = np.zeros((0, 0), bool)
        self.skipped, self.is_resumed = frozenset(), False

    def crop(self, amount: int) -> None:
        """Drop `-amount` columns; or keep `amount`, which is how transformers 4 asks."""
        kept = self.mask[:, : amount or None]
        if kept.shape == self.mask.shape:
            return
        counts = self.mask[:, kept.shape[1] :].sum(axis=1).tolist()
        # A window may refuse a later row, so a batch is cropped as a copy.
        needs_copy = len(self.rows) > 1 and any(spec.window for spec in self.slots.cache.specs)
        cropped = copy.deepcopy(self) if needs_copy else self
        try:
            for row, count in zip(cropped.rows, counts, strict=True):
                self.slots.rewind(row, count)
            self.rows[:], cropped.rows[:] = list(cropped.rows), list(self.rows)
        except WindowError as error:
            raise ConfigError(
                f"cropping {max(counts)} tokens needs some that a sliding window has dropped; "
                f"max_rewind is {self.slots.cache.config.max_rewind}, so pass a larger one to "
                "use_nki_attention, or draft fewer tokens"
            ) from error
        finally:
            if needs_copy:
                cropped.reset()
        self.mask = kept

    def batch_select_indices(self, indices: Any) -> None:
        if not self.rows:
            return
        chosen = torch.arange(len(self.rows))[torch.as_tensor(indices).cpu()].tolist()
        self.slots.abandon([row for index, row in enumerate(self.rows) if index not in chosen])
        self.rows[:] = [
            self.slots.fork(self.rows[index]) if index in chosen[:place] else self.rows[index]
            for place, index in enumerate(chosen)
        ]
        self.mask = self.mask[chosen]

    reorder_cache = batch_select_indices  # what beam search calls

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows)).repeat_interleave(repeats))

    def __deepcopy__(self, _: Any) -> "Past":
        other = Past(self.slots)
        other.rows.extend(map(self.slots.fork, self.rows))
        other.mask, other.skipped, other.is_resumed = self.mask, self.skipped, self.is_resumed
        return other

    def _refuse_stock_attention(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "the cache was filled by the kernels, and transformers' own attention cannot read it; "
            "run the prompt again without it"
        )

    update = lazy_initialization = get_mask_sizes = _refuse_stock_attention
