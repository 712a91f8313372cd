"""Decode's cache write: the new tokens of all sequences, turned token-major, a tile at a time."""

import nki.language as nl

from nkilib.kernels.cache import Cache
from nkilib.kernels.cache_write import Write, begin_write
from nkilib.kernels.decode.cohorts import priors_of
from nkilib.kernels.decode.features import Features, stacked_heads
from nkilib.kernels.geometry import Geometry, all_heads
from nkilib.kernels.hardware import TILE, core_count, core_index, sbuf, share
from nkilib.kernels.lanes import combine, quotient, ramp, remainder
from nkilib.kernels.moves import tensor_transpose
from nkilib.kernels.slots import slots_to_write
from nkilib.kernels.tables import look_up_each


def plan_writes(shape: Geometry, cache: Cache) -> list[tuple[Write, int]]:
    """Find the slots of this core's sequences. Returns writes, each with its first token."""
    first, stop = share(shape.batch, core_index(), core_count())
    step = TILE // shape.tokens  # whole sequences, so that a pair of keys never straddles tiles
    writes = []
    for sequence in range(first, stop, step):
        count = (min(stop, sequence + step) - sequence) * shape.tokens
        tokens = ramp(count, 1, sequence * shape.tokens, 1, 0)
        sequences = quotient(tokens, shape.tokens)
        steps = remainder(tokens, sequences, shape.tokens)
        positions = combine(priors_of(cache, sequences), nl.multiply, 1.0, nl.add, steps)
        places = look_up_each(cache, sequences, positions)
        size = (count, shape.kv_heads, shape.d_head)
        keys = sbuf(size, nl.bfloat16)
        write = Write(
            cache, all_heads(shape), keys, sbuf(size, nl.bfloat16), None, True, shape.tokens > 1
        )
        write.slots = slots_to_write(cache, places, steps, shape.tokens, None)
        writes.append((write, sequence * shape.tokens))
    return writes


def _token_major(dst: nl.NkiTensor, features: Features, first_head: int, start: int) -> None:
    count, heads, d_head = dst.shape
    for head in range(0, heads, TILE // d_head):
        stop = min(heads, head + TILE // d_head)
        source = stacked_heads(features, first_head + head, stop - head)[:, start : start + count]
        tensor_transpose(dst[:, head:stop, :].flatten_dims(1, 2).expand_dim(1), [source])


def begin_writes(writes: list[tuple[Write, int]], features: Features) -> None:
    shape = features.shape
    for entry in writes:
        write, start = entry
        _token_major(write.keys, features, shape.q_heads, start)
        _token_major(write.values, features, shape.q_heads + shape.kv_heads, start)
        begin_write(write, 0)
