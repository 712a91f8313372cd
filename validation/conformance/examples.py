"""The tutorial kernels of AWS's NKI manual."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from validation.conformance.case import Call, Case, Examples, Inputs, wide

FP32_TOLERANCE = 1e-5
_MATMULS = {  # (K, M, N)
    "basic": (128, 64, 512),
    "tiled": (256, 256, 1024),
    "hoist_load": (256, 256, 1024),
    "block_free_dimension": (256, 512, 1024),
    "fully_optimized": (2048, 2048, 1024),
}


def _addition(examples: Examples) -> Call:
    inputs = Inputs()
    a, b = (inputs.normal(128, 512, dtype=np.float32) for _ in range(2))
    kernel = examples.get("tensor_addition", "nki_tensor_add")
    return Call(kernel, {"a_input": a, "b_input": b}, lambda: [wide(a) + b], FP32_TOLERANCE)


def _transpose(examples: Examples) -> Call:
    x = Inputs().normal(5, 12, dtype=np.float32)
    return Call(
        examples.get("transpose2d", "tensor_transpose2D_kernel_"),
        {"in_tensor": x, "shape2D": (3, 4)},
        lambda: [wide(x).reshape(5, 3, 4).swapaxes(1, 2).reshape(5, 12)],
        tolerance=0,
    )


def _average_pool(examples: Examples) -> Call:
    x = Inputs().normal(16, 12, 18, dtype=np.float32)
    return Call(
        examples.get("average_pool2d", "tensor_avgpool_kernel"),
        {"in_tensor": x, "pool_size": 3},
        lambda: [wide(x).reshape(16, 4, 3, 6, 3).mean(axis=(2, 4))],
        FP32_TOLERANCE,
    )


def _matmul(examples: Examples, variant: str) -> Call:
    depth, rows, columns = _MATMULS[variant]
    inputs = Inputs()
    left, right = inputs.normal(depth, rows), inputs.normal(depth, columns)
    kernel = examples.get("matrix_multiplication", f"nki_matmul_{variant}_")
    return Call(kernel, {"lhsT": left, "rhs": right}, lambda: [wide(left).T @ wide(right)], 0.01)


def _mamba(examples: Examples, version: str) -> Call:
    channels, states, length = 256, 4, 1024
    inputs = Inputs()
    delta = inputs.rng.uniform(0.01, 0.5, (1, channels, length)).astype(np.float32)
    decay = -inputs.rng.uniform(0.1, 1, (channels, states)).astype(np.float32)
    u = inputs.normal(1, channels, length, dtype=np.float32)
    b, c = (inputs.normal(1, states, length, dtype=np.float32) for _ in range(2))

    def expected() -> list[np.ndarray]:
        state, output = np.zeros((channels, states)), np.empty((1, channels, length))
        for t in range(length):
            step = wide(delta[0, :, t, None])
            state = np.exp(step * decay) * state + step * u[0, :, t, None] * b[0, :, t]
            output[0, :, t] = state @ c[0, :, t]
        return [output]

    arguments = {"delta": delta, "u": u, "A": decay, "B": b, "C": c}
    return Call(
        examples.get("fused_mamba", f"mamba_{version}"), arguments, expected, FP32_TOLERANCE
    )


def cases(examples: Examples) -> Iterator[Case]:
    builders = [
        ("tensor addition", "fp32", partial(_addition, examples)),
        ("transpose", "fp32", partial(_transpose, examples)),
        ("average pool", "fp32", partial(_average_pool, examples)),
        *(("matmul", f"{name}, bf16", partial(_matmul, examples, name)) for name in _MATMULS),
        *(("Mamba", f"{v}, fp32", partial(_mamba, examples, v)) for v in ("v1", "v2", "v3")),
    ]
    for kernel, variant, build in builders:
        for target in ("trn1", "trn2"):
            yield Case(kernel, variant, target, 1, build)
