"""FP8 scales from the K and V that a model's own attention produces on some text."""

import logging
import math
from collections.abc import Iterator
from importlib import resources
from numbers import Real
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache

from nkilib.errors import ConfigError
from nkilib.integrations.hf import modules
from nkilib.integrations.hf.scales import KVScales, checkpoint_scales

LARGEST_CODE = 240.0  # of e4m3 on every chip
HEADROOM = 2.0  # costs one of e4m3's 14 binades, and no precision in the others
_PIECE_TOKENS = 1024  # longer texts are cut, so that stock attention's memory stays small

_log = logging.getLogger("nkilib.integrations.hf")


def sample_text() -> str:
    return resources.files(__package__).joinpath("sample.txt").read_text("utf-8")


def calibrate(model: Any, input_ids: Any, *, headroom: float = HEADROOM) -> KVScales:
    """Scales under which values up to `headroom` times the largest one seen do not clip.

    Args:
        model: Its own attention is used, even after `use_nki_attention`.
        input_ids: [tokens] or [batch, tokens], without padding.
        headroom: A positive factor.
    """
    if not (isinstance(headroom, Real) and 0 < float(headroom) < math.inf):
        raise ConfigError(f"headroom is {headroom!r}; it must be a positive number, such as 2")
    peaks = [[each.max() for each in planes] for planes in _magnitudes(model, input_ids)]
    largest = torch.tensor(peaks).amax(dim=0).double()
    if not largest.isfinite().all():
        raise ConfigError("the model's K or V is not finite; load it in bfloat16 or float32")
    scales = torch.where(largest > 0, largest * headroom / LARGEST_CODE, 1.0).tolist()
    return KVScales(scales[0::2], scales[1::2])


def clipped_shares(model: Any, input_ids: Any, scales: KVScales) -> list[list[float]]:
    """Per layer, the shares of K and of V that pass the largest code."""
    limits = [LARGEST_CODE * each for pair in zip(scales.k, scales.v, strict=True) for each in pair]
    clipped, total = torch.zeros(len(limits), dtype=torch.float64), 0
    for planes in _magnitudes(model, input_ids):
        clipped += torch.tensor(
            [(x > limit).sum() for x, limit in zip(planes, limits, strict=True)]
        )
        total += planes[0].numel()
    return (clipped / total).view(-1, 2).tolist()


def default_scales(model: Any) -> KVScales:
    """The checkpoint's; else from the sample text, or random tokens if there is no tokenizer."""
    config, _ = modules.describe(model)
    if scales := checkpoint_scales(model, len(config.windows)):
        _log.info("FP8 scales: from the checkpoint")
        return scales
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = _tokenized_sample(model.name_or_path) if model.name_or_path else []
    if ids and max(ids) < vocabulary:
        _log.info("FP8 scales: calibrated on the sample text")
        return calibrate(model, ids)
    _log.warning("FP8 scales: no tokenizer was found, so they are calibrated on random tokens")
    seeded = torch.Generator().manual_seed(0)  # every rank must reach the same scales
    return calibrate(model, torch.randint(vocabulary, (256,), generator=seeded))


def _tokenized_sample(name: str) -> list[int]:
    try:
        return AutoTokenizer.from_pretrained(name)(sample_text()).input_ids
    except (OSError, ValueError, TypeError, ImportError):  # by version and family, if it has none
        return []


def _magnitudes(model: Any, input_ids: Any) -> Iterator[list[torch.Tensor]]:
    """For each piece of the ids, |K| after RoPE and |V| of layer 0, then of layer 1, and so on."""
    config, _ = modules.describe(model)
    ids = torch.atleast_2d(torch.as_tensor(input_ids, device=model.device))
    vocabulary = model.get_input_embeddings().num_embeddings
    is_ids = ids.ndim == 2 and ids.numel() and not ids.is_floating_point()
    if not (is_ids and ids.min() >= 0 and ids.max() < vocabulary):
        raise ConfigError(f"input_ids must hold 1 or more token ids from 0 to {vocabulary - 1}")
    for piece in ids.split(min(_PIECE_TOKENS, config.max_positions), dim=1):
        cache = DynamicCache()  # without a config, sliding layers keep every token too
        with torch.no_grad(), modules.own_attention(model):
            model.base_model(piece, use_cache=True, **{modules.cache_argument(model): cache})
        yield [x.abs().float().cpu() for layer in cache.layers for x in (layer.keys, layer.values)]
