"""Exchanges, barriers and the race detector."""

import threading

import numpy as np
import pytest

from nkilib.sim import SimulationError
from simulator_tests.sim.harness import nisa, nl, run, shared, tile


def exchange(value=0):
    other, received = 1 - nl.program_id(), tile(4, 4)
    nisa.sendrecv(tile(4, 4, value=value), received, other, other, 0)
    return received


def test_the_cores_swap_tiles_and_share_an_output():
    def kernel():
        result, core = shared(2, 4, 4), nl.program_id()
        nisa.dma_copy(result[core], exchange(10 + core))
        return result

    assert run(kernel, cores=2)[:, 0, 0].tolist() == [11, 10]


def publish_then_read(barrier_on):
    tensors, core = {"scratch": shared(2, 4, 4), "result": shared(2, 4, 4)}, nl.program_id()
    nisa.dma_copy(tensors["scratch"][core], tile(4, 4, value=10 + core))
    if barrier_on:
        nisa.core_barrier(tensors[barrier_on], (0, 1))
    nisa.dma_copy(tensors["result"][core], tensors["scratch"][1 - core])
    return tensors["result"]


def test_a_barrier_orders_the_tensor_that_it_names():
    assert run(publish_then_read, "scratch", cores=2)[:, 0, 0].tolist() == [11, 10]
    for other in (None, "result"):
        with pytest.raises(SimulationError, match=r"reads bytes .* no core_barrier"):
            run(publish_then_read, other, cores=2, strict=False)


def test_a_barrier_does_not_excuse_a_race_before_it():
    def kernel():
        result = shared(4, 4)
        nisa.dma_copy(result, tile(4, 4))
        nisa.core_barrier(result, (0, 1))

    with pytest.raises(SimulationError, match="rule O5"):
        run(kernel, cores=2)


@pytest.mark.parametrize(("byte", "races"), [(1, True), (2, False), (3, False)])
def test_races_are_exact_to_the_byte(byte, races):
    def kernel(x):
        if nl.program_id() == 0:
            nisa.dma_copy(x[:, ::2], tile(4, 2, dtype="uint16"))
        else:
            nisa.dma_copy(x.view(nl.uint8)[:, byte::4], tile(4, 2, dtype="uint8"))
        return x

    x = np.zeros((4, 4), np.uint16)
    if races:
        with pytest.raises(SimulationError, match="core 1 writes bytes of 'x'"):
            run(kernel, x, cores=2)
    else:
        assert run(kernel, x, cores=2)[0, :2].tolist() == [1, 256 ** (byte - 2)]


def test_a_scatter_touches_only_its_actual_rows():
    def kernel(x, indices):
        rows = x.vector_select(0, nl.load(indices[nl.program_id()]))
        nisa.dma_copy(rows, tile(16, 4, value=1 + nl.program_id()), oob_mode=nisa.oob_mode.skip)
        return x

    x = np.zeros((5, 4), np.float32)
    apart = np.array([[0, 4] + [99] * 14, [3, 1] + [99] * 14], np.uint32)[..., None]
    assert run(kernel, x, apart, cores=2)[:, 0].tolist() == [1, 2, 0, 2, 1]
    with pytest.raises(SimulationError, match="rule O5"):
        run(kernel, x, np.where(apart == 1, 4, apart).astype(np.uint32), cores=2)


def store_twice(x, spread):
    exchange()
    nisa.dma_copy(x[0], tile(4, 4, value=1 + spread * nl.program_id()))
    return x


def read_beside_update(x, by_index):
    exchange()
    if nl.program_id() == 0:
        nl.load(x[0])
    else:
        nisa.dma_copy(x[nisa.register_alloc(0) if by_index else 0][:1], tile(1, 4))
    return x


@pytest.mark.parametrize(("kernel", "harmless"), [(store_twice, 0), (read_beside_update, 1)])
def test_default_mode_allows_only_the_races_in_aws_kernels(kernel, harmless):
    x = np.zeros((2, 4, 4), np.float32)
    assert run(kernel, x, harmless, cores=2, strict=False)[0, 0, 0] == 1
    for option, strict in ((harmless, True), (1 - harmless, False)):
        with pytest.raises(SimulationError, match="rule O5"):
            run(kernel, x, option, cores=2, strict=strict)


@pytest.mark.parametrize("failing", [0, 1])
def test_one_cores_assertion_reaches_the_caller_and_stops_the_other(failing):
    def kernel():
        exchange()
        assert nl.program_id() != failing, "bad shape"
        exchange()

    threads = threading.active_count()
    with pytest.raises(AssertionError, match="bad shape"):
        run(kernel, cores=2)
    assert threading.active_count() == threads
