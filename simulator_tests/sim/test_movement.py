"""DMAs, gathers, searches, random numbers and dynamic loops."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from simulator_tests.sim.harness import (
    BF16,
    compute,
    empty,
    load,
    nisa,
    nl,
    normal,
    output,
    run,
    shared,
    tile,
)

TABLE = normal(40, 3, 8)
ORDER = np.random.default_rng(0).permutation(40)[:16].astype(np.uint32)[:, None]
SPARSE = np.where(np.arange(16)[:, None] % 3 == 0, 2**32 - 1, ORDER).astype(np.uint32)
KEPT = np.arange(16) % 3 != 0
SKIP = nisa.oob_mode.skip


def test_a_gather_uses_the_tensors_row_size_casts_and_skips():
    def kernel(table, indices):
        dst = tile(16, 4, dtype="bfloat16", value=-1)
        rows = table.ap([[999, 16], [2, 4]], offset=8, vector_offset=nl.load(indices))
        nisa.dma_copy(dst, rows, oob_mode=SKIP)
        return output(dst)

    expected = np.where(KEPT[:, None], TABLE[ORDER[:, 0], 1, ::2], -1).astype(BF16)
    assert_array_equal(run(kernel, TABLE, SPARSE), expected)


def test_a_scatter_changes_only_its_rows():
    def kernel(table, indices, new):
        nisa.dma_copy(table.vector_select(0, nl.load(indices))[:, 2], nl.load(new), oob_mode=SKIP)
        return table

    new, expected = normal(16, 8), TABLE.copy()
    expected[ORDER[KEPT, 0], 2] = new[KEPT]
    assert_array_equal(run(kernel, TABLE.copy(), SPARSE, new), expected)


@pytest.mark.parametrize(("index", "expected"), [(2, TABLE[:16, 2]), (2**31, np.ones((16, 8)))])
def test_a_scalar_offset_steps_by_the_indexed_dimension(index, expected):
    def kernel(table):
        dst, position = tile(16, 8), tile(1, 1, dtype="uint32", value=index)
        nisa.dma_copy(dst, table.ap([[24, 16], [1, 8]], 0, position, None, 1), oob_mode=SKIP)
        return output(dst)

    assert_array_equal(run(kernel, TABLE), expected)


def test_a_compute_operand_takes_a_run_time_offset_from_trn2():
    def body(dst, x):
        nisa.tensor_copy(dst, x[:, 1, nl.ds(nisa.register_alloc(3), 4)])

    assert_array_equal(compute(body, (40, 4), TABLE), TABLE[:, 1, 3:7])


def test_dma_compute_adds_into_scattered_rows():
    def kernel(table, indices):
        rows = table.vector_select(0, nl.load(indices))
        nisa.dma_compute(rows, [rows, tile(16, 3, 8)], nl.add, oob_mode=SKIP)
        return table

    expected = TABLE.copy()
    expected[ORDER[KEPT, 0]] += 1
    assert_array_equal(run(kernel, TABLE.copy(), SPARSE), expected)


@pytest.mark.parametrize("axes", [(1, 0), (2, 1, 0), (3, 1, 2, 0)])
def test_dma_transpose(axes):
    x = normal(16, *(2, 3)[: len(axes) - 2], 8, dtype=BF16)
    expected = x.transpose(axes)
    assert_array_equal(compute(nisa.dma_transpose, expected.shape, x, dtype="bfloat16"), expected)


def test_a_gathering_transpose_reads_its_indices_down_the_columns():
    table = normal(300, 8, dtype=BF16)
    indices = np.random.default_rng(0).integers(300, size=(128, 2), dtype=np.uint32)

    def kernel(table, indices):
        dst = nl.ndarray((8, 256), nl.bfloat16)
        nisa.dma_transpose(dst, table.ap([[8, 256], [1, 8]], vector_offset=nl.load(indices)))
        return output(dst)

    assert_array_equal(run(kernel, table, indices), table[indices.T.reshape(-1)].T)


def test_a_shuffle_acts_within_each_quadrant():
    def body(dst, x):
        nisa.memset(dst, 0.0)
        nisa.nc_stream_shuffle(dst, x, [255, *range(31)])

    x = normal(64, 4)
    expected = np.roll(x, 1, axis=0)
    expected[[0, 32]] = 0
    assert_array_equal(compute(body, x.shape, x), expected)


def test_gathers_within_partitions():
    x = normal(32, 20)
    index = np.random.default_rng(0).integers(19, size=(32, 2), dtype=np.uint16)
    lists = [index[lane // 16 * 16 :][:16].flatten("F")[:20] for lane in range(32)]
    grouped = np.array([[x[p, i : i + 2] for i in lists[p]] for p in range(32)])

    def local(dst, data, offsets):
        nisa.local_gather(dst, data, offsets, 2, 20)

    def indirect(dst, data, offsets):
        nisa.tensor_copy(dst, data.indirect(offsets, 20))

    def within(dst, data, indices):
        nisa.memset(dst, 0)
        nisa.nc_n_gather(dst, data, indices)

    own = compute(within, (32, 2), x, index.astype(np.uint32))
    assert_array_equal(own, np.take_along_axis(x, index, 1))
    assert_array_equal(compute(local, (32, 20, 2), x, index), grouped)
    assert_array_equal(compute(indirect, (32, 20), x, index, target="trn3"), grouped[..., 0])


def test_the_eight_largest_and_where_they_are():
    def kernel(x):
        data, top, replaced = load(x), empty(1, 8), tile(1, 10)
        found, matched = (tile(1, 8, dtype="uint16") for _ in range(2))
        nisa.max8(top, data)
        nisa.nc_find_index8(found, data, top)
        nisa.nc_match_replace8(replaced, data, top, -1.0, matched)
        return output(top), output(found), output(matched), output(replaced)

    results = run(kernel, np.array([[5, 9, 0, 9, 7, 1, 2, 3, 4, 6]], np.float32))
    assert [result[0].tolist() for result in results] == [
        [9, 9, 7, 6, 5, 4, 3, 2],
        [1, 3, 4, 9, 0, 8, 7, 6],
        [3, 1, 4, 9, 0, 8, 7, 6],
        [-1, -1, 0, -1, -1, 1, -1, -1, -1, -1],
    ]


def test_nonzero_positions_and_segment_bounds():
    ids = np.array([[0, 2, 2, 5, 0]], np.int32)
    nonzero = compute(lambda d, x: nisa.nonzero_with_count(d, x, 10), (1, 6), ids, dtype="int32")
    bounds = compute(nisa.sequence_bounds, (1, 2, 5), ids, dtype="int32")
    assert nonzero.tolist() == [[11, 12, 13, -1, -1, 3]]
    assert bounds.tolist() == [[[5, 1, 1, 3, 5], [-1, 3, 3, 4, -1]]]


def test_seeds_and_saved_states_repeat_a_sequence():
    def body(dst):
        for draw in (0, 2):
            nisa.set_rng_seed(tile(1, 1, dtype="int32", value=7))
            nisa.rng(dst[:, draw])
            nisa.rng(dst[:, draw + 1])
        state = tile(4, 6, dtype="uint32")
        nisa.rand_get_state(state)
        nisa.rng(dst[:, 4], nisa.engine.gpsimd)
        nisa.rand_set_state(state)
        nisa.rng(dst[:, 5], nisa.engine.gpsimd)

    draws = compute(body, (4, 6, 8), dtype="uint32")
    assert_array_equal(draws[:, [0, 1, 4]], draws[:, [2, 3, 5]])
    assert len(np.unique(draws)) == 4 * 3 * 8


def test_uniform_numbers_and_dropout():
    uniform = compute(lambda dst: nisa.rand2(dst, 2.0, 4.0), (16, 512), target="trn3")
    kept = compute(lambda dst: nisa.dropout(dst, tile(16, 512, value=3), 0.25), (16, 512))
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() <= 4
    assert set(np.unique(kept)) == {0, 3} and abs((kept == 0).mean() - 0.25) < 0.02


def test_a_dynamic_loop_takes_its_bound_and_offsets_from_data():
    def kernel(table, count):
        total, bound = tile(128, 3, 8, value=0)[:1], nisa.register_alloc()
        nisa.register_load(bound, count)

        def body(index):
            row = load(table.ap([[24, 1], [8, 3], [1, 8]], scalar_offset=index))
            nisa.tensor_tensor(total, total, row, nl.add)

        nl.fori_loop(1, bound, body, step=2)
        return output(total)

    assert_array_equal(run(kernel, TABLE, np.array([[7]], np.int32))[0], TABLE[1:7:2].sum(0))


def test_a_while_loop_runs_until_its_register_is_zero():
    def kernel():
        left, trips = tile(1, 1, dtype="int32"), tile(1, 1, value=0)

        def body(condition):
            nisa.register_store(left, condition)
            nisa.tensor_scalar(left, left, nl.right_shift, 1)
            nisa.tensor_scalar(trips, trips, nl.add, 1.0)
            nisa.register_load(condition, left)
            return condition

        nl.while_loop(nisa.register_alloc(37), body)
        return output(trips)

    assert run(kernel).item() == 6


def test_assignment_copies_or_fills():
    def kernel(x):
        result = shared(3, 8)
        result[:2] = nl.load(x)[:2]
        result[2:] = 5.0
        return result

    assert_array_equal(run(kernel, TABLE[0]), [*TABLE[0, :2], [5] * 8])
