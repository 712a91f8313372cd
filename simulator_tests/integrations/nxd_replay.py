"""The tensor layouts and call sequence of GPT-OSS in NxD Inference 0.9.0, without its arithmetic.

Each part names the file of that package whose behaviour it follows.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from nkilib.rope import GPT_OSS_ROPE

D = 64
# models/config.py: the settings that the adapter supports, at their defaults.
SETTINGS = {
    "max_length": 384,
    "torch_dtype": torch.bfloat16,
    "rpl_reduce_dtype": None,
    "logical_nc_config": 1,
    "is_continuous_batching": True,
    "fused_qkv": False,
    "qkv_kernel_enabled": False,
    "qkv_nki_kernel_enabled": False,
    "out_proj_kernel_enabled": False,
    "attn_block_tkg_nki_kernel_enabled": False,
    "attn_block_tkg_nki_kernel_cache_update": False,
    "layer_boundary_markers": False,
    "sequence_parallel_enabled": False,
}


def neuron_config(**changes):
    return SimpleNamespace(**SETTINGS | changes)


def rotary_emb(x, position_ids):
    """Tables in the dtype of `x`."""
    tables = map(torch.from_numpy, GPT_OSS_ROPE.tables(torch.arange(512).numpy(), D))
    return tuple(table.to(x.device)[position_ids].to(x.dtype) for table in tables)


class Group:
    """Ranks as threads, with the collectives of neuronx_distributed.parallel_layers.mappings."""

    def __init__(self, size):
        self.size, self._barrier = size, threading.Barrier(size, timeout=120)
        self._posted, self._own = [None] * size, threading.local()

    def run(self, function):
        def as_rank(rank):
            self._own.rank = rank
            return function(rank)

        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(as_rank, range(self.size)))

    def _exchange(self, tensor):
        self._posted[self._own.rank] = tensor
        self._barrier.wait()
        tensors = list(self._posted)
        self._barrier.wait()
        return tensors

    @staticmethod
    def reduce_from_tensor_model_parallel_region(tensor, *, process_group):
        return sum(process_group._exchange(tensor))

    @staticmethod
    def gather_from_sequence_parallel_region(tensor, dim, *, process_group):
        return torch.cat(process_group._exchange(tensor), dim)

    @staticmethod
    def reduce_scatter_to_sequence_parallel_region(tensor, dim, *, process_group):
        parts = sum(process_group._exchange(tensor)).chunk(process_group.size, dim)
        return parts[process_group._own.rank]


def _linear(weight, bias, is_turned):
    parameters = (weight.T if is_turned else weight).contiguous(), bias
    weight, bias = (torch.nn.Parameter(p, requires_grad=False) for p in parameters)
    return SimpleNamespace(weight=weight, bias=bias)


class NeuronGptOssAttention(torch.nn.Module):
    """modules/attention/attention_base.py and gqa.py: one rank's module, its checkpoint loaded."""

    use_qk_norm, q_layernorm, clip_qkv, attention_chunk_size = False, None, None, None
    qkv_bias = o_bias = True
    head_dim, softmax_scale = D, D**0.5
    rotary_emb = staticmethod(rotary_emb)

    def __init__(self, config, checkpoint, sliding_window, group=None, rank=0):
        super().__init__()
        self.neuron_config, self.sliding_window = config, sliding_window
        self.tensor_model_parallel_group, self.tp_degree = group, group.size if group else 1
        for name in ("torch_dtype", "rpl_reduce_dtype", "logical_nc_config"):
            setattr(self, name, getattr(config, name))
        self.sequence_parallel_enabled = config.sequence_parallel_enabled

        def own(name, dim=0):
            heads = checkpoint[name].split(1 if name == "sinks" else D, dim)
            first, count = rank * len(heads) // self.tp_degree, len(heads) // self.tp_degree
            return torch.cat(heads[first : first + max(count, 1)], dim)  # KV heads are replicated

        parts = {f"{x}_proj": (own(f"{x}_proj.weight"), own(f"{x}_proj.bias")) for x in "qkv"}
        self.num_heads, self.num_key_value_heads = (len(parts[f"{x}_proj"][1]) // D for x in "qk")
        if config.fused_qkv:
            parts = {"Wqkv": tuple(map(torch.cat, zip(*parts.values(), strict=True)))}
        turned = group and (config.qkv_kernel_enabled or config.qkv_nki_kernel_enabled)
        qkv = SimpleNamespace(
            fused_qkv=config.fused_qkv,
            qkv_kernel_enabled=config.qkv_kernel_enabled,
            qkv_nki_kernel_enabled=config.qkv_nki_kernel_enabled,
            **{name: _linear(*pair, turned) for name, pair in parts.items()},
        )
        on_kernel = config.out_proj_kernel_enabled or config.attn_block_tkg_nki_kernel_enabled
        o_proj = _linear(own("o_proj.weight", 1), checkpoint["o_proj.bias"], group and on_kernel)
        out = SimpleNamespace(out_proj_kernel_enabled=on_kernel, o_proj=o_proj)
        sinks = torch.nn.Parameter(own("sinks"), requires_grad=False)
        self.get_qkv_proj, self.get_o_proj = (lambda: qkv), (lambda: out)
        self.get_learned_sinks = lambda: sinks


class CacheManager:
    """modules/kvcache/gpt_oss_kv_cache_manager.py. Its updates return new tensors."""

    def __init__(self, config, layers, rows, device):
        self.config, self.windows = config, [layer.sliding_window for layer in layers]
        depths = [((w - 1) // 128 + 1) * 128 if w else config.max_length for w in self.windows]
        shapes = [(rows, layers[0].num_key_value_heads, depth, D) for depth in depths]
        # Large where NxD Inference has zeros, as if left by earlier requests: a stray read shows.
        self.caches = [
            [torch.full(shape, 30.0, dtype=torch.bfloat16, device=device) for _ in "kv"]
            for shape in shapes
        ]

    def get_kv_by_layer_id(self, idx, seq_len, **_):
        return self.caches[idx]

    def update_kv_by_layer_id(
        self, idx, is_for_context_encoding, seq_ids, position_ids, kv_per_layer, seq_len, **_
    ):
        updated = []
        for cache, new in zip(self.caches[idx], kv_per_layer, strict=True):
            rows = torch.arange(len(new), device=new.device)[:, None]
            if is_for_context_encoding:
                slots = torch.arange(new.shape[2], device=new.device)[None]
                rows = seq_ids[:, None] if self.config.is_continuous_batching else rows
            else:
                window = self.windows[idx]
                slots = position_ids % (window - 1) if window else position_ids
            updated.append(cache.clone())
            updated[-1][rows, :, slots] = new.transpose(1, 2)
        return tuple(updated)


def run_layers(layers, manager, norm, hidden, position_ids, seq_ids, bucket):
    """One pass of models/model_base.py and of the decoder layer. Each layer gets `hidden`."""
    config, is_prefill = layers[0].neuron_config, position_ids.shape[1] > 1
    in_layer = config.layer_boundary_markers
    updates = in_layer or (config.attn_block_tkg_nki_kernel_cache_update and not is_prefill)
    step = {"seq_ids": seq_ids, "is_for_context_encoding": is_prefill, "seq_len": 128}
    if config.sequence_parallel_enabled or not config.qkv_kernel_enabled:
        hidden = norm(hidden)
    outputs, entries, cos, sin = [], [], None, None
    for idx, layer in enumerate(layers):
        width = bucket if is_prefill else layer.sliding_window or bucket
        output, kv, cos, sin = layer(
            hidden_states=hidden,
            attention_mask=torch.empty((len(hidden), 1, position_ids.shape[1], width), dtype=bool),
            position_ids=position_ids,
            past_key_value=None if is_prefill or in_layer else manager.caches[idx],
            rmsnorm=norm,
            cos_cache=cos,
            sin_cache=sin,
            kv_mgr=manager,
            get_kv_per_layer=in_layer and not is_prefill,
            update_kv_per_layer=updates,
            idx=idx,
            windowed_context_encoding_window_idx=-1,
            is_for_speculation=False,
            **dict.fromkeys(("active_mask", "adapter_ids", "rotary_position_ids", "residual")),
            **dict.fromkeys(("padding_mask", "kvcache_buffer", "scatter_index")),
            **step,
        )
        outputs.append(output)
        entries.append(kv)
    for idx, kv in enumerate(entries):
        if not updates:
            kv = manager.update_kv_by_layer_id(
                idx=idx, kv_per_layer=kv, position_ids=position_ids, **step
            )
        assert [tensor.shape for tensor in kv] == [tensor.shape for tensor in manager.caches[idx]]
        manager.caches[idx] = list(kv)
    return outputs
