"""One forward call's tokens: which are real, and whether the kernels would treat them as stock."""

from typing import Any

import numpy as np
import torch

from nkilib._host.window import first_visible
from nkilib.errors import ConfigError
from nkilib.integrations.hf.past import Past
from nkilib.integrations.hf.slots import BatchRow


class Feed:
    """The new columns of a batch. Making one checks them, and changes nothing.

    Attributes:
        mask: [batch, earlier and new columns], true for real tokens.
        is_real: Its new columns.
    """

    def __init__(self, past: Past, arguments: dict[str, Any]) -> None:
        ids: Any = arguments.get("input_ids")
        embeddings = arguments.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            raise ConfigError("pass exactly one of input_ids and inputs_embeds")
        shape = tuple(ids.shape if embeddings is None else embeddings.shape[:-1])
        if len(shape) != 2 or 0 in shape:
            raise ConfigError(f"the input's [batch, tokens] is {shape}; pass 1 or more of each")
        if past.rows and len(past.rows) != shape[0]:
            raise ConfigError(
                f"the input has {shape[0]} sequences and the cache {len(past.rows)}; pass the "
                "same batch, or use the cache's batch_repeat_interleave or batch_select_indices"
            )
        self._past = past
        self._ids = None if ids is None else ids.cpu().numpy()
        self.mask = _whole_mask(arguments.get("attention_mask"), past.mask, shape)
        self.is_real = self.mask[:, -shape[1] :]
        self._priors = self.mask[:, : -shape[1]].sum(axis=1).tolist()
        positions = arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(past.get_seq_length(), self.mask.shape[1])[None]
        if tuple(positions.shape) not in (shape, (1, shape[1])):
            raise ConfigError(
                f"position_ids has shape {tuple(positions.shape)}; pass one for each new token, "
                f"in shape {shape}"
            )
        self._positions = positions.cpu().expand(shape).numpy()
        for index, row in enumerate(past.rows):
            if not past.slots.holds(row, self._priors[index]):
                raise ConfigError(
                    "the cache was left half changed by an interrupted call; run the prompt "
                    "again without it"
                )
            expected = row.ids[self._priors[index] :][: self.is_real[index].sum()]
            if expected != self._plain_ids(index)[: len(expected)]:
                raise ConfigError(
                    "the tokens are not the rest of the prompt that resume() was given; pass "
                    f"ids[:, {past.get_seq_length()}:], at their usual positions. Assisted "
                    "generation and prompt lookup feed the whole prompt, so give them no cache"
                )

    @property
    def longest(self) -> int:
        return int(self.mask.sum(axis=1).max())

    @property
    def last_position(self) -> int:
        return int(self._positions.max())

    def refuse_packing(self, arguments: dict[str, Any], has_cache: bool) -> None:
        """Refuse each way of saying that a row holds several sequences."""
        starts = arguments.get("cu_seq_lens_q")
        if starts is not None and len(starts) > len(self.mask) + 1:
            raise _packed("cu_seq_lens_q")
        mask = arguments.get("attention_mask")
        if mask is not None and (mask > 1).any():  # the sequences are numbered
            raise _packed("attention_mask")
        steps = np.diff(self._positions)
        follows_a_token = self.mask.cumsum(axis=1)[:, -self.is_real.shape[1] :] > 1
        restarts = (self._positions == 0) & self.is_real & follows_a_token
        goes_back = (steps < 0) & self.is_real[:, 1:] & self.is_real[:, :-1]
        # Given neither a mask nor a cache, transformers splits a row at any jump.
        jumps = mask is None and not has_cache and (steps != 1).any()
        if jumps or restarts.any() or goes_back.any():
            raise _packed("position_ids")

    def refuse_gaps_in(self, window: int) -> None:
        """transformers counts padding towards a window, and the cache holds none."""
        for index, prior in enumerate(self._priors):
            columns = np.flatnonzero(self.mask[index])
            oldest = first_visible(np.arange(prior, len(columns)), window)
            if (columns[prior:] - columns[oldest] >= window).any():
                raise ConfigError(
                    f"attention_mask has padding between the tokens of sequence {index}, which "
                    f"transformers counts towards the sliding window of {window} and the kernels "
                    "do not; pad on the left only"
                )

    def counts(self, rows: list[BatchRow]) -> dict[int, int]:
        """The new tokens of each slot that has some."""
        counts = self.is_real.sum(axis=1).tolist()
        return {row.slot: count for row, count in zip(rows, counts, strict=True) if count}

    def record(self, salt: bytes | None) -> None:
        """Note in the past that the tokens are stored, and their ids if they may be shared."""
        for index, (row, prior) in enumerate(zip(self._past.rows, self._priors, strict=True)):
            if salt and row.salt == salt and len(row.ids) >= prior:
                row.ids += self._plain_ids(index)[len(row.ids) - prior :]
        self._past.mask, self._past.is_resumed = self.mask, False

    def _plain_ids(self, index: int) -> list[int]:
        """A row's new ids, unless another prompt with those ids would get other K and V."""
        real = self.is_real[index]
        usual = self._priors[index] + np.arange(real.sum())
        if self._ids is None or (self._positions[index, real] != usual).any():
            return []
        return self._ids[index, real].tolist()


def _packed(argument: str) -> ConfigError:
    return ConfigError(
        f"{argument} packs several sequences into a row, which the kernels would attend across; "
        "give each sequence a row, with an attention_mask of ones and zeros"
    )


def _whole_mask(given: Any, earlier: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    columns = earlier.shape[1]
    whole = (shape[0], columns + shape[1])
    if given is None:
        mask = np.ones(whole, bool)
    elif isinstance(given, torch.Tensor) and tuple(given.shape) == whole:
        mask = (given != 0).cpu().numpy()
    else:
        found = f"has shape {tuple(given.shape)}" if hasattr(given, "shape") else "is not a tensor"
        raise ConfigError(
            f"attention_mask {found}; the kernels take only a padding mask over cached and new "
            f"tokens, of shape {whole}"
        )
    if columns and (mask[:, :columns] != earlier).any():
        raise ConfigError(
            "attention_mask is missing or has changed for the cached tokens; pass the earlier "
            "mask, with the new columns appended"
        )
    return mask
