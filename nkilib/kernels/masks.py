"""Masks on scores. Causality, the window and the prior's start all leave a row one run of keys."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import BANK, TILE, is_gen2, sbuf
from nkilib.kernels.lanes import apply
from nkilib.kernels.moves import repeat

# 2^100. A power of two keeps the penalty exactly 0 inside the run.
_PENALTY = 1.2676506002282294e30


@dataclass
class Mask(nl.NKIObject):
    """Row r sees the keys numbered first[r] to last[r], both included."""

    first: nl.NkiTensor  # SBUF [rows, 1] fp32
    last: nl.NkiTensor
    start: int  # the number of the first column
    penalty: Any  # trn1, which lacks range_select: SBUF [rows, width], 0 inside and huge outside


def column_numbers(width: int) -> Any:
    """What `make_mask` needs on trn1, for any mask up to this wide."""
    if not is_gen2():
        return None
    doubled = sbuf((TILE, width), nl.float32)
    nisa.iota(dst=doubled, pattern=[[2, width]])
    return doubled


def make_mask(
    first: nl.NkiTensor, last: nl.NkiTensor, start: int, width: int, numbers: Any
) -> Mask:
    if not is_gen2():
        return Mask(first, last, start, None)
    # |2 c - (first + last)| - (last - first) is twice the distance by which c misses the run.
    rows = first.shape[0]
    centre = apply(first, nl.add, last, nl.subtract, 2.0 * start)
    # Half a column of margin, since activations are approximations.
    length = apply(apply(first, nl.subtract, last), nl.subtract, 1.0, nl.multiply, _PENALTY)
    penalty = sbuf((rows, width), nl.bfloat16)
    for column in range(0, width, 2 * BANK):
        stop = min(width, column + 2 * BANK)
        distance = sbuf((rows, stop - column), nl.float32)
        nisa.activation(distance, nl.abs, numbers[:rows, column:stop], bias=centre, scale=-1.0)
        nisa.activation(penalty[:, column:stop], nl.relu, distance, bias=length, scale=_PENALTY)
    return Mask(first, last, start, penalty)


def part_of(mask: Mask, start: int, stop: int) -> Mask:
    """The mask of some of a mask's columns."""
    penalty = None if mask.penalty == None else mask.penalty[:, start:stop]
    return Mask(mask.first, mask.last, mask.start + start, penalty)


def evict_scores(dst: nl.NkiTensor, sums: nl.NkiTensor, mask: Any, peaks: nl.NkiTensor) -> bool:
    """Move [rows, heads, keys] out of PSUM, masked. Returns whether that also filled `peaks`."""
    heads = dst.shape[1]
    if mask != None and mask.penalty != None:
        nisa.tensor_tensor(
            dst=dst, data1=sums, data2=repeat(mask.penalty, 1, heads), op=nl.subtract
        )
        return False
    for head in range(heads):
        if mask == None:
            nisa.tensor_scalar_reduce(
                dst=dst[:, head, :],
                data=sums[:, head, :],
                op0=nl.multiply,
                operand0=1.0,
                reduce_op=nl.maximum,
                reduce_res=peaks[:, head, :],
            )
        else:
            nisa.range_select(
                dst=dst[:, head, :],
                on_true_tile=sums[:, head, :],
                comp_op0=nl.greater_equal,
                comp_op1=nl.less_equal,
                bound0=mask.first,
                bound1=mask.last,
                reduce_res=peaks[:, head, :],
                range_start=mask.start,
            )
    return True
