"""Compares a run through the kernels with stock transformers, layer by layer and in the logits."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nkilib.integrations.hf import modules


def kl_divergence(expected_logits: Any, logits: Any) -> Any:
    """Per token, in nats, of `logits` from `expected_logits`."""
    expected, found = (each.double().log_softmax(-1) for each in (expected_logits, logits))
    return (expected.exp() * (expected - found)).sum(-1)


class Recording:
    """What went into and came out of each attention module, for one unpadded sequence."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._attentions = modules.describe(model)[1]
        self._inputs: list[list[Any]] = [[] for _ in self._attentions]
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


def relative_errors(found: Any, expected: Any) -> Any:
    """A token that attends only to a sink has next to no output, so the median is a floor."""
    sizes = expected.norm(dim=-1)
    floor = sizes.median().clamp(min=torch.finfo(sizes.dtype).tiny)
    return (found - expected).norm(dim=-1) / sizes.clamp(min=floor)
