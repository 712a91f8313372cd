"""The selective scan of AWS's Mamba tutorial, in its three loop orders.

delta and u are [channels, tokens], a is [channels, states], b and c are [states, tokens].
A row of b or c reaches all partitions through the Tensor engine, as in AWS's profiles.
"""

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import BANK, TILE, Tensor, combined, hbm, load, part, psum, sbuf


def _filled(shape: tuple[int, int], value: float) -> Tensor:
    tile = sbuf(shape)
    nisa.memset(dst=tile, value=value, engine=nisa.engine.vector)
    return tile


def _times_row(data: Tensor, row: Tensor, ones: Tensor) -> Tensor:
    loaded, spread = load(row), psum(data.shape)
    for i in range(data.shape[1] // BANK):
        bank = part(i, BANK)
        nisa.nc_matmul(dst=spread[:, bank], stationary=ones, moving=loaded[:, bank])
    return combined(nl.multiply, data, spread)


def _add_state(
    total: Tensor,
    delta: Tensor,
    drive: Tensor,
    a: Tensor,
    rows: tuple[Tensor, Tensor],
    ones: Tensor,
    initial: Tensor,
) -> Tensor:
    """Add one state's share to `total` and return the scan. `drive` is delta times u."""
    decay, state = sbuf(delta.shape), sbuf(delta.shape)
    nisa.activation(dst=decay, op=nl.exp, data=delta, scale=a)
    inputs = _times_row(drive, rows[0], ones)
    nisa.tensor_tensor_scan(
        dst=state, data0=decay, data1=inputs, initial=initial, op0=nl.multiply, op1=nl.add
    )
    nisa.tensor_tensor(dst=total, data1=total, data2=_times_row(state, rows[1], ones), op=nl.add)
    return state


@nki.jit
def states_outermost(delta: Tensor, u: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The first version: delta and u are loaded again for every state."""
    out, ones = hbm(delta.shape), _filled((1, TILE), 1.0)
    totals = [_filled((TILE, delta.shape[1]), 0.0) for _ in range(delta.shape[0] // TILE)]
    for s in range(a.shape[1]):
        rows = (b[s : s + 1, :], c[s : s + 1, :])
        for i, total in enumerate(totals):
            step, rate = load(delta[part(i), :]), load(a[part(i), s : s + 1])
            drive = combined(nl.multiply, step, load(u[part(i), :]))
            _add_state(total, step, drive, rate, rows, ones, 0.0)
    for i, total in enumerate(totals):
        nisa.dma_copy(dst=out[part(i), :], src=total)
    return out


@nki.jit
def channels_outermost(
    delta: Tensor, u: Tensor, a: Tensor, b: Tensor, c: Tensor, width: int, hoist: bool = False
) -> Tensor:
    """The later versions, scanning `width` tokens at a time.

    `hoist` forms delta times u once for all states, as a compiler may; the source does not.
    """
    out, ones = hbm(delta.shape), _filled((1, TILE), 1.0)
    pieces = delta.shape[1] // width
    for i in range(delta.shape[0] // TILE):
        total = _filled((TILE, delta.shape[1]), 0.0)
        steps, inputs = load(delta[part(i), :]), load(u[part(i), :])
        drives = combined(nl.multiply, steps, inputs) if hoist else None
        for s in range(a.shape[1]):
            rate, carried = load(a[part(i), s : s + 1]), 0.0
            for j in range(pieces):
                piece = part(j, width)
                step, rows = steps[:, piece], (b[s : s + 1, piece], c[s : s + 1, piece])
                if drives is None:
                    drive = combined(nl.multiply, step, inputs[:, piece])
                else:
                    drive = drives[:, piece]
                state = _add_state(total[:, piece], step, drive, rate, rows, ones, carried)
                carried = state[:, width - 1 : width]
        nisa.dma_copy(dst=out[part(i), :], src=total)
    return out
