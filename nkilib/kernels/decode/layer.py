"""One decode step of a layer, in the order that keeps the DMA engines busy.

The weights bound a decode step, so their loads go first and the output projection's follow at
once. What needs no weights (indices, gathers, the first cached keys) is done while they arrive.
"""

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import describe_cache, load_priors, load_scales, permit_after
from nkilib.kernels.decode.attend import (
    attend,
    begin_look_ups,
    gather_first_visit,
    plan_attention,
    prepare_first_visit,
)
from nkilib.kernels.decode.features import plan_features
from nkilib.kernels.decode.plan import plan_decode
from nkilib.kernels.decode.store import find_destinations, store_new_tokens
from nkilib.kernels.fused import Layer
from nkilib.kernels.geometry import Geometry
from nkilib.kernels.hardware import TILE, core_count, core_index
from nkilib.kernels.moves import as_bulk, converted, from_other_core
from nkilib.kernels.streaming import Rows, block_steps, own_range
from nkilib.kernels.tasks import prefetched, run

_EXCHANGE_ELEMENTS = 4096  # per partition, at once


def decode_layer(shape: Geometry, layer: Layer, output: nl.NkiTensor) -> None:
    """Write HBM `output` [tokens of all sequences, hidden size], and the caches."""
    cache = describe_cache(
        layer.k_cache,
        layer.v_cache,
        layer.block_tables,
        layer.prior_tokens,
        layer.k_scale,
        layer.v_scale,
        layer.seq_lens,
    )
    plan = plan_decode(shape, cache.is_packed, core_index(), core_count())
    load_priors(cache)
    features, steps = plan_features(shape, layer, plan.tokens)
    attention = plan_attention(shape, plan, cache, features, layer.sink)
    block = []
    for start in range(0, output.shape[0], TILE):
        stop = min(output.shape[0], start + TILE)
        block.append(Rows(attention.output[:, :, start:stop], output[start:stop, :]))
    first, stop = own_range(shape.hidden)
    output_steps = []
    for step in block_steps(block, layer.op_weight, layer.op_bias, first, stop):
        output_steps.append((as_bulk(step[0]), step[1]))
    qkv_loads, qkv_work = prefetched(steps, plan.qkv_pieces_ahead)
    output_loads, output_work = prefetched(output_steps, plan.output_pieces_ahead)

    run(qkv_loads)
    begin_look_ups(attention)
    load_scales(cache)
    gather_first_visit(attention)
    run(qkv_work[:-1] + output_loads)
    prepare_first_visit(attention)
    run(qkv_work[-1:])
    attend(attention)
    destinations = find_destinations(shape, cache, plan.written)
    if core_count() > 1:
        tiles = max(1, _EXCHANGE_ELEMENTS // output.shape[0])
        for tile in range(0, attention.output.shape[1], tiles):
            part = attention.output[:, tile : min(attention.output.shape[1], tile + tiles), :]
            # Both sides of an exchange need one layout, which a slice does not have.
            sent = part if tiles >= attention.output.shape[1] else converted(part, nl.bfloat16)
            received = from_other_core(sent)
            if plan.is_split:
                nisa.tensor_tensor(dst=part, data1=part, data2=received, op=nl.add)
            permit_after(cache, received)  # the attention depends on every gather
    half = len(output_work) // 2
    run(output_work[:half])
    store_new_tokens(features, cache, destinations)
    run(output_work[half:])
