"""The hook on the scores: a logit is `logit_scale` times `modify_scores` of Q.T K.

The scale stands apart because the exponential applies it at no cost.
"""

from nkilib.kernels.spec.variant import Variant
from nkilib.kernels.tile.types import Tensor


def logit_scale(variant: Variant) -> float:
    return float(variant.scale)


def modifies_scores(variant: Variant) -> bool:
    """Whether `modify_scores` does anything. If not, a matmul can also subtract the row max."""
    return False


def modify_scores(variant: Variant, scores: Tensor) -> Tensor:
    """Map a PSUM tile of Q.T K, element by element, to itself or to a new fp32 tile in SBUF.

    The tile may be query-major or key-major, and is not yet masked.
    """
    return scores
