"""What `nkilib._host` owns works alike for all who use it."""

import ml_dtypes
import numpy as np
import pytest

from nkilib._host.window import first_visible, visible_count
from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, KVQuantSpec
from nkilib.errors import ConfigError
from nkilib.linear import LinearOptions, OutputQuant, QuantizedWeight
from nkilib.rope import GPT_OSS_ROPE
from nkilib.workload import CACHE_DTYPES, Workload


@pytest.mark.parametrize("window", [0, 1, 2, 7, 40, 2**31 - 1])
def test_the_window_agrees_with_a_dense_mask(window):
    positions = np.arange(40)
    mask = np.array(
        [[j <= i and (not window or i - j < window) for j in range(40)] for i in range(40)]
    )
    for function, wanted in ((first_visible, mask.argmax(1)), (visible_count, mask.sum(1))):
        assert function(positions, window).tolist() == wanted.tolist()
        assert [function(position, window) for position in range(40)] == wanted.tolist()
    assert first_visible(-1, window) == visible_count(-1, window) == 0  # an empty sequence


def _cached(**config):
    return KVCache.make(KVCacheConfig(1, 4, 1, 8, **config), [KVLayerSpec()]).planes(0)[0].dtype


def _recurrent(dtype):
    state = KVLayerSpec.RecurrentState(1, 2, 2, dtype)
    spec = KVLayerSpec(KVLayerSpec.Kind.RecurrentState, recurrent_state=state)
    cache = KVCache.make(KVCacheConfig(1, 4, 1, 8), [spec])
    with cache.step({cache.admit()[0]: 1}) as step:
        return step[0].recurrent_state.dtype


# Each takes a dtype, and gives the one that it settled on.
TAKE_BOTH = [
    lambda dtype: _cached(kv_dtype=dtype),
    lambda dtype: CACHE_DTYPES[Workload(cache_dtype=dtype).cache_dtype],
]
TAKE_FLOATS = [*TAKE_BOTH, _recurrent, lambda dtype: LinearOptions(dtype=dtype).dtype]
TAKE_FP8 = [
    *TAKE_BOTH,
    lambda dtype: _cached(k_quant=KVQuantSpec(dtype)),
    lambda dtype: OutputQuant(1.0, dtype).dtype,
    lambda dtype: QuantizedWeight.quantize(np.ones((2, 2), np.float32), dtype).codes.dtype,
]


@pytest.mark.parametrize(
    ("short", "name", "takers"),
    [
        (
            "bf16",
            "bfloat16",
            [*TAKE_FLOATS, lambda dtype: GPT_OSS_ROPE.tables([0], 4, dtype)[0].dtype],
        ),
        ("fp8", "float8_e4m3", TAKE_FP8),
        ("e4m3fn", "float8_e4m3fn", TAKE_FP8),
        ("e5m2", "float8_e5m2", TAKE_FP8),
    ],
)
def test_every_spelling_of_a_dtype_works_everywhere(short, name, takers):
    torch = pytest.importorskip("torch")
    scalar = getattr(ml_dtypes, name)
    for spelling in (short, name, scalar, np.dtype(scalar), getattr(torch, name, name)):
        assert [take(spelling) for take in takers] == [np.dtype(scalar)] * len(takers)


@pytest.mark.parametrize("dtype", ["bf17", 16, np.floating, np.complex64])
def test_a_wrong_dtype_is_refused_everywhere(dtype):
    for take in (*TAKE_FLOATS, *TAKE_FP8):
        with pytest.raises(ConfigError, match="dtype"):
            take(dtype)
