"""The bounded softmax is right up to its margin, and past it right or not finite."""

from dataclasses import replace

import numpy as np
import pytest

from hw_tests.cases.cte_softmax import SOFTMAX, plant_in_first_element
from hw_tests.cases.support import (
    each_workload,
    refusal_of,
    verify_cte,
    verify_stages,
    verify_tkg,
    worst_token_error,
)
from nkilib.experimental.attention import swa_fused_cte
from nkilib.kernels.spec.support import BOUNDED_MARGIN
from nkilib.reference import attention_block
from nkilib.workload import build_arguments

FULL = replace(SOFTMAX, tokens=400, window=0, sink=False)
FAR = 256  # from this token on, the estimate leaves out the second tile


def with_high_keys(excess, high=slice(128, 256), value_scale=1.0, workload=FULL):
    """All logits are 1, but for some keys whose logits are exactly `excess` higher."""
    arguments = build_arguments(workload, softmax="bounded")
    first_key, first_value = (SOFTMAX.q_heads + part for part in (0, 1))
    for name in ("qkv_weight", "qkv_bias"):
        arguments[name][:, first_key * 64 : first_value * 64] = 0
        arguments[name][:, first_value * 64 :] *= value_scale
    cos = np.ones(workload.tokens)
    cos[high] += excess
    plant_in_first_element(arguments, q=8, k=1, cos=cos)
    return arguments


@each_workload(
    {"prior": 300, "cache_dtype": "e4m3", "table_width": 9},
    {"prior": (0, 700), "batch": 2, "d_head": 128, "sink": False, "q_heads": 10},
    {"prior": 500, "window": 400},
    tokens=300,
    window=0,
)
def test_bounded_softmax(launcher, workload):
    verify_cte(launcher, build_arguments(workload, softmax="bounded"))


def test_the_other_kernels_take_a_bounded_softmax(launcher):
    verify_stages(launcher, build_arguments(FULL, softmax="bounded"))
    verify_tkg(launcher, build_arguments(replace(FULL, tokens=2, prior=300), softmax="bounded"))


@pytest.mark.parametrize("value_scale", [1.0, 2.0**24], ids=["usual", "large"])
def test_many_logits_at_the_margin(launcher, value_scale):
    verify_cte(launcher, with_high_keys(BOUNDED_MARGIN, value_scale=value_scale))


def test_small_values_do_not_underflow(launcher):
    verify_cte(launcher, with_high_keys(0, value_scale=2.0**-80))


@pytest.mark.filterwarnings("ignore:the output has NaN")
@pytest.mark.parametrize("excess", [93, 108, 200])
def test_rows_past_the_margin_are_not_finite(launcher, excess):
    """At 108 only the row sum overflows, since the values are small."""
    arguments = with_high_keys(excess, value_scale=2.0**-10)
    wanted = attention_block(**arguments).output
    output = launcher(swa_fused_cte, **arguments)[0]
    assert worst_token_error(output[:, :FAR], wanted[:, :FAR]) < 0.02
    assert not np.isfinite(output[:, FAR:].astype(np.float32)).any()


def test_the_margin_does_not_bind_the_first_token_or_a_narrow_window(launcher):
    verify_cte(launcher, with_high_keys(200, slice(0, 1), workload=replace(FULL, table_width=9)))
    verify_cte(launcher, with_high_keys(200, workload=replace(FULL, window=129)))


def test_an_unknown_softmax_is_refused(launcher):
    assert "softmax is fast" in refusal_of(launcher, build_arguments(FULL, softmax="fast"))


@pytest.mark.parametrize(("prior", "width"), [(1, 9), (300, 9), (1, 4), (70, 4)])
def test_nor_a_first_token_in_the_cache(launcher, prior, width):
    """The narrow table leaves room for one tile of prior, which is not gathered in runs."""
    arguments = with_high_keys(0, workload=replace(FULL, prior=prior, table_width=width))
    arguments["k_cache"][arguments["block_tables"][0, 0], :, 0, 0] = 200
    verify_cte(launcher, arguments)
