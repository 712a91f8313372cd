"""What waits for what: data, ports, queues, space and the other core."""

from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nkilib.sim.timing import get_chip
from nkilib.sim.trace import Instruction
from simulator_tests.timing.traces import (
    activation,
    copy,
    hbm,
    load,
    matmul,
    op,
    overlap,
    partitions,
    psum,
    run,
    step,
    steps,
    tile,
    view,
)


def test_a_reader_on_another_engine_waits_for_the_result_and_a_semaphore():
    result = psum()
    writer, reader = steps(matmul(result), copy(tile(512), result))
    assert reader.start_ns - writer.end_ns == pytest.approx(200 + 100)


def test_a_dependent_instruction_on_the_same_engine_costs_100_cycles_more_than_its_size():
    middle = tile(512)
    first, second = steps(copy(middle, tile(512)), copy(tile(512), middle))
    assert (second.start_ns - first.start_ns) * 1.12 == pytest.approx(612)


def test_accumulating_matmuls_run_back_to_back():
    total = psum()
    first, second = steps(matmul(total), matmul(total, accumulate=True))
    assert second.start_ns == first.end_ns


def test_interleaved_slices_and_other_partitions_do_not_wait():
    whole = tile(1024)
    left, right = (view(whole, offset, (256, 4), (1, 128)) for offset in (0, 128))
    assert overlap(*steps(copy(left, tile(512)), activation(right, tile(512))))
    low, high = partitions(whole, 0, 64), partitions(whole, 64, 64)
    assert overlap(*steps(copy(low, tile(1024)), activation(high, tile(1024))))


def test_placed_tiles_that_share_bytes_wait_for_each_other():
    first = copy(tile(512, address=(0, 0)), tile(512))
    assert not overlap(*steps(first, activation(tile(512, address=(0, 2044)), tile(512))))
    assert overlap(*steps(first, activation(tile(512, address=(0, 2048)), tile(512))))


DIMS = st.lists(
    st.tuples(st.sampled_from([1, 2, 3, 4, 8, 16]), st.integers(1, 4)), min_size=1, max_size=3
)
FOOTPRINTS = st.tuples(st.integers(0, 24), DIMS, st.sampled_from([(0, 128), (0, 64), (64, 64)]))
ACCESSES = st.tuples(FOOTPRINTS, st.booleans(), st.sampled_from(["vector", "scalar", "gpsimd"]))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(ACCESSES, min_size=2, max_size=10), st.sampled_from([1, 3, 16]))
def test_no_schedule_breaks_a_hazard_that_brute_force_finds(accesses, window):
    whole, program, touched = tile(256), [], []
    for (offset, dims, (first, count)), writes, engine in accesses:
        access = partitions(view(whole, offset, *dims), first, count)
        program.append(copy(access, tile(8), engine) if writes else copy(tile(8), access, engine))
        moves = product(*(range(0, stride * count, stride) for stride, count in dims))
        cells = product({first, first + count - 64}, [offset + sum(move) for move in moves])
        touched.append((set(cells), writes))
    played = steps(*program, chip=replace(get_chip("trn2"), reorder_window=window))
    for i, j in combinations(range(len(program)), 2):
        if touched[i][0] & touched[j][0] and (touched[i][1] or touched[j][1]):
            assert played[j].start_ns >= played[i].end_ns


@pytest.mark.parametrize(("target", "together"), [("trn1", False), ("trn2", True)])
def test_ports_that_gen2_shares(target, together):
    evictions = copy(tile(512), psum()), activation(tile(512), psum())
    assert overlap(*steps(*evictions, chip=target)) == together
    copies = copy(tile(512), tile(512)), copy(tile(512), tile(512), "gpsimd")
    assert overlap(*steps(*copies, chip=target)) == together


def test_ports_that_gen3_shares():
    bank = psum()
    assert not overlap(*steps(copy(tile(512), bank), activation(tile(512), bank), chip="trn2"))
    fast = copy(tile(512, "bfloat16"), tile(512, "bfloat16"))
    assert not overlap(*steps(fast, copy(tile(512), tile(512), "gpsimd"), chip="trn2"))


