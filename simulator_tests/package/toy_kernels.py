"""Kernels just large enough to show what a launch does with arguments and results."""

from nkilib._backend.which_nki import ensure_nki

ensure_nki()

import nki  # noqa: E402
import nki.isa as nisa  # noqa: E402
import nki.language as nl  # noqa: E402


def _exchange(source, state):
    """Store ``source`` in ``state``, and return what was there. Each core takes its own rows."""
    previous = nl.ndarray(state.shape, state.dtype, buffer=nl.shared_hbm)
    count = state.shape[0] // nl.num_programs()
    rows = nl.ds(nl.program_id(0) * count, count)
    lacks_e4m3fn = nisa.get_nc_version() < nisa.nc_version.gen4
    dtype = nl.float8_e4m3 if lacks_e4m3fn and state.dtype == nl.float8_e4m3fn else state.dtype
    old = nl.ndarray((count, state.shape[1]), dtype, buffer=nl.sbuf)
    new = nl.ndarray((count, state.shape[1]), dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=old, src=state[rows, :])
    nisa.dma_copy(dst=new, src=source[rows, :])
    nisa.dma_copy(dst=previous[rows, :], src=old)
    nisa.dma_copy(dst=state[rows, :], src=new)
    return previous, state


@nki.jit
def exchange(update, cache, refuse=False):
    assert not refuse, "refuse is set"
    return _exchange(update, state=cache)
