"""Sinks, the scale and extreme logits, and proof that these tests can fail."""

from dataclasses import replace

import numpy as np
import pytest

from hw_tests.cases.support import verify_cte, verify_tkg
from nkilib.experimental.attention import swa_fused_cte
from nkilib.workload import MismatchError, Workload, build_arguments, verify

SOFTMAX = Workload(tokens=200, hidden=64, q_heads=4, kv_heads=1, op_bias=False)

# Narrow and wide windows find their maxima in different ways.
both_softmaxes = pytest.mark.parametrize("window", [128, 0, 150])


@pytest.mark.parametrize(
    "sinks",
    [
        [-np.inf] * 4,
        [-np.inf, 3, -1e4, 0],
        [25, 24, 26, 25],
        [1e4, 200, 2, 5],
        [7.8e7, 1e30, 3e38, 1],
    ],
    ids=["none", "some", "dominant", "overflowing", "huge"],
)
@both_softmaxes
def test_sinks(launcher, sinks, window):
    arguments = build_arguments(replace(SOFTMAX, prior=3, window=window))
    arguments["sink"][:] = sinks
    verify_cte(launcher, arguments)


@pytest.mark.parametrize("scale", [0.01, 0.17])
def test_the_scale_multiplies_the_logits_but_not_the_sink(launcher, scale):
    verify_cte(launcher, {**build_arguments(replace(SOFTMAX, prior=130)), "scale": scale})


def plant_in_first_element(arguments, q, k, cos):
    """Make element 0 of every Q head `q * cos` and of K `k * cos`, exactly, for each token.

    Random logits of 1e4 would differ from the reference by rounding alone; these do not.
    """
    d, heads = SOFTMAX.d_head, SOFTMAX.q_heads
    pairs = slice(0, (heads + 1) * d, d // 2)
    arguments["qkv_weight"][:, pairs] = arguments["qkv_bias"][:, pairs] = 0
    arguments["qkv_bias"][0, : heads * d : d] = q
    arguments["qkv_bias"][0, heads * d] = k
    arguments["cos_cache"][..., :: d // 2] = np.reshape(cos, (-1, 1))
    arguments["sin_cache"][..., :: d // 2] = 0


@pytest.mark.parametrize("sign", [1, -1])
@both_softmaxes
def test_logits_that_share_an_offset_of_1e4(launcher, sign, window):
    """The table has room for a prior, and what stands in for its absent keys must not count."""
    arguments = build_arguments(replace(SOFTMAX, window=window, table_width=4))
    plant_in_first_element(arguments, q=sign * 256, k=320, cos=1)
    arguments["sink"] += sign * 256 * 320 * arguments["scale"]
    verify_cte(launcher, arguments)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("window", "prior", "width"), [(128, 141, 3), (0, 141, 3), (0, 141, 64), (0, 6000, 64)]
)
def test_decode_logits_that_share_an_offset_of_1e4(launcher, sign, window, prior, width):
    step = replace(SOFTMAX, tokens=3, prior=prior, window=window, table_width=width)
    arguments = build_arguments(step)
    plant_in_first_element(arguments, q=sign * 256, k=320, cos=1)
    cached = arguments["k_cache"]
    cached[..., 0] = np.where(np.isnan(cached[..., 0]), cached[..., 0], 320)
    arguments["sink"] += sign * 256 * 320 * arguments["scale"]
    verify_tkg(launcher, arguments)


@pytest.mark.parametrize("sign", [1, -1], ids=["future", "past"])
@both_softmaxes
def test_masked_logits_far_above_the_visible_ones(launcher, sign, window):
    """Logits grow by over 1e4 towards keys that the mask hides, which must not set the maximum."""
    arguments = build_arguments(replace(SOFTMAX, sink=False, window=window))
    plant_in_first_element(arguments, q=sign * 4, k=4, cos=np.arange(1, SOFTMAX.tokens + 1))
    verify_cte(launcher, arguments)


@pytest.mark.parametrize(
    ("window", "mistake"),
    [
        (128, lambda given: {"sliding_window": 127}),
        (127, lambda given: {"sliding_window": 128}),
        (128, lambda given: {"sink": None}),
        (128, lambda given: {"k_scale": given["v_scale"], "v_scale": given["k_scale"]}),
    ],
    ids=["window-short", "window-long", "sink-dropped", "scales-swapped"],
)
def test_the_verifier_sees_a_mistake(launcher, window, mistake):
    def mistaken_kernel(**given):
        return launcher(swa_fused_cte, **{**given, **mistake(given)})

    workload = replace(SOFTMAX, tokens=100, prior=100, window=window, cache_dtype="e4m3")
    with pytest.raises(MismatchError, match="output of sequence 0"):
        verify(mistaken_kernel, build_arguments(workload), launcher.target)