def test_disjoint_pe_tiles_run_together_and_the_whole_array_waits_for_both():
    halves = [matmul(tile_size=(64, 128), tile_position=(row, 0)) for row in (0, 64, 0)]
    top, bottom, top_again, whole = steps(*halves, matmul())
    assert overlap(top, bottom)
    assert top_again.start_ns == top.end_ns
    assert whole.start_ns == max(bottom.end_ns, top_again.end_ns)


@pytest.mark.parametrize(("target", "together"), [("trn2", False), ("trn3", True)])
def test_gen4_transposes_in_the_background(target, together):
    transpose = op("nc_transpose", "tensor", psum(128), tile(128))
    assert overlap(*steps(transpose, matmul(), chip=target)) == together


def test_gen3_tensor_engine_starts_slow_and_relapses_after_a_lull():
    late = tile(16384, "bfloat16")
    burst = [matmul() for _ in range(12)]
    played = steps(load(late), *burst, matmul(moving=view(late, 0, (1, 512))), chip="trn2")
    lengths = [(s.end_ns - s.start_ns) * 2.4 / 526 for s in played[1:]]
    assert lengths == pytest.approx([2] * 7 + [1] * 5 + [2])


def test_only_a_new_function_switches_the_activation_table():
    def scalar_us(*functions):
        return run([activation(tile(8), tile(8), f) for f in functions]).engine_busy_us["scalar"]

    base = scalar_us("copy", "copy", "copy")
    assert scalar_us("exp", "copy", "exp") - base == pytest.approx(1.3)
    assert scalar_us("exp", "sigmoid", "exp") - base == pytest.approx(3 * 1.3)


def test_dma_latencies_overlap():
    first, second = steps(load(tile(8)), load(tile(8)))
    assert first.done_ns - first.start_ns == 1300
    assert second.done_ns - first.done_ns == 600


def test_a_small_dma_passes_a_large_one_only_on_another_queue():
    def small_ends_first(**small_options):
        program = load(tile(32768), dge_mode="hwdge"), load(tile(8), **small_options)
        large, small = steps(*program, chip="trn2")
        return small.done_ns < large.done_ns

    assert not small_ends_first(dge_mode="hwdge")
    assert small_ends_first(dge_mode="swdge")
    assert small_ends_first(dge_mode="hwdge", engine="scalar")


def test_two_cores_share_hbm():
    def gb_per_s(cores):
        profile = run(*([load(tile(8192)) for _ in range(50)] for _ in range(cores)), chip="trn2")
        return profile.hbm_bytes / (profile.time_us - 12) / 1000

    assert gb_per_s(1) == pytest.approx(368, rel=0.01)
    assert gb_per_s(2) == pytest.approx(657, rel=0.01)


@pytest.mark.parametrize(("window", "passing"), [(1, 0), (4, 3)])
def test_the_window_bounds_how_many_pass_a_blocked_instruction(window, passing):
    late = tile(16384)
    program = [load(late), copy(tile(8), late), *(copy(tile(8), tile(8)) for _ in range(8))]
    _, blocked, *others = steps(*program, chip=replace(get_chip("trn1"), reorder_window=window))
    assert sum(other.start_ns < blocked.start_ns for other in others) == passing


def test_users_of_an_accumulator_keep_their_order():
    late = tile(16384)
    first = activation(tile(8), late, reduce_cmd="reset_reduce")
    _, opening, adding = steps(load(late), first, activation(tile(8), tile(8), reduce_cmd="reduce"))
    assert adding.start_ns >= opening.end_ns


def test_the_ninth_psum_tile_waits_for_the_first_to_be_evicted():
    banks, program = [psum() for _ in range(9)], []
    for bank in banks:
        program += [matmul(bank, tile(64, "bfloat16")), copy(tile(512), bank)]
    played = steps(*program)
    assert played[14].start_ns < played[1].end_ns
    assert played[16].start_ns == played[1].done_ns


