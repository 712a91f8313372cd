"""The kernels' copy of a model's attention, kept equal to the model."""

from collections.abc import Callable, Sequence
from typing import Any

from nkilib.errors import ConfigError
from nkilib.integrations.hf import modules
from nkilib.integrations.hf.fingerprint import Fingerprint, fingerprint
from nkilib.layers import AttentionLayer

_AGAIN = "call use_nki_attention again"


class Layers:
    """One `AttentionLayer` for each attention module.

    Args:
        build: Makes a layer from its weights and `scale`.
        is_fp8: The cache's scales then belong to the weights as they are now.
        check_weights: False trusts that no tensor of the model changes.
    """

    def __init__(
        self, model: Any, build: Callable[..., AttentionLayer], is_fp8: bool, check_weights: bool
    ) -> None:
        self.base = model.base_model
        self.config, self.attentions = modules.describe(model)
        self._build, self._is_fp8, self._check_weights = build, is_fp8, check_weights
        modules.require_stock(self.base, self.attentions, self.config)
        self._layers = [self._copy(each) for each in self.attentions]
        self._digests = fingerprint(self.base, self.attentions, check_weights).attentions

    @classmethod
    def given(cls, model: Any, layers: Sequence[AttentionLayer], is_fp8: bool) -> "Layers":
        """Layers that the caller built. They cannot be rebuilt, so a changed weight is refused."""
        unused = list(layers)

        def build(*_args: Any, **_kwargs: Any) -> AttentionLayer:
            if not unused:
                raise ConfigError(f"the layers given no longer match the model; {_AGAIN}")
            return unused.pop(0)

        return cls(model, build, is_fp8, check_weights=True)

    def __getitem__(self, index: int) -> AttentionLayer:
        return self._layers[index]

    def refresh(self) -> Fingerprint:
        """Follow each change to the model since the last call, or refuse it."""
        self._require_same_structure()
        modules.require_stock(self.base, self.attentions, self.config)
        now = fingerprint(self.base, self.attentions, self._check_weights)
        for index, digest in enumerate(now.attentions):
            if digest == self._digests[index]:
                continue
            if self._is_fp8:
                raise ConfigError(
                    f"layer {index}'s attention weights have changed since the FP8 scales were "
                    f"set; {_AGAIN}"
                )
            self._layers[index] = self._copy(self.attentions[index])
            self._digests[index] = digest
        return now

    def _copy(self, attention: Any) -> AttentionLayer:
        return self._build(modules.weights_of(attention, self.config), scale=attention.scaling)

    def _require_same_structure(self) -> None:
        count = len(self.attentions)
        held = [getattr(layer, "self_attn", None) for layer in self.base.layers]
        if held[: max(count, self.base.config.num_hidden_layers)] != self.attentions:
            raise ConfigError(f"layers or their attention were added, removed or moved; {_AGAIN}")
        # An early exit lowers num_hidden_layers for the length of a draft.
        if modules.config_of(self.base, num_hidden_layers=count).windows != self.config.windows:
            raise ConfigError(f"sliding_window or layer_types has changed in the config; {_AGAIN}")
