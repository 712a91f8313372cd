"""One long sequence on two cores: each attends to half of the keys, and they merge the results."""

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.attention import LARGEST_SINK, Softmax
from nkilib.kernels.hardware import TILE, sbuf
from nkilib.kernels.lanes import apply, combine
from nkilib.kernels.moves import from_other_core, scalar_copy


def floor_peak(rows: int) -> nl.NkiTensor:
    """The first `negated_peak` of the half that has neither the sink nor the new tokens.

    That half may see no key at all, and then this stand-in for a sink keeps its sum above 0.
    """
    peak = sbuf((rows, 1), nl.float32)
    nisa.memset(dst=peak, value=LARGEST_SINK, engine=nisa.engine.vector)
    return peak


def merged_with_other_core(state: Softmax) -> nl.NkiTensor:
    """The attention over both halves as [rows, d], from the finished softmax of one head."""
    rows, _, depth = state.output.shape
    own = sbuf((TILE, depth + 2), nl.float32)  # a row's result, its negated peak, and its sum
    nisa.memset(dst=own, value=0.0, engine=nisa.engine.vector)
    scalar_copy(own[:rows, depth : depth + 1], state.negated_peak)
    scalar_copy(own[:rows, depth + 1 :], state.total)
    scalar_copy(own[:rows, :depth], state.output[:, 0, :])
    halves = [own[:rows], from_other_core(own)[:rows]]

    other_peak = halves[1][:, depth : depth + 1]
    peak = combine(state.negated_peak, nl.multiply, 1.0, nl.minimum, other_peak)
    shares = []
    for half in halves:
        decay = sbuf((rows, 1), nl.float32)
        nisa.activation(decay, nl.exp, half[:, depth : depth + 1], bias=peak, scale=-1.0)
        shares.append(apply(decay, nl.multiply, half[:, depth + 1 :]))
    inverse = apply(shares[0], nl.add, shares[1])
    nisa.reciprocal(dst=inverse, data=inverse)
    first = apply(halves[0][:, :depth], nl.multiply, shares[0])
    both = combine(halves[1][:, :depth], nl.multiply, shares[1], nl.add, first)
    return apply(both, nl.multiply, inverse)
