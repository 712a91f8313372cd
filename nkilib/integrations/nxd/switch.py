"""Choosing the attention class that NxD Inference builds its GPT-OSS layers from."""

import importlib
import warnings
from types import ModuleType

from nkilib.errors import BackendError
from nkilib.integrations.nxd.attention import NkiAttentionMixin

_PACKAGE = "neuronx_distributed_inference"
_RELEASE = ["0", "9"]


def use_nki_attention() -> None:
    """Give every GPT-OSS model that NxD Inference builds from now on the fused kernels."""
    modeling = _modeling()
    version = importlib.import_module(f"{_PACKAGE}._version").__version__
    if version.split(".")[:2] != _RELEASE:
        warnings.warn(
            f"NxD Inference is {version}, and the adapter follows {'.'.join(_RELEASE)}; compare "
            "the model's logits with those of the stock attention",
            stacklevel=2,
        )
    stock = modeling.NeuronGptOssAttention
    if not issubclass(stock, NkiAttentionMixin):
        fused = type("NkiGptOssAttention", (NkiAttentionMixin, stock), {})
        vars(modeling)["NeuronGptOssAttention"] = fused


def use_stock_attention() -> None:
    """Undo `use_nki_attention`, for models built from now on."""
    modeling = _modeling()
    current = modeling.NeuronGptOssAttention
    if issubclass(current, NkiAttentionMixin):
        vars(modeling)["NeuronGptOssAttention"] = current.__bases__[-1]


def _modeling() -> ModuleType:
    try:
        return importlib.import_module(f"{_PACKAGE}.models.gpt_oss.modeling_gpt_oss")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(_PACKAGE):
            raise
        raise BackendError(
            f"there is no module {error.name}; activate an environment with NxD Inference "
            f"{'.'.join(_RELEASE)}, from AWS's package index"
        ) from None
