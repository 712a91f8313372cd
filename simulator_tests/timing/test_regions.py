"""Finding the earlier accesses that a new one overlaps."""

from dataclasses import replace
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from nkilib.experimental.attention import swa_fused_cte
from nkilib.sim.run import trace_kernel
from nkilib.sim.timing import replay
from nkilib.sim.timing.regions import Region, RegionIndex
from nkilib.targets import TRN1
from nkilib.workload import Workload, placeholder_arguments
from simulator_tests.timing.traces import hbm, view

DIMS = st.lists(
    st.tuples(st.sampled_from([1, 3, 8, 16, 64, 128]), st.integers(1, 4)), min_size=1, max_size=3
)
FAMILIES = st.tuples(DIMS, st.sets(st.integers(0, 400), min_size=10, max_size=25))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(FAMILIES, min_size=1, max_size=3), st.randoms(use_true_random=True))
def test_the_lookup_finds_what_trying_every_pair_finds(families, random):
    whole, storage = hbm(4096), RegionIndex()
    accesses = [view(whole, offset, *dims) for dims, offsets in families for offset in offsets]
    random.shuffle(accesses)
    regions = {storage.region(access) for access in accesses}
    for region in regions:
        assert set(region.overlapping) == set(filter(region.overlaps, regions))
        assert len(set(region.overlapping)) == len(region.overlapping)


def pairs_tried(action):
    count, overlaps = 0, Region.overlaps

    def counting(ours, theirs):
        nonlocal count
        count += 1
        return overlaps(ours, theirs)

    with mock.patch.object(Region, "overlaps", counting):
        action()
    return count


def test_a_column_is_compared_only_with_its_neighbours():
    whole, storage = hbm(128 * 8000), RegionIndex()
    columns = [view(whole, 4 * n, (8000, 128), (1, 4)) for n in range(2000)]
    assert pairs_tried(lambda: [storage.region(column) for column in columns]) < 2 * len(columns)


def test_the_replay_is_linear_in_the_prior():
    def work(prior):
        arguments = placeholder_arguments(replace(Workload(window=0), tokens=128, prior=prior))
        trace = trace_kernel(swa_fused_cte, (), arguments, target=TRN1, compute=False)[1]
        return pairs_tried(lambda: replay(trace))

    assert work(32_000) < 4.5 * work(8000)
