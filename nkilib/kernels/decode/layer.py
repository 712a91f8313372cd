"""One decode step of a layer, in the order that keeps the DMA engines busy.

The weights bound a decode step, so their loads go first and the output projection's follow at
once. What needs no weights (indices, gathers, the first cached keys) is done while they arrive.
"""

import nki.language as nl

from nkilib.kernels.cache import describe_cache, load_priors, load_scales
from nkilib.kernels.cache_write import finish_write
from nkilib.kernels.decode.attend import (
    attend,
    begin_gathers,
    begin_look_ups,
    plan_attention,
    prepare_first_visits,
)
from nkilib.kernels.decode.features import plan_features
from nkilib.kernels.decode.plan import plan_decode
from nkilib.kernels.decode.store import begin_writes, plan_writes
from nkilib.kernels.fused import Layer
from nkilib.kernels.geometry import Geometry
from nkilib.kernels.hardware import TILE, core_count, core_index
from nkilib.kernels.moves import add_other_cores, as_bulk
from nkilib.kernels.streaming import Rows, block_steps, own_range
from nkilib.kernels.tasks import prefetched, run

_QKV_PIECES_AHEAD = 5
_OUTPUT_PIECES_AHEAD = 12


def decode_layer(shape: Geometry, layer: Layer, output: nl.NkiTensor) -> None:
    """Write HBM `output` [tokens of all sequences, hidden size], and the caches."""
    plan = plan_decode(shape, core_index(), core_count())
    cache = describe_cache(
        layer.k_cache,
        layer.v_cache,
        layer.block_tables,
        layer.prior_tokens,
        layer.k_scale,
        layer.v_scale,
    )
    load_priors(cache)
    features, steps = plan_features(shape, layer)
    attention = plan_attention(shape, plan, cache, features, layer.sink)
    block = []
    for start in range(0, output.shape[0], TILE):
        stop = min(output.shape[0], start + TILE)
        block.append(Rows(attention.output[:, :, start:stop], output[start:stop, :]))
    first, stop = own_range(shape.hidden)
    output_steps = []
    for step in block_steps(block, layer.op_weight, layer.op_bias, first, stop):
        output_steps.append((as_bulk(step[0]), step[1]))
    qkv_loads, qkv_work = prefetched(steps, _QKV_PIECES_AHEAD)
    output_loads, output_work = prefetched(output_steps, _OUTPUT_PIECES_AHEAD)

    run(qkv_loads)
    begin_look_ups(attention)
    load_scales(cache)
    begin_gathers(attention)
    run(qkv_work[:-2])
    run(output_loads)
    prepare_first_visits(attention)
    # Finding the slots is free while the weights arrive, unless there are many keys to prepare.
    is_short = len(attention.visits) == 1
    writes = plan_writes(shape, cache) if is_short else []
    run(qkv_work[-2:])
    attend(attention)
    if not is_short:
        writes = plan_writes(shape, cache)
    if plan.is_split:
        add_other_cores(attention.output, attention.output)
    begin_writes(writes, features)
    for write in writes:
        finish_write(write[0], 0)
    run(output_work)
