"""The settings of NxD Inference that the kernels cannot serve, each refused by its name."""

from typing import Any

from nkilib._host.dtypes import dtype_name
from nkilib.errors import ConfigError
from nkilib.kernels.spec.support import BLOCK_MULTIPLE

_SPECULATION = "the sliding layers' ring holds no draft tokens here"
_NO_PRIOR = "prefill starts from an empty cache here"
_PAGED = "the adapter reads the contiguous cache"
_WHOLE_BATCH = "decode takes row b of the batch to be row b of the cache"
_TENSOR_PARALLEL = "the adapter splits attention by heads alone"

# Field of `neuron_config`: (the value that it must have, why).
_SETTINGS: dict[str, tuple[Any, str]] = {
    "padding_side": ("right", "the kernels count positions from the first slot"),
    "cp_degree": (1, _TENSOR_PARALLEL),
    "sliding_window_attention_dp_degree": (1, _TENSOR_PARALLEL),
    "attention_dp_degree": (1, _TENSOR_PARALLEL),
    "flash_decoding_enabled": (False, _TENSOR_PARALLEL),
    "k_cache_transposed": (False, "the kernels keep K as [tokens, d]"),
    "kv_cache_quant": (False, "the kernels' FP8 layout is not that of NxD Inference"),
    "is_prefix_caching": (False, _NO_PRIOR),
    "chunked_prefill_config": (None, _NO_PRIOR),
    "windowed_context_encoding_size": (None, _NO_PRIOR),
    "is_block_kv_layout": (False, _PAGED),
    "enable_fused_speculation": (False, _SPECULATION),
    "speculation_length": (0, _SPECULATION),
    "is_eagle_draft": (False, _SPECULATION),
    "is_medusa": (False, _SPECULATION),
    "token_generation_batches": (None, _WHOLE_BATCH),
    "apply_seq_ids_mask": (False, "GPT-OSS's cache has no spare slot for a masked row"),
    "lora_config": (None, "the kernels read the base weights alone"),
    "qk_layernorm": (False, "the kernels have no QK-norm"),
    "fused_rmsnorm_skip_gamma": (False, "the adapter applies the whole input norm"),
    "qkv_kernel_fuse_residual_add": (False, "the kernels add no residual"),
}
# Attributes of the attention module that GPT-OSS leaves off, and another model may not.
_FEATURES = ("use_qk_norm", "q_layernorm", "clip_qkv", "attention_chunk_size")


def check_supported(attention: Any) -> None:
    """Raise unless the kernels compute what this attention module would."""
    config = attention.neuron_config
    for name, (needed, reason) in _SETTINGS.items():
        value = getattr(config, name, needed)
        if value != needed:
            raise ConfigError(f"neuron_config.{name} is {value!r}; set it to {needed!r}: {reason}")
    for name in _FEATURES:
        if getattr(attention, name):
            raise ConfigError(f"the attention module has {name}, which the kernels do not compute")
    if attention.rotary_emb is None:
        raise ConfigError("the attention module has no rotary_emb; the kernels always apply RoPE")
    if dtype_name(attention.torch_dtype) != "bfloat16":
        raise ConfigError(
            f"attention runs in {attention.torch_dtype}; set neuron_config.torch_dtype or "
            "attention_dtype to torch.bfloat16"
        )
    if config.max_length % BLOCK_MULTIPLE:
        raise ConfigError(
            f"neuron_config.max_length is {config.max_length}; a sequence's cache is one block of "
            f"the kernels, so make it a multiple of {BLOCK_MULTIPLE}"
        )
