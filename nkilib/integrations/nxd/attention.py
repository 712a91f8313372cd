"""The forward pass of an NxD Inference attention module, as one kernel call.

A cache there is [batch, KV heads, depth, d]: to the kernels, one block for each sequence. A sliding
layer's is a ring. Position p is in slot p % (window - 1), and slot window - 1 is spare.

This code is traced once per bucket, so it never branches on a tensor's contents. It uses the caches
that a kernel returns, because in a traced graph those that were passed in keep their old values.
"""

import importlib
from typing import Any

from nkilib._backend.own_kernels import swa_fused_cte, swa_fused_tkg
from nkilib.cache.addressing import blocks_for
from nkilib.errors import ConfigError
from nkilib.integrations.nxd.support import check_supported
from nkilib.integrations.nxd.weights import torch, weight_arguments
from nkilib.kernels.spec.support import BLOCK_MULTIPLE

_Pair = tuple[Any, Any]  # K and V, each [batch, KV heads, tokens, d]


class NkiAttentionMixin:
    """List it before `NeuronGptOssAttention` among a class's bases. It adds no parameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_supported(self)

    def forward(
        self: Any,
        hidden_states: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_value: _Pair | None = None,
        *,
        cos_cache: Any = None,
        sin_cache: Any = None,
        rmsnorm: Any = None,
        rotary_position_ids: Any = None,
        kv_mgr: Any = None,
        get_kv_per_layer: bool = False,
        update_kv_per_layer: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, _Pair, Any, Any]:
        """Returns the output, K and V, and the RoPE tables for the next layer.

        K and V are the whole updated caches if `update_kv_per_layer`. Otherwise they are the new
        entries, which the model hands to its cache manager after the last layer.
        """
        hidden = _kernel_input(self, hidden_states, rmsnorm)
        if cos_cache is None or sin_cache is None:
            rotary = position_ids if rotary_position_ids is None else rotary_position_ids
            cos_cache, sin_cache = self.rotary_emb(hidden, rotary)
        inputs = {"hidden_states": hidden, "cos_cache": cos_cache, "sin_cache": sin_cache}
        if get_kv_per_layer:
            past_key_value = kv_mgr.get_kv_by_layer_id(**kwargs)

        if past_key_value is None:
            output, kv = _prefill(self, inputs, position_ids)
            if update_kv_per_layer:
                kv = kv_mgr.update_kv_by_layer_id(
                    kv_per_layer=kv, position_ids=position_ids, **kwargs
                )
        else:
            output, kv = _decode(
                self, inputs, position_ids, past_key_value, attention_mask, update_kv_per_layer
            )
        return _sum_over_ranks(self, output).to(hidden_states.dtype), kv, cos_cache, sin_cache


def _kernel_input(attention: Any, hidden: Any, rmsnorm: Any) -> Any:
    """All tokens, normalised, in bf16."""
    group = attention.tensor_model_parallel_group
    if not attention.sequence_parallel_enabled:
        # The decoder layer then leaves its input norm to AWS's QKV kernel, which ours replaces.
        if attention.neuron_config.qkv_kernel_enabled and rmsnorm is not None:
            hidden = rmsnorm(hidden)
    elif group is not None:
        hidden = _collectives().gather_from_sequence_parallel_region(hidden, 1, process_group=group)
    return hidden.to(torch.bfloat16)


def _sum_over_ranks(attention: Any, output: Any) -> Any:
    group = attention.tensor_model_parallel_group
    if group is None:
        return output
    output = output.to(attention.rpl_reduce_dtype or output.dtype)
    if attention.sequence_parallel_enabled:
        scatter = _collectives().reduce_scatter_to_sequence_parallel_region
        return scatter(output, 1, process_group=group)
    return _collectives().reduce_from_tensor_model_parallel_region(output, process_group=group)


def _collectives() -> Any:
    """NxD's own, which know how to enter a traced graph."""
    return importlib.import_module("neuronx_distributed.parallel_layers.mappings")


