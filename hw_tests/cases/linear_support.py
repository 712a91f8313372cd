"""What the cases of the linear layers share: seeded operands, a float64 reference and a judge."""

import math

import ml_dtypes
import numpy as np

BF16, FP16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))),
    "gelu_tanh": lambda y: y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "tanh": np.tanh,
}


def operands(tokens, in_features, out_features, dtype=BF16, weight_dtype=None):
    """Zero-mean x, weight and bias, whose results have a standard deviation near 1.4."""
    rng = np.random.default_rng([tokens, in_features, out_features])
    x = rng.standard_normal((tokens, in_features), np.float32)
    weight = rng.standard_normal((out_features, in_features), np.float32) / math.sqrt(in_features)
    bias = rng.standard_normal(out_features, np.float32)
    return x.astype(dtype), weight.astype(weight_dtype or dtype), bias.astype(weight_dtype or dtype)


def reference(x, weight, bias=None, activation=None):
    sums = x.astype(np.float64) @ weight.astype(np.float64).T
    return ACTIVATIONS[activation](sums if bias is None else sums + bias.astype(np.float64))


def assert_rounded(result, expected, dtype, slack=2e-5):
    """Every element is the expected one rounded once to `dtype`, give or take fp32's sums."""
    assert result.dtype == dtype
    assert result.shape == expected.shape
    half_step = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=half_step, atol=slack)
