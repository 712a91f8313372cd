"""An error in a shared helper says which of its uses is at fault."""

import linecache
import re

import pytest

from nkilib.sim import SimulationError
from simulator_tests.sim.harness import nisa, nl, psum, run, shared, tile


def quoted_lines(kernel, **options):
    """The code at each line that the kernel's error names, in order."""
    with pytest.raises(SimulationError) as caught:
        run(kernel, **options)
    places = re.findall(r"(\S+\.py):(\d+)", str(caught.value))
    assert caught.value.source == (places[0][0], int(places[0][1]))
    return [linecache.getline(path, int(number)).strip() for path, number in places]


def move(dst, src):
    nisa.dma_copy(dst, src)


def store(src):
    move(shared(4, 4), src)


def test_the_callers_are_listed_up_to_the_kernel():
    def kernel():
        store(tile(4, 4))
        store(psum(4, 4))

    assert quoted_lines(kernel) == [
        "nisa.dma_copy(dst, src)",
        "move(shared(4, 4), src)",
        "store(psum(4, 4))",
    ]


def filled(width):
    return tile(4, width)


def test_an_overflow_found_after_the_run_lists_its_callers_too():
    def kernel():
        first = filled(30_000)
        second = filled(30_000)
        nisa.tensor_copy(first, second)

    assert quoted_lines(kernel)[1:] == ["return tile(4, width)", "second = filled(30_000)"]


def test_a_race_lists_the_callers_of_both_accesses():
    def kernel():
        result = shared(4, 4)
        if nl.program_id() == 0:
            move(result, tile(4, 4))
        else:
            move(tile(4, 4), result)

    lines = quoted_lines(kernel, cores=2, strict=False)
    callers = [line for line in lines if line != "nisa.dma_copy(dst, src)"]
    assert callers == ["move(tile(4, 4), result)", "move(result, tile(4, 4))"]
