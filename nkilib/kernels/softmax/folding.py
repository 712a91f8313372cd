"""Folding: with a window of exactly one tile, two triangles of scores make one square.

Query i sees keys 0..i of its own tile and keys i + 1..127 of the tile before, so each column of
the two tiles is used once. Softmax and the transpose then take half the work. It pays on trn1,
where the Tensor engine has to do the transposing.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.copies import repeat, scalar_copy
from nkilib.kernels.tile.elementwise import iota, scalar_op
from nkilib.kernels.tile.hardware import TILE
from nkilib.kernels.tile.types import Tensor


@dataclass
class Fold(nl.NKIObject):
    """1 where the key belongs to the query's own tile."""

    by_query: Tensor  # SBUF [128 (query), 2, 2, 128 (key)] uint8, for four heads (rule R14)
    by_key: Tensor  # SBUF [128 (key), 128 (query)] bf16


def make_fold() -> Fold:
    row_less_column = iota(TILE, TILE, 0, 1, -1)
    return Fold(
        scalar_op(
            repeat(repeat(row_less_column, 1, 2), 1, 2), nl.greater_equal, 0.0, dtype=nl.uint8
        ),
        scalar_op(row_less_column, nl.less_equal, 0.0, dtype=nl.bfloat16),
    )


def fold_scores(dst: Tensor, scores: Tensor, fold: Fold) -> None:
    """SBUF [queries, pairs, heads, 128] from scores [..., 256], the older tile first."""
    scalar_copy(dst, scores[..., :TILE])
    is_own = fold.by_query[:, : dst.shape[1], : dst.shape[2], :]
    nisa.tensor_copy_predicated(dst=dst, src=scores[..., TILE:], predicate=is_own)


def unfold(older: Tensor, own: Tensor, fold: Fold) -> None:
    """Move the own tile's part of folded probabilities [keys, heads, queries] out of `older`."""
    is_own = repeat(fold.by_key, 1, own.shape[1])
    nisa.tensor_tensor(dst=own, data1=older, data2=is_own, op=nl.multiply)
    nisa.tensor_tensor(dst=older, data1=older, data2=own, op=nl.subtract)
