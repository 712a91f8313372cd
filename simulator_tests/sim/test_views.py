"""Views against NumPy, and the memory behind them."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from nkilib.sim.coverage import Coverage
from nkilib.sim.layout import byte_mask
from simulator_tests.sim.harness import nisa, nl, normal, output, psum, run, tile

X = normal(4, 6, 8)


@pytest.mark.parametrize("on_chip", [False, True])
@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda x: x[1:3, -1, ::3], X[1:3, -1, ::3]),
        (lambda x: x[..., nl.ds(2, 3)], X[..., 2:5]),
        (lambda x: x[:, 1:][:, :-2, 3], X[:, 1:-2, 3]),
        (lambda x: x.slice(1, 1, 6, 2).select(2, 7), X[:, 1:6:2, 7]),
        (lambda x: x.permute((0, 2, 1)), X.swapaxes(1, 2)),
        (lambda x: x[:, 2:3].broadcast(1, 5), X[:, 2:3].repeat(5, 1)),
        (lambda x: x.expand_dim(1), X[:, None]),
        (lambda x: x[:, 2:3].squeeze_dim(1), X[:, 2]),
        (lambda x: x[:, :, 2:6].reshape_dim(1, (2, -1)), X[:, :, 2:6].reshape(4, 2, 3, 4)),
        (lambda x: x[:, :, ::2].flatten_dims(1, 2), X[:, :, ::2].reshape(4, 24)),
        (lambda x: x[:, 1:5].reshape((4, 2, 16)), X[:, 1:5].reshape(4, 2, 16)),
        (
            lambda x: x.rearrange(("p", ("a", "b"), "c"), ("p", ("b", "c"), "a"), {"a": 2}),
            X.reshape(4, 2, 24).swapaxes(1, 2),
        ),
        (lambda x: x[:, 1:3, 4:].view(nl.uint8), X[:, 1:3, 4:].copy().view(np.uint8)),
        (lambda x: x.view(nl.uint8)[:, :, 4:12].view(nl.float32), X[:, :, 1:3]),
        (
            lambda x: x.ap([[48, 3], [0, 2], [5, 4]], offset=50),
            as_strided(X.reshape(-1)[50:], (3, 2, 4), (192, 0, 20)),
        ),
        (lambda x: x.ap([[48, 4], [-1, 8]], offset=7), X[:, 0, ::-1]),
        (lambda x: x.ap([[96, 4], [2, 8]], 1, dtype=nl.uint16), X.view(np.uint16)[:, 0, 1::2]),
    ],
)
def test_a_view_selects_what_numpy_does(view, expected, on_chip):
    result = run(lambda x: output(view(nl.load(x) if on_chip else x)), X)
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result, expected)


def test_views_report_their_pattern_as_the_manual_does():
    def kernel(x):
        part = tile(128, 64).slice(1, 8, 24)
        assert (part.get_pattern(), part.offset) == ([[64, 128], [1, 16]], 8)
        assert part.is_contiguous() and not part[:, ::2].is_contiguous()
        assert not x[:, :2].is_contiguous()
        return part[3].shape, part[:, 3].shape, x[0].shape, x[0, 0, 0].shape

    assert run(kernel, X) == ((1, 16), (128, 1), (6, 8), (1,))


def test_a_pattern_on_a_slice_adds_to_its_offset():
    result = run(lambda x: output(x[2].ap([[8, 2], [1, 3]], offset=9)), X, strict=False)
    np.testing.assert_array_equal(result, X[2, 1:3, 1:4])


def test_new_tiles_hold_nan_or_poison():
    def kernel(dtype):
        fresh = nl.ndarray((2, 4), dtype)
        nisa.memset(fresh[:, :1], 0)
        return output(fresh)

    for dtype in ("float32", "bfloat16", "float16", "float8_e4m3", "float8_e5m2"):
        assert np.isnan(run(kernel, dtype, strict=False)[:, 1:].astype(np.float32)).all()
    assert (run(kernel, "uint32", strict=False)[:, 1:] == 0xA5A5A5A5).all()


def test_placed_tiles_alias():
    def kernel():
        whole = nl.ndarray((64, 8), nl.float32, address=(0, 1024))
        part = nl.ndarray((32, 2), nl.float32, address=(32, 1024 + 8))
        nisa.memset(whole, 1.0)
        nisa.memset(part, 2.0)
        return output(whole)

    expected = np.ones((64, 8))
    expected[32:, 2:4] = 2
    np.testing.assert_array_equal(run(kernel, strict=False), expected)


def test_capacity_counts_uses_rather_than_python_references():
    def kernel():
        tiles = [nl.ndarray((1, 30_000), nl.float32) for _ in range(4)]
        tiles += [psum(1, 512) for _ in range(20)]
        for item in tiles:
            nisa.memset(item, 0)
        return len(tiles)

    assert run(kernel) == 24


def test_a_repeated_slice_starts_from_its_own_view():
    def kernel(x):
        return output(nl.load(x[0][1:3, 2:])), output(nl.load(x[3][1:3, 2:]))

    first, last = run(kernel, X)
    np.testing.assert_array_equal(first, X[0, 1:3, 2:])
    np.testing.assert_array_equal(last, X[3, 1:3, 2:])


def test_a_dropped_tile_frees_its_bytes_at_once():
    def kernel():
        dropped = tile(128, 512)
        nisa.memset(dropped[:, :8], 0)
        memory = weakref.ref(dropped._storage.bytes)
        del dropped
        return memory() is None

    gc.disable()
    try:
        assert run(kernel)
    finally:
        gc.enable()


PATTERNS = st.lists(st.tuples(st.integers(-5, 9), st.integers(1, 5)), max_size=3).map(tuple)


@settings(max_examples=60, deadline=None)
@given(PATTERNS, st.sampled_from([1, 2, 4]))
def test_byte_masks_match_enumeration(pattern, itemsize):
    offsets = {0}
    for stride, count in pattern:
        offsets = {offset + stride * n for offset in offsets for n in range(count)}
    touched = {(o - min(offsets)) * itemsize + byte for o in offsets for byte in range(itemsize)}
    assert byte_mask(pattern, itemsize) == sum(1 << byte for byte in touched)


REGIONS = st.tuples(st.integers(0, 255), st.integers(0, 15))


@settings(max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), REGIONS), max_size=12), REGIONS)
def test_coverage_matches_a_set_of_cells(steps, probe):
    def cells(region):
        return {(p, b) for p in range(8) for b in range(4) if region[0] >> p & region[1] >> b & 1}

    coverage, held = Coverage(), set()
    for adds, region in steps:
        (coverage.add if adds else coverage.remove)(region)
        held = held | cells(region) if adds else held - cells(region)
    assert coverage.covers(probe) == (cells(probe) <= held)
    assert coverage.overlaps(probe) == bool(cells(probe) & held)
