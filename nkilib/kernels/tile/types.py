"""The names that annotations use. Local variables must not: NKI's parser evaluates theirs."""

from typing import TYPE_CHECKING, TypeVar

import nki.language as nl

if TYPE_CHECKING:
    from nki.language import (
        Operator as Operator,  # nl.add and so on; only our stubs name their type
    )
else:
    Operator = object

Tensor = nl.NkiTensor
DType = str  # nl.bfloat16 and so on
Scalar = Tensor | float  # a constant, or one value per partition as [P, 1]
Span = tuple[int, int]  # start, stop

T = TypeVar("T")
U = TypeVar("U")


def known(value: T | None) -> T:
    """An optional field that an earlier stage has filled."""
    assert value != None, "internal error: a stage ran before the one that it depends on"
    return value
