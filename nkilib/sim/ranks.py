"""The most dimensions, the partition's included, that NKI 0.7's reference gives each instruction.

It does not say that contiguous dimensions are joined first, so a view counts as it is shaped.
"""

from collections.abc import Sequence
from typing import Any

from nkilib.sim import dtypes
from nkilib.sim.errors import strict_violation
from nkilib.sim.operand import Operand

_BY_RANK = {
    3: "activate2 affine_select range_select scalar_tensor_tensor select_reduce tensor_tensor_scan",
    4: "activation dropout exponential nc_matmul rand2 tensor_copy_predicated tensor_scalar "
    "tensor_scalar_cumulative tensor_scalar_reduce tensor_tensor",
    5: "iota local_gather memset nc_n_gather nc_stream_shuffle reciprocal rng tensor_copy "
    "tensor_partition_reduce tensor_reduce",
}
# Of the results, and of the inputs.
_LIMITS = {
    **{name: (rank, rank) for rank, names in _BY_RANK.items() for name in names.split()},
    **dict.fromkeys(("bn_aggr", "bn_stats", "max8"), (3, 5)),
    "nc_transpose": (2, 5),
    "sequence_bounds": (4, 3),
}


def _is_address_arithmetic(op0: str | None, dst: Operand, data: Operand) -> bool:
    """The reference names these patterns without listing them, so this is a cautious reading."""
    return op0 in ("add", "multiply") and {dst.dtype, data.dtype} <= dtypes.INT32


def check_ranks(
    name: str, engine: str, writes: Sequence[Operand], reads: Sequence[Any], op0: str | None
) -> None:
    if name not in _LIMITS:
        return
    limits = _LIMITS[name]
    if name == "nc_transpose" and engine == "tensor":
        limits = 2, 4
    elif name == "tensor_scalar" and _is_address_arithmetic(op0, writes[0], reads[0]):
        limits = 3, 3
    for operands, limit in zip((writes, reads), limits, strict=True):
        for operand in operands:
            if isinstance(operand, Operand) and len(operand.shape) > limit:
                raise strict_violation(
                    "P9", f"NKI 0.7 takes at most {limit} dimensions here, not {operand}"
                )
