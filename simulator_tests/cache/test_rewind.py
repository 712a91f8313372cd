"""Taking drafts back from windows, under `max_rewind`."""

import pytest

from nkilib.cache import KVLayerSpec, SpecError, WindowError
from simulator_tests.cache.support import FULL, HYBRID, SLIDING, Layout, append, held, make, serve


@pytest.mark.parametrize("layout", [Layout.Paged, Layout.Continuous])
@pytest.mark.parametrize(("window", "depth"), [(8, 4), (6, 1), (1, 9)])
def test_max_rewind_holds_at_every_alignment(layout, window, depth):
    spec = KVLayerSpec(window=window, layout=layout)
    cache = make(spec, max_rewind=depth, max_tokens_per_seq=128)
    slot, _ = cache.admit()
    for length in range(1, 60):
        append(cache, slot, [length - 1] + [99] * depth)
        cache.rewind(slot, depth)
        assert held(cache, 0, slot) == list(range(length))[-window:]


def test_rewinds_add_up_from_the_furthest_length():
    cache = make(SLIDING, max_rewind=4)
    slot, _ = serve(cache, range(41))
    with pytest.raises(WindowError, match="keep at least 36"):
        for length in range(40, 0, -1):
            cache.rewind(slot, 1)
            assert held(cache, 0, slot) == list(range(length))[-8:]


@pytest.mark.parametrize(("depth", "blocks"), [(0, 3), (1, 4), (4, 4), (5, 5), (10**9, 17)])
def test_max_rewind_widens_the_windows_pool(depth, blocks):
    assert sum(make(SLIDING, max_rewind=depth).blocks()["paged window 8, 2 x 4"]) == 2 * blocks


@pytest.mark.parametrize(("spec", "depth"), [(HYBRID, 1), (FULL, -1), (FULL, 1.0), (FULL, None)])
def test_a_max_rewind_that_cannot_hold_is_refused(spec, depth):
    with pytest.raises(SpecError, match="max_rewind"):
        make(spec, max_rewind=depth)
