"""The hook on the input: from hidden states in HBM to what the QKV projection multiplies."""

from nkilib.kernels.spec.variant import Variant
from nkilib.kernels.tile.tasks import PipelineStep
from nkilib.kernels.tile.transpose import load_transposed
from nkilib.kernels.tile.types import Span, Tensor


def load_input(
    variant: Variant, dst: Tensor, hidden: Tensor, features: Span, isolates: bool
) -> PipelineStep:
    """Fill `dst`, SBUF [128 (feature), slices, tokens] bf16, with some features of `hidden`.

    `hidden` is HBM [up to 128 tokens, hidden size]. It has all features, as a norm needs, even
    where two cores split them. To change the input, append tasks to the step's work.
    """
    return load_transposed(dst, hidden[:, features[0] : features[1]], isolates)
