"""Decode's cache write: the new tokens of all sequences, turned token-major, a tile at a time."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.cache import Cache
from nkilib.kernels.cache_write import Write, begin_write, finish_write
from nkilib.kernels.decode.cohorts import priors_of
from nkilib.kernels.decode.features import Features, stacked_heads
from nkilib.kernels.geometry import Geometry, Heads
from nkilib.kernels.hardware import TILE, indexed_rows, sbuf
from nkilib.kernels.lanes import apply, combine, pick, quotient, ramp, remainder
from nkilib.kernels.moves import tensor_transpose
from nkilib.kernels.slots import Slots, slots_to_write
from nkilib.kernels.tables import look_up_each

_FEATURES_PER_WRITE = 512  # bounds SBUF whatever the head count


@dataclass
class Destination(nl.NKIObject):
    """Where a tile of whole sequences goes. Thus no pair of keys straddles two tiles."""

    start: int  # among the tokens of all sequences
    count: int
    slots: Slots  # for `indexed_rows(count)` tokens


def find_destinations(
    shape: Geometry, cache: Cache, sequences: tuple[int, int]
) -> list[Destination]:
    first, stop = sequences
    step = TILE // shape.tokens
    destinations = []
    for sequence in range(first, stop, step):
        count = (min(stop, sequence + step) - sequence) * shape.tokens
        tokens = ramp(indexed_rows(count), 1, sequence * shape.tokens, 1, 0)
        owners = quotient(tokens, shape.tokens)
        steps = remainder(tokens, owners, shape.tokens)
        positions = combine(priors_of(cache, owners), nl.multiply, 1.0, nl.add, steps)
        places = look_up_each(cache, owners, positions)
        if indexed_rows(count) > count:  # steps past a sequence's last are dropped
            is_padding = apply(tokens, nl.greater_equal, float(sequence * shape.tokens + count))
            steps = combine(is_padding, nl.multiply, float(shape.tokens), nl.add, steps)
        length = float(shape.tokens)
        if cache.seq_lens != None:
            length = apply(pick(cache.lengths[: owners.shape[0], :], owners), nl.minimum, length)
        slots = slots_to_write(cache, places, steps, length, None)
        destinations.append(Destination(sequence * shape.tokens, count, slots))
    return destinations


def _token_major(
    features: Features, first_head: int, heads: int, where: Destination
) -> nl.NkiTensor:
    count = where.count
    d_head = features.shape.d_head
    start = where.start - features.wanted[0]
    result = sbuf((indexed_rows(count), heads, d_head), nl.bfloat16)
    if indexed_rows(count) > count:
        nisa.memset(dst=result, value=0.0, engine=nisa.engine.vector)
    for head in range(0, heads, TILE // d_head):
        stop = min(heads, head + TILE // d_head)
        source = stacked_heads(features, first_head + head, stop - head)
        dst = result[:count, head:stop, :].flatten_dims(1, 2).expand_dim(1)
        tensor_transpose(dst, [source[:, start : start + count]])
    return result


def store_new_tokens(features: Features, cache: Cache, destinations: list[Destination]) -> None:
    shape = features.shape
    step = _FEATURES_PER_WRITE // shape.d_head
    for where in destinations:
        for first in range(0, shape.kv_heads, step):
            count = min(step, shape.kv_heads - first)
            keys = _token_major(features, shape.q_heads + first, count, where)
            values = _token_major(features, shape.q_heads + shape.kv_heads + first, count, where)
            heads = Heads(0, 0, first, count)
            write = Write(cache, heads, keys, values, None, True, shape.tokens > 1, where.slots)
            begin_write(write)
            finish_write(write)
