"""Dense linear layers, at sizes on either side of every tile, stretch, panel and block."""

import numpy as np
import pytest

from hw_tests.cases.linear_support import (
    ACTIVATIONS,
    BF16,
    FP16,
    FP32,
    assert_rounded,
    operands,
    reference,
)
from nkilib.experimental.attention import output_projection
from nkilib.linear import Linear, LinearOptions

both_residencies = pytest.mark.parametrize("residency", ["packed", "borrowed"])
each_ragged_size = pytest.mark.parametrize(
    "size",  # tokens, in, out
    [(1, 1, 1), (3, 127, 33), (1, 1153, 2100), (129, 129, 513), (200, 1025, 31), (1100, 260, 1030)],
    ids=str,
)


@both_residencies
@each_ragged_size
def test_linear_takes_any_size(launcher, size, residency):
    x, weight, bias = operands(*size)
    layer = Linear.make(weight, bias, options=LinearOptions(residency=residency))
    assert_rounded(layer(x, launcher=launcher), reference(x, weight, bias), BF16)


@each_ragged_size
def test_output_projection_takes_any_size(launcher, size):
    x, weight, bias = operands(*size)
    result = launcher(output_projection, x[None], np.ascontiguousarray(weight.T), bias[None])
    assert_rounded(result[0], reference(x, weight, bias), BF16)


@pytest.mark.parametrize("depth", [7200, 16500], ids=["one block fits", "none fits"])
def test_linear_takes_inputs_too_deep_for_sbuf(launcher, depth):
    x, weight, _ = operands(385, depth, 1025 if launcher.cores == 2 else 513, FP32)
    assert_rounded(Linear.make(weight)(x, launcher=launcher), reference(x, weight), FP32, 1e-4)


@pytest.mark.parametrize("has_bias", [False, True], ids=["no bias", "bias"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_activation_follows_the_bias(launcher, activation, has_bias):
    x, weight, bias = operands(9, 70, 50, FP32)
    bias = bias if has_bias else None
    layer = Linear.make(weight, bias, options=LinearOptions(activation=activation))
    # The slack is under a quarter of the gap between the two forms of GELU.
    assert_rounded(layer(x, launcher=launcher), reference(x, weight, bias, activation), FP32, 1e-4)


@both_residencies
@pytest.mark.parametrize("weight_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_linear_narrows_no_operand(launcher, dtype, weight_dtype, residency):
    x, weight, bias = operands(17, 650, 140, dtype, weight_dtype)
    layer = Linear.make(weight, bias, options=LinearOptions(residency=residency))
    assert_rounded(layer(x, launcher=launcher), reference(x, weight, bias), dtype)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_linear_borrows_the_transpose_of_a_table(launcher, dtype):
    x, weight, bias = operands(5, 700, 1100, dtype, BF16)
    options = LinearOptions(residency="borrowed", activation="relu")
    layer = Linear.make(np.asfortranarray(weight), bias, options=options)
    assert_rounded(layer(x, launcher=launcher), reference(x, weight, bias, "relu"), dtype)
