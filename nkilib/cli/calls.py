"""The kernel calls that an attention layer would make for a workload."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from nkilib._backend.own_kernels import swa_fused_cte, swa_fused_tkg
from nkilib.layers.buckets import Buckets, plan_calls
from nkilib.layers.refusals import is_batch_too_large
from nkilib.workload import Workload

_Result = TypeVar("_Result")
_PER_SEQUENCE = ("hidden_states", "cos_cache", "sin_cache", "block_tables", "sink", "prior_tokens")


def layer_calls(
    workload: Workload, attempt: Callable[[Any, slice], _Result]
) -> Iterator[tuple[Any, slice, _Result]]:
    """Each call's kernel and sequences, and what `attempt` returns for them.

    Prefill is one call. Decode is split as a layer splits it, and further while the kernel
    refuses its size.
    """
    planned = plan_calls([workload.tokens] * workload.batch, Buckets(), lambda _: True)[0]
    kernel = swa_fused_tkg if planned.is_decode else swa_fused_cte
    first, most = 0, len(planned.pieces) if planned.is_decode else workload.batch
    while first < workload.batch:
        rows = slice(first, min(first + most, workload.batch))
        try:
            result = attempt(kernel, rows)
        except AssertionError as assertion:
            if most == 1 or not (planned.is_decode and is_batch_too_large(assertion)):
                raise
            most = (most + 1) // 2
            continue
        yield kernel, rows, result
        first = rows.stop


def some_sequences(workload: Workload, rows: slice) -> Workload:
    prior = workload.prior[rows] if isinstance(workload.prior, tuple) else workload.prior
    return replace(workload, batch=rows.stop - rows.start, prior=prior)


def arguments_of(arguments: dict[str, Any], rows: slice) -> dict[str, Any]:
    """The call for some sequences of a batch, sharing its caches."""
    split = (name for name in _PER_SEQUENCE if arguments[name] is not None)
    return arguments | {name: arguments[name][rows] for name in split if len(arguments[name]) > 1}
