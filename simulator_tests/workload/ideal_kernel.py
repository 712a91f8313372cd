"""A stand-in kernel for testing the verifier: the reference, rounded and stored."""

import ml_dtypes
import numpy as np

from nkilib.reference import attention_block
from nkilib.workload.slots import write_slots


def ideal_kernel(*, clamp=240.0, **arguments):
    result = attention_block(**arguments)
    batch, tokens, _ = result.output.shape
    priors = np.broadcast_to(arguments["prior_tokens"].ravel(), batch)
    for name, exact in (("k", result.keys), ("v", result.values)):
        cache, scale = arguments[f"{name}_cache"], arguments[f"{name}_scale"]
        codes = exact if scale is None else np.clip(exact / scale[0, 0], -clamp, clamp)
        for row, table in enumerate(arguments["block_tables"]):
            positions = priors[row] + np.arange(tokens)
            write_slots(cache, table, positions, codes[row].astype(cache.dtype))
    return result.output.astype(ml_dtypes.bfloat16), arguments["k_cache"], arguments["v_cache"]
