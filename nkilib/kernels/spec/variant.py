"""What sets one model's attention apart from another's. A new option starts here.

Each field has the name of a kernel argument. The functions in `nkilib.kernels.hooks` act on them.
"""

from dataclasses import dataclass

import nki.language as nl

from nkilib.kernels.spec.checks import expect
from nkilib.kernels.spec.geometry import Geometry, geometry
from nkilib.kernels.spec.support import MAX_CONTEXT, MIN_SCALE, SOFTMAXES
from nkilib.kernels.tile.types import Tensor


@dataclass(frozen=True)
class Variant(nl.NKIObject):
    scale: float = 1.0
    sliding_window: int = 128  # 0 is full attention
    sink: Tensor | None = None  # HBM [batch, query heads]
    cos_cache: Tensor | None = None  # HBM [batch, tokens, d]; None for no RoPE
    sin_cache: Tensor | None = None
    softmax: str = "exact"  # "bounded" lets a schedule estimate the row max


def check_rope(variant: Variant, batch: int, tokens: int, d_head: int) -> None:
    expect("cos_cache", variant.cos_cache, [(batch, tokens, d_head)], [nl.float32, nl.bfloat16])
    expect("sin_cache", variant.sin_cache, [(batch, tokens, d_head)], [nl.float32, nl.bfloat16])


def check_variant(
    variant: Variant,
    sizes: tuple[int, int, int],
    heads: tuple[int, int, int],
    capacity: int,
    is_padded: bool,
) -> Geometry:
    """Check the options of attention itself. The other arguments are those of `geometry`."""
    window = variant.sliding_window
    assert window >= 0, f"sliding_window is {window}; it must be positive, or 0 for full attention"
    assert variant.scale >= MIN_SCALE, (
        f"scale is {variant.scale}; it must be positive, and at least {MIN_SCALE}"
    )
    assert variant.softmax in SOFTMAXES, (
        f"softmax is {variant.softmax}; it must be exact or bounded"
    )
    if variant.sink != None:
        expect("sink", variant.sink, [(sizes[0], heads[0])], [nl.float32])
    shape = geometry(sizes, heads, window, capacity, is_padded)
    assert shape.window <= MAX_CONTEXT, (
        f"sliding_window is {window} and block_tables covers {capacity} positions; the "
        f"limit on the keys that a query may see is {MAX_CONTEXT}, so narrow one of them"
    )
    return shape