def _prefill(attention: Any, inputs: dict[str, Any], position_ids: Any) -> tuple[Any, _Pair]:
    """Attend from position 0, into a scratch cache: only the manager knows a prompt's row."""
    hidden, window = inputs["hidden_states"], attention.sliding_window or 0
    batch, tokens, _ = hidden.shape
    depth = blocks_for(max(tokens, window), BLOCK_MULTIPLE) * BLOCK_MULTIPLE
    shape = (batch, attention.num_key_value_heads, depth, attention.head_dim)
    # Unequal, or the graph compiler might merge them into one tensor passed twice (rule O3).
    scratch = hidden.new_zeros(shape), hidden.new_ones(shape)
    priors = position_ids.new_zeros((batch, 1))
    output, (k, v) = _launch(swa_fused_cte, attention, inputs, scratch, priors, window)
    if not window:
        return output, (k[:, :, :tokens], v[:, :, :tokens])

    # Each slot takes the latest position that maps to it. Padding has position 1, so the largest
    # is the last real token's; slots past a short prompt are never read.
    ring = window - 1
    slots = torch.arange(ring, device=hidden.device)
    last = position_ids.amax(dim=1, keepdim=True)
    turns = torch.div((last - slots).clamp(min=0), ring, rounding_mode="trunc")
    return output, _take((k, v), slots + ring * turns)


def _decode(
    attention: Any,
    inputs: dict[str, Any],
    position_ids: Any,
    caches: _Pair,
    mask: Any,
    returns_caches: bool,
) -> tuple[Any, _Pair]:
    """Attend on the model's own cache, where row b belongs to sequence b of the batch."""
    batch, tokens, _ = inputs["hidden_states"].shape
    if (batch, tokens) != (len(caches[1]), 1):
        raise ConfigError(
            f"hidden_states has {batch} x {tokens} tokens; decode needs one for each of the "
            f"cache's {len(caches[1])} rows, so make tkg_batch_size equal to max_batch_size"
        )
    window = attention.sliding_window
    if window:
        # Keys are stored rotated, so their order is irrelevant. A full ring is presented as
        # positions 0 to window - 2, which sends the new token to the spare slot.
        priors, reach = position_ids.clamp(max=window - 1), window
    else:
        # The mask is as wide as the bucket, which bounds the prior and so the kernel's work.
        priors, reach = position_ids, 0 if mask is None else mask.shape[-1] + 1
    caches = caches[0].data, caches[1].data
    output, caches = _launch(swa_fused_tkg, attention, inputs, caches, priors, reach)
    if not returns_caches:
        return output, _take(caches, priors)
    if window:
        k, v = _take(caches, priors)
        slots = _along_depth(position_ids % (window - 1), k)
        caches = caches[0].scatter(2, slots, k), caches[1].scatter(2, slots, v)
    return output, caches


def _launch(
    kernel: Any, attention: Any, inputs: dict[str, Any], caches: _Pair, priors: Any, window: int
) -> tuple[Any, _Pair]:
    """Call the kernel as NxD Inference calls its own, so that tracing needs no device."""
    batch = len(priors)
    output, k_cache, v_cache = kernel[attention.logical_nc_config](
        **inputs,
        **weight_arguments(attention, batch),
        k_cache=caches[0],
        v_cache=caches[1],
        block_tables=torch.arange(batch, dtype=torch.int32, device=priors.device)[:, None],
        prior_tokens=priors.to(torch.int32),
        sliding_window=window,
        block_size=caches[1].shape[2],
    )
    return output, (k_cache, v_cache)


def _along_depth(slots: Any, like: Any) -> Any:
    """Slots [batch, n] as an index [batch, KV heads, n, d]."""
    return slots.long()[:, None, :, None].expand(-1, like.shape[1], -1, like.shape[3])


def _take(caches: _Pair, slots: Any) -> _Pair:
    index = _along_depth(slots, caches[0])
    return caches[0].gather(2, index), caches[1].gather(2, index)
