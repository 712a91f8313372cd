"""Names for annotating kernels, where NKI 0.5 to 0.7 have none in common."""

from typing import TYPE_CHECKING, TypeAlias

DType: TypeAlias = str  # nl.bfloat16 and its like

if TYPE_CHECKING:
    from nkilib.sim.operators import Operator as Operator  # nl.add, nl.exp and their like
else:
    Operator = object