@pytest.mark.parametrize(("kib", "prefetched"), [(64, True), (128, False)])
def test_a_load_runs_ahead_only_into_free_sbuf(kib, prefetched):
    first, second = tile(256 * kib), tile(256 * kib)
    _, use, reload = steps(load(first), copy(tile(1), first), load(second))
    assert (reload.start_ns < use.end_ns) == prefetched


def test_free_space_in_pieces_still_serves_a_large_tile():
    kept, dropped = [tile(5000) for _ in range(4)], [tile(5000) for _ in range(4)]
    program = [load(t) for pair in zip(kept, dropped, strict=True) for t in pair]
    program += [copy(kept[0], t) for t in dropped]
    program += [copy(large := tile(24000), kept[0]), *(copy(large, t) for t in kept)]
    profile = run(program)
    assert profile.sbuf_peak_bytes == 4 * (20000 + 24000)
    assert step(profile, program[12]).start_ns >= step(profile, program[11]).end_ns


def test_the_peak_counts_overlapping_placed_tiles_once():
    first, second = tile(512, address=(0, 0)), tile(512, address=(0, 1024))
    assert run([copy(first, second)]).sbuf_peak_bytes == 3072


def test_a_barrier_waits_for_the_other_cores_store():
    shared = hbm(128 * 16384)
    store = op("dma_copy", "dma", shared, tile(16384))
    read = op("dma_copy", "dma", tile(16384), shared)
    barriers = [op("core_barrier", "sync", shared, shared) for _ in range(2)]
    profile = run([store, barriers[0]], [barriers[1], read], chip="trn2")
    assert step(profile, read).start_ns >= step(profile, store).done_ns + 3000


def test_sendrecv_waits_for_the_senders_data():
    sent = tile(8192)
    produce = copy(sent, tile(8192))
    send, receive = (op("sendrecv", "dma", tile(8192), src) for src in (sent, tile(8192)))
    profile = run([produce, send], [receive], chip="trn2")
    assert step(profile, receive).done_ns > step(profile, produce).done_ns + 3000


def test_nothing_overlaps_across_a_dynamic_loop_iteration():
    head = Instruction("loop_iteration", "sync", (), (), ("kernel.py", 1))
    before, _, after = steps(copy(tile(512), tile(512)), head, matmul())
    assert after.start_ns >= before.done_ns + 500


def test_no_reorder_keeps_an_instruction_in_its_place():
    late = tile(16384)
    pinned = copy(tile(8), tile(8), no_reorder=True)
    _, blocked, after = steps(load(late), copy(tile(8), late), pinned)
    assert after.start_ns >= blocked.end_ns


def test_reordering_adds_no_table_switch():
    late = tile(16384)
    program = [load(late), activation(tile(8), tile(8), "exp"), activation(tile(8), late, "exp")]
    *_, last_exp, sigmoid = steps(*program, activation(tile(8), tile(8), "sigmoid"))
    assert sigmoid.start_ns >= last_exp.end_ns


PSUM_TILES = st.tuples(st.integers(1, 3), st.integers(0, 3), st.booleans())


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(PSUM_TILES, min_size=1, max_size=24))
def test_reordering_never_holds_more_than_eight_banks_or_deadlocks(tiles):
    program, live, uses = [], [], []
    for banks, keep, is_late in tiles:
        while len(live) > keep or banks + sum(use[0] for use in live) > 8:
            program.append(live.pop(0)[2])
        result, moving = psum(512 * banks), tile(512, "bfloat16")
        program += [load(moving)] if is_late else []
        program.append(matmul(result, moving))
        live.append((banks, program[-1], copy(tile(512 * banks), result)))
        uses.append(live[-1])
    profile = run([*program, *(use[2] for use in live)])
    held = [(n, step(profile, a).start_ns, step(profile, b).end_ns) for n, a, b in uses]
    for _, moment, _ in held:
        assert sum(banks for banks, start, end in held if start <= moment < end) <= 8
