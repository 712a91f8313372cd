"""Compares a run through the kernels with stock transformers, layer by layer and in the logits."""

import contextlib
import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nkilib.integrations.hf import modules
from nkilib.kernels.tile.hardware import TILE

_QUERIES_AT_ONCE = 256  # bounds the matrix of logits


def kl_divergence(expected_logits: Any, logits: Any) -> Any:
    """Per token, in nats, of `logits` from `expected_logits`."""
    expected, found = (each.double().log_softmax(-1) for each in (expected_logits, logits))
    return (expected.exp() * (expected - found)).sum(-1)


class Recording:
    """What went into and came out of each attention module, for one unpadded sequence."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config, self._attentions = modules.describe(model)
        self._inputs: list[list[Any]] = [[] for _ in self._attentions]
        self._waves: list[list[Any]] = [[] for _ in self._attentions]  # RoPE's (cos, sin)
        self._outputs: list[list[Any]] = [[] for _ in self._attentions]

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for index, attention in enumerate(self._attentions):
                note = partial(self._note, index)
                hooks.enter_context(attention.register_forward_hook(note, with_kwargs=True))
            yield

    def _note(self, index: int, _module: Any, _args: Any, kwargs: Any, result: Any) -> None:
        self._inputs[index].append(kwargs["hidden_states"])
        self._waves[index].append(kwargs["position_embeddings"])
        self._outputs[index].append(result[0])

    def token_errors(self) -> list[Any]:
        """Per layer, each token's relative error. Stock attention is given the recorded inputs,
        so that one layer's error does not count against the next."""
        stock, inputs = Recording(self._model), [torch.cat(parts, 1) for parts in self._inputs]

        def substitute(hidden: Any, _module: Any, args: Any, kwargs: Any) -> Any:
            return args, {**kwargs, "hidden_states": hidden}

        with contextlib.ExitStack() as hooks, modules.own_attention(self._model), torch.no_grad():
            for attention, hidden in zip(self._attentions, inputs, strict=True):
                hook = partial(substitute, hidden)
                hooks.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
            with stock.listening():
                self._model.base_model(inputs_embeds=inputs[0], use_cache=False)
        return [
            relative_errors(torch.cat(parts, 1)[0].float(), expected[0].float())
            for parts, (expected,) in zip(self._outputs, stock._outputs, strict=True)
        ]

    def logit_excesses(self) -> list[float | None]:
        """Per layer, the most by which a logit passes the bounded softmax's estimate, at worst.

        None for a window so narrow that its softmax is always exact.
        """
        excesses: list[float | None] = []
        for index, window in enumerate(self._config.windows):
            if 0 < window <= TILE + 1:
                excesses.append(None)
                continue
            attention, hidden = self._attentions[index], torch.cat(self._inputs[index], 1)
            cos, sin = (torch.cat(parts, 1) for parts in zip(*self._waves[index], strict=True))
            with torch.no_grad():
                q, k = (
                    each(hidden).unflatten(-1, (-1, self._config.d_head)).transpose(1, 2)
                    for each in (attention.q_proj, attention.k_proj)
                )
                q, k = sys.modules[type(attention).__module__].apply_rotary_pos_emb(q, k, cos, sin)
                sinks = attention.sinks if self._config.sink else None
                excesses.append(logit_excess(q[0] * attention.scaling, k[0], sinks, window))
        return excesses


def logit_excess(q: Any, k: Any, sinks: Any, window: int) -> float:
    """For scaled Q and for K, as [heads, tokens, d].

    Only what every estimate holds counts: the sink, the token itself and, in full attention, the
    first token. The rest depends on how a prompt is cut into calls.
    """
    keys = k.float().repeat_interleave(len(q) // len(k), 0).mT
    positions = torch.arange(q.shape[1], device=q.device)
    excesses = []
    for rows in positions.split(_QUERIES_AT_ONCE):
        logits = q[:, rows].float() @ keys
        distance = rows[:, None] - positions
        estimate = logits[:, distance == 0]
        if not window:
            estimate = estimate.maximum(logits[:, :, 0])
        if sinks is not None:
            estimate = estimate.maximum(sinks[:, None])
        is_unseen = (distance < 0) | (distance >= (window or len(positions)))
        excesses.append((logits.masked_fill(is_unseen, -math.inf).amax(-1) - estimate).max())
    return float(torch.stack(excesses).max().clamp(min=0))


def relative_errors(found: Any, expected: Any) -> Any:
    """A token that attends only to a sink has next to no output, so the median is a floor."""
    sizes = expected.norm(dim=-1)
    floor = sizes.median().clamp(min=torch.finfo(sizes.dtype).tiny)
    return (found - expected).norm(dim=-1) / sizes.clamp(min=floor)
