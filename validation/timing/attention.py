"""Published attention kernels. None scales its scores, which costs nothing on a chip."""

import nki
import nki.isa as nisa
import nki.language as nl

from validation.timing.tiles import (
    BANK,
    TILE,
    Tensor,
    divided,
    evict,
    hbm,
    load,
    part,
    product,
    psum,
    reduced,
    sbuf,
    scalar_copy,
    transposed,
)


def _exp_with_sum(dst: Tensor, scores: Tensor, minus_max: Tensor, total: Tensor) -> None:
    nisa.activation_reduce(
        dst=dst, op=nl.exp, data=scores, bias=minus_max, reduce_op=nl.add, reduce_res=total
    )


@nki.jit
def whole_rows(q: Tensor, k: Tensor, v: Tensor, fused_sum: bool = False) -> Tensor:
    """Unmasked, one head: q, k and v are [tokens, d] fp32, multiplied in bf16."""
    tokens, d = q.shape
    tiles = range(tokens // TILE)
    out = hbm(q.shape)
    values = [sbuf((TILE, d), nl.bfloat16) for _ in tiles]
    for j in tiles:
        nisa.dma_copy(dst=values[j], src=v[part(j), :])
    queries = [scalar_copy(transposed(load(q[part(i), :])), nl.bfloat16) for i in tiles]
    keys = [scalar_copy(transposed(load(k[part(j), :])), nl.bfloat16) for j in tiles]
    for i in tiles:
        scores, maxima = sbuf((TILE, tokens)), sbuf((TILE, len(tiles)))
        for j in tiles:
            piece = scalar_copy(product([queries[i]], [keys[j]]), nl.float32, scores[:, part(j)])
            nisa.tensor_reduce(dst=maxima[:, j : j + 1], op=nl.maximum, data=piece, axis=1)
        minus_max = reduced(nl.maximum, maxima, negate=True)
        if fused_sum:
            weights, total = sbuf(scores.shape, nl.bfloat16), sbuf((TILE, 1))
            _exp_with_sum(weights, scores, minus_max, total)
        else:
            exact = sbuf(scores.shape)
            nisa.activation(dst=exact, op=nl.exp, data=scores, bias=minus_max)
            total, weights = reduced(nl.add, exact), scalar_copy(exact, nl.bfloat16)
        weights_t = [scalar_copy(transposed(weights[:, part(j)]), nl.bfloat16) for j in tiles]
        nisa.dma_copy(dst=out[part(i), :], src=divided(product(weights_t, values), total))
    return out


@nki.jit
def through_hbm(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked, one head, each softmax step a pass over HBM: q, k and v are [128, tokens] fp32."""
    tokens = q.shape[1]
    tiles, banks = range(tokens // TILE), range(tokens // BANK)
    shifted, exact, weights = hbm((tokens, tokens)), hbm((tokens, tokens)), hbm((tokens, tokens))
    weights_t = hbm((len(tiles), len(tiles), TILE, TILE))
    values_t, out = hbm((tokens, TILE)), hbm((tokens, TILE))
    queries, keys, values = load(q), load(k), load(v)
    for i in tiles:
        scores = [product([queries[:, part(i)]], [keys[:, part(j, BANK)]]) for j in banks]
        maxima, row = sbuf((TILE, len(banks))), sbuf((TILE, tokens))
        for j in banks:
            nisa.tensor_reduce(dst=maxima[:, j : j + 1], op=nl.maximum, data=scores[j], axis=1)
        top = reduced(nl.maximum, maxima)
        for j in banks:
            piece = row[:, part(j, BANK)]
            nisa.tensor_scalar(dst=piece, data=scores[j], op0=nl.subtract, operand0=top)
        nisa.dma_copy(dst=shifted[part(i), :], src=row)
    for i in tiles:
        row = sbuf((TILE, tokens))
        nisa.activation(dst=row, op=nl.exp, data=load(shifted[part(i), :]))
        nisa.dma_copy(dst=exact[part(i), :], src=row)
    totals = [reduced(nl.add, load(exact[part(i), :])) for i in tiles]
    for i in tiles:
        nisa.dma_copy(dst=weights[part(i), :], src=divided(load(exact[part(i), :]), totals[i]))
    for j in tiles:
        tile = scalar_copy(transposed(values[:, part(j)]), nl.float32)
        nisa.dma_copy(dst=values_t[part(j), :], src=tile)
    for i in tiles:
        for j in tiles:
            tile = scalar_copy(transposed(load(weights[part(i), part(j)])), nl.float32)
            nisa.dma_copy(dst=weights_t[j, i], src=tile)
    for i in tiles:
        pairs = [(load(weights_t[j, i]), load(values_t[part(j), :])) for j in tiles]
        result = product([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        nisa.dma_copy(dst=out[part(i), :], src=evict(result, nl.float32))
    return out


@nki.jit
def tile_by_tile(q: Tensor, k: Tensor, v: Tensor, own_maximum: bool) -> Tensor:
    """As `through_hbm`, fused: each 128 keys go through exp, transpose and PV in turn.

    Without `own_maximum`, every query tile is shifted by the maxima of the first.
    """
    tiles, banks = range(q.shape[1] // TILE), range(q.shape[1] // BANK)
    out, queries, keys = hbm((q.shape[1], TILE)), load(q), load(k)
    values = [scalar_copy(transposed(load(v[:, part(j)])), nl.bfloat16) for j in tiles]
    for i in tiles:
        query, kept = queries[:, part(i)], []
        if own_maximum or i == 0:
            maxima = sbuf((TILE, len(banks)))
            for j in banks:
                raw = product([query], [keys[:, part(j, BANK)]])
                nisa.tensor_reduce(dst=maxima[:, j : j + 1], op=nl.maximum, data=raw, axis=1)
                kept += [evict(raw, nl.bfloat16)] if own_maximum else []
            minus_max = reduced(nl.maximum, maxima, negate=True)
        result, sums = psum((TILE, TILE)), sbuf((TILE, len(tiles)))
        for j in tiles:
            bank, within = divmod(j, BANK // TILE)
            if within == 0:
                scores = kept[bank] if kept else product([query], [keys[:, part(bank, BANK)]])
            weights = sbuf((TILE, TILE), nl.bfloat16)
            nisa.activation(dst=weights, op=nl.exp, data=scores[:, part(within)], bias=minus_max)
            nisa.tensor_reduce(dst=sums[:, j : j + 1], op=nl.add, data=weights, axis=1)
            weights_t = scalar_copy(transposed(weights), nl.bfloat16)
            nisa.nc_matmul(dst=result, stationary=weights_t, moving=values[j])
        nisa.dma_copy(dst=out[part(i), :], src=divided(result, reduced(nl.add, sums)))
    return out


def _load_transposed(src: Tensor) -> Tensor:
    tile = sbuf((src.shape[1], src.shape[0]), src.dtype)
    nisa.dma_transpose(dst=tile, src=src)
    return tile


def _causal_scores(q: Tensor, keys: Tensor, bounds: Tensor, i: int) -> tuple[list[Tensor], Tensor]:
    """Return query tile i's scores, 512 keys a piece, and minus their maximum."""
    queries, width = _load_transposed(q[part(i), :]), min(BANK, keys.shape[1])
    count = i * TILE // width + 1
    pieces, maxima = [sbuf((TILE, width)) for _ in range(count)], sbuf((TILE, count))
    for j, piece in enumerate(pieces):
        raw, top = product([queries], [keys[:, part(j, width)]]), maxima[:, j : j + 1]
        if j < count - 1:
            nisa.tensor_scalar_reduce(
                dst=piece, data=raw, op0=nl.multiply, operand0=1.0, reduce_op=nl.maximum,
                reduce_res=top,
            )  # fmt: skip
        else:
            position = bounds[:, i : i + 1]
            nisa.range_select(
                dst=piece, on_true_tile=raw, comp_op0=nl.less_equal, comp_op1=nl.less_equal,
                bound0=position, bound1=position, range_start=j * width, reduce_op=nl.maximum,
                reduce_cmd=nisa.reduce_cmd.reset_reduce, reduce_res=top,
            )  # fmt: skip
    return pieces, reduced(nl.maximum, maxima, negate=True)


def _causal_weights(pieces: list[Tensor], minus_max: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the transposed [128 keys, 128 queries] weights, and their sum per query."""
    sums = sbuf((TILE, len(pieces)))
    tiles = []
    for j, piece in enumerate(pieces):
        shape = (TILE, piece.shape[1] // TILE, TILE)
        weights, weights_t = sbuf(piece.shape, nl.bfloat16), sbuf(shape, nl.bfloat16)
        _exp_with_sum(weights, piece, minus_max, sums[:, j : j + 1])
        nisa.dma_transpose(dst=weights_t, src=weights.reshape(shape), axes=(2, 1, 0))
        tiles += [weights_t[:, n, :] for n in range(shape[1])]
    return tiles, reduced(nl.add, sums)


@nki.jit
def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal and grouped, [heads, tokens, 128] bf16, three stages one query tile apart."""
    heads, count = q.shape[0] // nl.num_programs(0), q.shape[1] // TILE
    out, bounds = hbm(q.shape, q.dtype), sbuf((TILE, count))
    nisa.iota(dst=bounds, pattern=[[TILE, count]], offset=0, channel_multiplier=1)
    for head in range(nl.program_id(0) * heads, (nl.program_id(0) + 1) * heads):
        kv_head = head * k.shape[0] // q.shape[0]
        keys = _load_transposed(k[kv_head])
        values = load(v[kv_head].reshape((count, TILE, TILE)).permute((1, 0, 2)))
        scores, weights = [], []
        for i in range(count + 2):
            if i < count:
                scores.append(_causal_scores(q[head], keys, bounds, i))
            if 1 <= i <= count:
                weights.append(_causal_weights(*scores[i - 1]))
            if i >= 2:
                tiles, total = weights[i - 2]
                result = product(tiles, [values[:, n, :] for n in range(len(tiles))])
                nisa.dma_copy(dst=out[head, part(i - 2), :], src=divided(result, total, q.dtype))
    return out
