"""The launcher that only models time."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nkilib import timing
from nkilib.bench.layer_step import Append, run_step
from nkilib.errors import ConfigError
from nkilib.experimental.attention import swa_fused_cte, swa_fused_tkg
from nkilib.launch import observe
from nkilib.linear import Linear
from nkilib.sim import profile
from nkilib.targets import TARGET_VARIABLE
from nkilib.timing import TimingLauncher
from nkilib.workload import Workload, build_arguments


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], timing.replay
    monkeypatch.setattr(timing, "replay", lambda trace: found.append(trace) or replay(trace))
    return found


def test_a_launch_takes_the_time_of_a_real_run_and_changes_nothing(monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, "trn2")
    timer, arguments = TimingLauncher(), build_arguments(Workload(tokens=140, prior=33))
    before = arguments["k_cache"].tobytes()
    output, k_cache, _ = timer(swa_fused_cte, **arguments)
    assert k_cache is arguments["k_cache"] and k_cache.tobytes() == before
    assert output.shape == (1, 140, 128) and not output.any() and output.flags.writeable
    (launch,) = timer.launches
    assert (launch.kernel, launch.shapes["hidden_states"]) == ("swa_fused_cte", (1, 140, 128))
    assert timer.time_us == launch.time_us == profile(swa_fused_cte[2], **arguments).time_us


def test_a_shape_is_modelled_once_and_returns_each_calls_own_cache(replays):
    timer = TimingLauncher("trn1")
    for seed, window in ((0, 128), (1, 128), (0, 64)):
        arguments = build_arguments(Workload(tokens=1, prior=100, seed=seed))
        results = timer(swa_fused_tkg, **{**arguments, "sliding_window": window})
        assert results[2] is arguments["v_cache"]
    assert (len(timer.launches), timer.compilations, len(replays)) == (3, 2, 2)


def repeat(x, count):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    bound = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.dma_copy(dst=bound, src=count)
    trips = nisa.register_alloc()
    nisa.register_load(trips, bound)
    for _ in nl.dynamic_range(trips):
        nisa.dma_copy(dst=out, src=x)
    return out


def test_a_dynamic_loop_is_modelled_for_each_bound(replays):
    timer = TimingLauncher("trn2", cores=1)
    for trips in (2, 20, 2):
        timer(repeat, np.zeros((128, 512), np.float32), np.full((1, 1), trips, np.int32))
    short, long, again = (launch.time_us for launch in timer.launches)
    assert long > short + 5 and again == short
    assert (timer.compilations, len(replays)) == (1, 2)


def test_it_times_every_launch_of_a_layer(monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, "trn1")
    timer, seen = TimingLauncher(), []
    with observe(seen.append):
        run_step(timer, Workload(window=0), [Append(200, 1), Append(0, 130), Append(7, 1)])
    real = [profile(each.kernel, **each.kwargs).time_us for each in seen]
    assert real and [launch.time_us for launch in timer.launches] == real


def test_it_serves_linear_and_torch():
    torch = pytest.importorskip("torch")
    timer, layer = TimingLauncher("trn1"), Linear.make(torch.ones(256, 128, dtype=torch.bfloat16))
    result = layer(torch.ones(3, 128, dtype=torch.bfloat16), launcher=timer)
    assert result.shape == (3, 256) and not result.any()
    assert [launch.kernel for launch in timer.launches] == ["linear"]
    assert timer(repeat, torch.ones(4, 4), torch.full((1, 1), 2).int()).dtype == torch.float32


def test_what_is_refused_is_not_recorded():
    with pytest.raises(ConfigError, match="trn1 takes 1"):
        TimingLauncher("trn1", cores=2)
    timer = TimingLauncher("trn1")
    with pytest.raises(AssertionError, match="limit for decode"):
        timer(swa_fused_tkg, **build_arguments(Workload(tokens=9)))
    assert (timer.launches, timer.compilations) == ([], 0)
