"""What transformers sees of our cache: one layer, inside an ordinary `DynamicCache`.

Filling the caller's own cache object keeps `generate`, and code that passes one cache to every
call, working unchanged.
"""

import weakref
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from nkilib.errors import ConfigError
from nkilib.integrations.hf.slots import Row, Slots


class Past(CacheLayerMixin):
    """A batch's slots, for all layers at once. They are retired when it is reset or dropped.

    Attributes:
        rows: Empty until the first tokens arrive.
        mask: [batch, columns], true where a column held a real token. Padding is not stored.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots
        self.rows: list[Row] = []
        self.mask = np.zeros((0, 0), bool)
        weakref.finalize(self, slots.abandon, self.rows)

    @staticmethod
    def inside(holder: Any, slots: Slots) -> "Past":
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

    @property
    def is_croppable(self) -> bool:
        return not any(spec.window for spec in self.slots.cache.specs)

    def get_seq_length(self, *_: Any) -> int:
        return self.mask.shape[1]

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # its name in transformers 4

    def reset(self) -> None:
        self.slots.abandon(self.rows)
        self.mask = np.zeros((0, 0), bool)

    def crop(self, amount: int) -> None:
        """Drop `-amount` columns; or keep `amount`, which is how transformers 4 asks."""
        kept = self.mask[:, : amount or None]
        if kept.shape == self.mask.shape:
            return
        if not self.is_croppable:
            raise ConfigError(
                "cropping the cache, as assisted generation and prompt lookup do, needs tokens "
                "that a sliding window has dropped; generate without them"
            )
        for row, dropped in zip(self.rows, self.mask[:, kept.shape[1] :], strict=True):
            self.slots.rewind(row, int(dropped.sum()))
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
        copy = Past(self.slots)
        copy.rows.extend(map(self.slots.fork, self.rows))
        copy.mask = self.mask
        return copy

    def _refuse_stock_attention(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "the cache was filled by the kernels, and transformers' own attention cannot read it; "
            "run the prompt again without it"
        )

    update = lazy_initialization = get_mask_sizes = _refuse_stock_attention
