"""How every probe kernel takes its inputs and hands back its result."""

import nki.isa as nisa
import nki.language as nl

from nkilib.kernels.tile.hardware import TILE, core_count, core_index


def loaded(source: nl.NkiTensor) -> nl.NkiTensor:
    tile = nl.ndarray(source.shape, dtype=source.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def in_scratch(source: nl.NkiTensor) -> nl.NkiTensor:
    """A copy in the core's own HBM."""
    scratch = nl.ndarray(source.shape, dtype=source.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(dst=_across_partitions(scratch), src=loaded(_across_partitions(source)))
    return scratch


def _across_partitions(tensor: nl.NkiTensor) -> nl.NkiTensor:
    return tensor.reshape((TILE, tensor.size // TILE))


def published(result: nl.NkiTensor) -> nl.NkiTensor:
    """A new output [cores, ...] to which each core writes its own result, from any memory."""
    tile = result
    if result.buffer == nl.psum:
        tile = nl.ndarray(result.shape, dtype=result.dtype, buffer=nl.sbuf)
        nisa.tensor_copy(dst=tile, src=result, engine=nisa.engine.vector)
    elif result.buffer != nl.sbuf:
        tile = loaded(_across_partitions(result))
    output = nl.ndarray((core_count(),) + result.shape, dtype=tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=output.reshape((core_count(),) + tile.shape)[core_index()], src=tile)
    return output
