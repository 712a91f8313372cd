"""Fits the rates of `nkilib.layers.costs` to the timing model, and prints them with their errors.

Run it after a kernel's speed has changed: `python -m validation.call_costs`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from nkilib.bench.layer_step import Append, empty_cache, zero_weights
from nkilib.layers import AttentionLayer, CallShape, costs
from nkilib.timing import TimingLauncher
from nkilib.workload import HEADLINE, Workload

_LAYERS = [
    replace(HEADLINE, q_heads=8, kv_heads=1, block_size=32),
    replace(HEADLINE, block_size=32),
    replace(HEADLINE, hidden=4096, q_heads=4, kv_heads=1, d_head=128, cache_dtype="bf16"),
]
# Each is (batch, tokens, context of full attention, work items).
_SIZES = {
    "decode": [(2, 1, 4096, 0), (16, 1, 4096, 0), (64, 1, 512, 0), (8, 8, 2048, 0)],
    "prefill": [(1, 128, 256, 0), (1, 128, 4096, 0), (1, 512, 2048, 0), (1, 1024, 1024, 0)],
    "ragged": [(1, 128, 0, 8), (1, 512, 0, 16), (1, 128, 0, 32), (1, 256, 0, 48)],
}


def _samples(kernel: str, target: str) -> Iterator[tuple[costs.Amounts, float]]:
    for workload in (replace(layer, window=window) for layer in _LAYERS for window in (128, 0)):
        for batch, tokens, context, items in _SIZES[kernel]:
            if workload.window and context:
                context = tokens // 128 * 128 + 384
            shape = CallShape(kernel, batch, tokens, context, items)  # type: ignore[arg-type]
            yield _sample(workload, shape, TimingLauncher(target))


def _sample(
    workload: Workload, shape: CallShape, launcher: TimingLauncher
) -> tuple[costs.Amounts, float]:
    cache = empty_cache(workload, [Append(4096, 1)])
    layer = AttentionLayer(zero_weights(workload), backend=launcher)
    layer.warm_up(cache, 0, [shape])
    return layer._router(cache._storage.appended_layer(0)).terms(shape), launcher.time_us


def _fit(shares: np.ndarray) -> np.ndarray:
    """The rates, none negative, for which `shares @ rates` is nearest to 1."""
    count = shares.shape[1]
    fits = []
    for used in (list(c) for n in range(count) for c in combinations(range(count), n + 1)):
        rates = np.zeros(count)
        rates[used] = np.linalg.lstsq(shares[:, used], np.ones(len(shares)), rcond=None)[0]
        fits.append(rates.clip(0))
    return min(fits, key=lambda rates: float(np.square(shares @ rates - 1).sum()))


def main() -> None:
    for kernel in _SIZES:
        for target in ("trn1", "trn2"):
            shares = np.array([np.divide(terms, us) for terms, us in _samples(kernel, target)])
            rates = _fit(shares)
            errors = np.abs(shares @ rates - 1)
            listed = ", ".join(f"{rate:.3g}" for rate in rates)
            print(
                f"{kernel} on {target}: Amounts({listed}); median error {np.median(errors):.0%}, "
                f"worst {errors.max():.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
