"""A sliding layer's prefill in plain fp32 PyTorch: the yardstick for the simulator's own speed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nkilib._host.window import first_visible
from nkilib.reference import read_cache

_QUERIES_PER_PASS = 256  # each pass scores only the keys that its window reaches


def torch_layer(arguments: Mapping[str, Any]) -> Callable[[], torch.Tensor]:
    """Convert the arguments of a call with one sequence, biases and sinks; return what to time."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.float32))

    names = ("hidden_states", "qkv_weight", "qkv_bias", "op_weight", "op_bias", "sink")
    x, qkv_weight, qkv_bias, op_weight, op_bias, sink = (tensor(arguments[n]) for n in names)
    cos, sin = tensor(arguments["cos_cache"][0]), tensor(arguments["sin_cache"][0])
    q_heads, kv_heads, d_head = (arguments[n] for n in ("num_q_heads", "num_kv_heads", "d_head"))
    tokens, window = x.shape[1], arguments["sliding_window"]
    prior = int(arguments["prior_tokens"][0, 0])
    cached = np.arange(first_visible(prior, window), prior)
    table = arguments["block_tables"][0]
    old_k, old_v = (
        tensor(read_cache(arguments[f"{n}_cache"], table, cached, arguments[f"{n}_scale"]))
        for n in "kv"
    )

    def rotate(heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, dim=-1)
        return heads * cos + torch.cat([-second, first], dim=-1) * sin

    def run() -> torch.Tensor:
        heads = torch.addmm(qkv_bias, x[0], qkv_weight).view(tokens, -1, d_head).transpose(0, 1)
        q, k, v = heads.split([q_heads, kv_heads, kv_heads])
        q = rotate(q).reshape(kv_heads, -1, tokens, d_head) * arguments["scale"]
        k = torch.cat([old_k.transpose(0, 1), rotate(k)], dim=1)[:, None]
        v = torch.cat([old_v.transpose(0, 1), v], dim=1)[:, None]
        passes = []
        for start in range(0, tokens, _QUERIES_PER_PASS):
            stop = min(tokens, start + _QUERIES_PER_PASS)
            first, last = first_visible(len(cached) + start, window), len(cached) + stop
            age = len(cached) + torch.arange(start, stop)[:, None] - torch.arange(first, last)
            logits = q[:, :, start:stop] @ k[:, :, first:last].mT
            logits.masked_fill_((age < 0) | (age >= window), -torch.inf)
            sinks = sink.view(kv_heads, -1, 1, 1).expand(-1, -1, stop - start, 1)
            weights = torch.cat([logits, sinks], dim=-1).softmax(dim=-1)[..., :-1]
            passes.append(weights @ v[:, :, first:last])
        context = torch.cat(passes, dim=2).permute(2, 0, 1, 3).reshape(tokens, -1)
        return torch.addmm(op_bias, context, op_weight)[None]

    return run
