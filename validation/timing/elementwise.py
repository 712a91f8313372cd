"""fp32 kernels bound by Vector and Scalar, with prebuilt descriptors."""

from collections.abc import Callable
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import BANK, TILE, Tensor, combined, hbm, load, part, sbuf

_PREBUILT = nisa.dge_mode.none
_WIDTH = 2 * BANK


def _scalar(data: Tensor, op: Any = nl.copy, scale: float = 1.0, bias: Any = None) -> Tensor:
    result = sbuf(data.shape)
    nisa.activation(dst=result, op=op, data=data, scale=scale, bias=bias)
    return result


def _filled(value: float) -> Tensor:
    column = sbuf((TILE, 1))
    nisa.memset(dst=column, value=value)
    return column


def _inverse(data: Tensor) -> Tensor:
    result = sbuf(data.shape)
    nisa.reciprocal(dst=result, data=data)
    return result


def _mapped(operands: Callable[..., tuple[Tensor, Tensor]], op: Any, *inputs: Tensor) -> Tensor:
    """Load [128, 1024] of each input, and join `operands` of each 512 columns with `op`."""
    out = hbm(inputs[0].shape)
    for i in range(out.shape[0] // TILE):
        for j in range(out.shape[1] // _WIDTH):
            where = (part(i), part(j, _WIDTH))
            tiles, result = [load(x[where], _PREBUILT) for x in inputs], sbuf((TILE, _WIDTH))
            for half in (part(0, BANK), part(1, BANK)):
                left, right = operands(*(tile[:, half] for tile in tiles))
                nisa.tensor_tensor(dst=result[:, half], data1=left, data2=right, op=op)
            nisa.dma_copy(dst=out[where], src=result, dge_mode=_PREBUILT)
    return out


@nki.jit
def silu(x: Tensor) -> Tensor:
    """Two Scalar instructions, a reciprocal and a product."""
    one = _filled(1.0)

    def factors(tile: Tensor) -> tuple[Tensor, Tensor]:
        return tile, _inverse(_scalar(_scalar(tile, nl.exp, -1.0), bias=one))

    return _mapped(factors, nl.multiply, x)


@nki.jit
def adamw(weight: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Eight Scalar instructions, a reciprocal and six with two tiles."""
    epsilon = _filled(1e-8)

    def terms(w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        decayed = combined(nl.subtract, w, _scalar(w, scale=1e-5))
        m = combined(nl.add, _scalar(m, scale=0.9), _scalar(g, scale=0.1))
        step = _scalar(m, scale=0.01)
        v = combined(
            nl.add, _scalar(v, scale=0.999), combined(nl.multiply, _scalar(g, scale=1e-3), g)
        )
        spread = _scalar(_scalar(v, nl.sqrt, 1e3), bias=epsilon)
        return decayed, combined(nl.multiply, step, _inverse(spread))

    return _mapped(terms, nl.subtract, weight, gradient, mean, variance)


@nki.jit
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [128, tokens], and cos and sin [64, tokens]: one copy, four products and two sums."""
    out, low, high = hbm(x.shape), part(0, TILE // 2), part(1, TILE // 2)

    def half() -> Tensor:
        return sbuf((TILE, BANK))[low, :]  # so that all operands start at one partition

    for j in range(x.shape[1] // BANK):
        tokens = part(j, BANK)
        tile, c, s, second = load(x[:, tokens], _PREBUILT), half(), half(), half()
        nisa.dma_copy(dst=c, src=cos[:, tokens], dge_mode=_PREBUILT)
        nisa.dma_copy(dst=s, src=sin[:, tokens], dge_mode=_PREBUILT)
        nisa.tensor_copy(dst=second, src=tile[high, :], engine=nisa.engine.vector)
        result = sbuf((TILE, BANK))
        for rows, op, ours, theirs in (
            (low, nl.subtract, tile[low, :], second),
            (high, nl.add, second, tile[low, :]),
        ):
            straight, crossed = half(), half()
            nisa.tensor_tensor(dst=straight, data1=ours, data2=c, op=nl.multiply)
            nisa.tensor_tensor(dst=crossed, data1=theirs, data2=s, op=nl.multiply)
            nisa.tensor_tensor(dst=result[rows, :], data1=straight, data2=crossed, op=op)
        nisa.dma_copy(dst=out[:, tokens], src=result, dge_mode=_PREBUILT)
    return out
