"""Where several tokens share a tile of scores: which of them saw a value that had to be zeroed."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.finite import LIMIT_BITS, poison, zero_unbounded
from nkilib.kernels.hardware import TILE, matmul, psum, sbuf
from nkilib.kernels.lanes import apply, quotient, ramp
from nkilib.kernels.moves import converted


@dataclass
class Faults(nl.NKIObject):
    flags: nl.NkiTensor  # SBUF [128, this core's tokens] bf16: a token is bad if any row is not 0
    owners: nl.NkiTensor  # SBUF [128 (run), tokens of a cohort]: 1 if both are of one sequence


def new_faults(tokens: int, steps: int, cohort_tokens: int, runs: int) -> Faults:
    """For sequences of `steps` new tokens and `runs` runs of cached ones."""
    flags = sbuf((TILE, tokens), nl.bfloat16)
    nisa.memset(dst=flags, value=0.0, engine=nisa.engine.vector)
    of_run = converted(quotient(ramp(TILE, 1, 0, 1, 0), max(1, runs)), nl.float32)
    of_token = quotient(ramp(TILE, cohort_tokens, 0, 0, 1), steps)
    return Faults(flags, apply(of_token, nl.equal, of_run))


def without_faults(faults: Faults, features: nl.NkiTensor) -> nl.NkiTensor:
    """A copy of K or V of the new tokens, [depth, tokens], with bad elements zeroed and noted."""
    result = sbuf(features.shape, nl.bfloat16)
    magnitudes = zero_unbounded(result, features)
    flags = faults.flags[: features.shape[0], :]
    nisa.scalar_tensor_tensor(flags, magnitudes, nl.greater_equal, LIMIT_BITS, nl.maximum, flags)
    return result


def note_runs(faults: Faults, mask: nl.NkiTensor, start: int, stop: int) -> None:
    """Note the runs that a row mask zeroed, in the cohort of the tokens start:stop."""
    runs = mask.shape[0]
    flags = faults.flags[:runs, start:stop]
    is_bad = apply(mask, nl.add, 1.0)
    owners = faults.owners[:runs, : stop - start]
    nisa.scalar_tensor_tensor(flags, owners, nl.multiply, is_bad, nl.maximum, flags)


def poison_by_token(faults: Faults, steps: int) -> nl.NkiTensor:
    """SBUF [1, tokens]: infinite for the bad tokens and the later ones of their sequences."""
    ones = sbuf((TILE, 1), nl.bfloat16)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.vector)
    counts = psum((1, faults.flags.shape[1]))
    matmul(counts, ones, faults.flags)
    result = poison(counts)
    by_step = result.reshape_dim(1, (result.shape[1] // steps, steps))
    for step in range(1, steps):
        own = by_step[:, :, step]
        nisa.tensor_tensor(dst=own, data1=own, data2=by_step[:, :, step - 1], op=nl.add)
    return result
