"""Masks on scores. Causality, the window and the prior's start all leave a row one run of keys."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.softmax.folding import Fold, make_fold
from nkilib.kernels.spec.geometry import Geometry
from nkilib.kernels.spec.window import visible_columns
from nkilib.kernels.tile.copies import repeat
from nkilib.kernels.tile.elementwise import iota, scalar_op, scalar_tensor_op
from nkilib.kernels.tile.hardware import BANK, TILE, is_gen2, sbuf
from nkilib.kernels.tile.types import Tensor

# 2^100. A power of two keeps the penalty exactly 0 inside the run.
PENALTY = 1.2676506002282294e30


@dataclass
class Mask(nl.NKIObject):
    """Row r sees the keys numbered first[r] to last[r], both included."""

    first: Tensor  # SBUF [rows, 1] fp32
    last: Tensor
    start: int  # the number of the first column
    penalty: Tensor | None  # for trn1, which lacks range_select: [rows, width], 0 inside the run


def column_numbers(width: int) -> Tensor | None:
    """What `make_mask` needs on trn1, for any mask up to this wide."""
    return iota(TILE, width, 0, 0, 2) if is_gen2() else None


def make_mask(first: Tensor, last: Tensor, start: int, width: int, numbers: Tensor | None) -> Mask:
    if numbers == None:
        return Mask(first, last, start, None)
    # |2 c - (first + last)| - (last - first) is twice the distance by which c misses the run.
    rows = first.shape[0]
    centre = scalar_op(first, nl.add, last, nl.subtract, 2.0 * start)
    # Half a column of margin, since activations are approximations.
    length = scalar_op(scalar_op(first, nl.subtract, last), nl.subtract, 1.0, nl.multiply, PENALTY)
    penalty = sbuf((rows, width), nl.bfloat16)
    for column in range(0, width, 2 * BANK):
        stop = min(width, column + 2 * BANK)
        distance = sbuf((rows, stop - column), nl.float32)
        nisa.activation(distance, nl.abs, numbers[:rows, column:stop], bias=centre, scale=-1.0)
        nisa.activation(penalty[:, column:stop], nl.relu, distance, bias=length, scale=PENALTY)
    return Mask(first, last, start, penalty)


def part_of(mask: Mask, start: int, stop: int) -> Mask:
    """The mask of some of a mask's columns."""
    penalty = None if mask.penalty == None else mask.penalty[:, start:stop]
    return Mask(mask.first, mask.last, mask.start + start, penalty)


@dataclass
class WindowMasks(nl.NKIObject):
    """Prefill's masks. Most repeat from tile to tile, and are made once."""

    shape: Geometry
    made: dict[str, Mask]
    made_fold: Fold | None = None

    def of_tile(self, query_tile: int, key_tile: int, width: int) -> Mask | None:
        """For `width` keys from `key_tile` on; None if every query sees all of them."""
        first, last = visible_columns(self.shape, query_tile, key_tile, width)
        if first == -TILE and last == width:
            return None
        name = f"{first} {last} {width}"
        if self.made.get(name) == None:
            self.made[name] = _diagonal_mask(iota(TILE, 1, first, 1, 0), last, width)
        return self.made[name]

    def of_first_tile(self, prior: Tensor) -> Mask:
        """For tiles -1 and 0. The window also stops at position 0, if the prior is short."""
        first, last = visible_columns(self.shape, 0, -1, 2 * TILE)
        start = scalar_op(prior, nl.multiply, -1.0, nl.add, float(TILE))
        firsts = scalar_tensor_op(start, nl.maximum, 0.0, nl.maximum, iota(TILE, 1, first, 1, 0))
        return _diagonal_mask(firsts, last, 2 * TILE)

    def fold(self) -> Fold:
        if self.made_fold == None:
            self.made_fold = make_fold()
        return self.made_fold


def _diagonal_mask(firsts: Tensor, last: int, width: int) -> Mask:
    return make_mask(firsts, iota(TILE, 1, last, 1, 0), 0, width, column_numbers(width))


def apply_mask(dst: Tensor, scores: Tensor, mask: Mask | None, row_max: Tensor) -> bool:
    """Copy [rows, heads, keys] to SBUF, masked. Returns whether that also filled `row_max`."""
    heads = dst.shape[1]
    if mask != None and mask.penalty != None:
        nisa.tensor_tensor(dst, scores, repeat(mask.penalty, 1, heads), nl.subtract)
        return False
    for head in range(heads):
        if mask == None:
            nisa.tensor_scalar_reduce(
                dst=dst[:, head, :],
                data=scores[:, head, :],
                op0=nl.multiply,
                operand0=1.0,
                reduce_op=nl.maximum,
                reduce_res=row_max[:, head, :],
            )
        else:
            nisa.range_select(
                dst=dst[:, head, :],
                on_true_tile=scores[:, head, :],
                comp_op0=nl.greater_equal,
                comp_op1=nl.less_equal,
                bound0=mask.first,
                bound1=mask.last,
                reduce_res=row_max[:, head, :],
                range_start=mask.start,
            )
    return True


def zero_unseen(probabilities: Tensor, shape: Geometry, query_tile: int, key_tile: int) -> None:
    """Mask a key-major tile, [key, heads * query]. Selecting also removes what overflowed."""
    first, last = visible_columns(shape, query_tile, key_tile, TILE)
    heads = probabilities.shape[1] // TILE
    for edge in ((last < TILE, 1, last), (first > -TILE, -1, -first)):
        is_cut, sign, offset = edge
        if is_cut:
            nisa.affine_select(
                dst=probabilities,
                pattern=[[0, heads], [sign, TILE]],
                channel_multiplier=-sign,
                on_true_tile=probabilities,
                on_false_value=0.0,
                cmp_op=nl.greater_equal,
                offset=offset,
            )
