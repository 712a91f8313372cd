"""The hook on Q and K: from the projection's sums to what is attended with and cached."""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.matmul.rope import RopeTables, rotate
from nkilib.kernels.spec.heads import HeadLayout
from nkilib.kernels.spec.variant import Variant
from nkilib.kernels.tile.copies import scalar_copy
from nkilib.kernels.tile.tasks import Task
from nkilib.kernels.tile.types import Tensor


@dataclass
class ProjectedQK(nl.NKIObject):
    """Consecutive heads, those of Q before those of K, with the bias added.

    Prefill's are token-major, [tokens, heads, d]. Decode's are feature-major, [128 (feature),
    tiles, tokens]. Its last tile may end with a head of V, which is copied out of `sums` after the
    hook. So change in place only the first `q_heads + k_heads`.
    """

    sums: Tensor  # PSUM, fp32
    result: Tensor  # SBUF, bf16
    q_heads: int  # how many of them are of Q
    k_heads: int  # and of K
    layout: HeadLayout
    is_feature_major: bool
    rope: RopeTables | None


def transform_qk(variant: Variant, qk: ProjectedQK) -> list[Task]:
    """Fill `qk.result`. Read the sums now, to free PSUM; what is returned may run later."""
    if qk.rope == None:
        scalar_copy(qk.result, qk.sums)
        return []
    return rotate(qk.result, qk.sums, qk.rope)
