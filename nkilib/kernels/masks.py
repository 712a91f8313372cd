"""Masks on scores. Causality, the window and the prior's start all leave a row one run of keys."""

from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.hardware import is_gen2, sbuf
from nkilib.kernels.lanes import apply, combine, ramp
from nkilib.kernels.moves import repeat

# 2^100. A power of two keeps the penalty exactly 0 inside the run.
_PENALTY = 1.2676506002282294e30


@dataclass
class Mask(nl.NKIObject):
    """Row r sees the columns from first[r] to last[r], both included."""

    first: nl.NkiTensor  # SBUF [rows, 1] fp32
    last: nl.NkiTensor
    penalty: Any  # trn1, which lacks range_select: SBUF [rows, width], 0 inside and huge outside


def make_mask(first: nl.NkiTensor, last: nl.NkiTensor, width: int) -> Mask:
    if not is_gen2():
        return Mask(first, last, None)
    # |2 c - (first + last)| - (last - first) is twice the distance by which c misses the run.
    rows = first.shape[0]
    centre = combine(first, nl.multiply, -1.0, nl.subtract, last)
    length = apply(first, nl.subtract, last, nl.multiply, _PENALTY)
    distance = ramp(rows, width, 0, 0, 2)
    nisa.activation(dst=distance, op=nl.abs, data=distance, bias=centre)
    penalty = sbuf((rows, width), nl.bfloat16)
    nisa.activation(dst=penalty, op=nl.relu, data=distance, scale=_PENALTY, bias=length)
    return Mask(first, last, penalty)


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
            )
    return True
