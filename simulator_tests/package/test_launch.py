"""Choosing a back end, and what a launch guarantees on each. The SDK's two run on a fake."""

import os

import ml_dtypes
import numpy as np
import pytest

from nkilib._backend import sdk
from nkilib._backend.inplace import kernel_function, returned_parameters
from nkilib.errors import BackendError, ConfigError
from nkilib.launch import BACKENDS, launch, observe, resolve
from nkilib.targets import CORES_VARIABLE, INF2, TARGET_VARIABLE, TRN1, TRN2, TRN3
from simulator_tests.package.mock_sdk import write_files
from simulator_tests.package.toy_kernels import exchange

CORES = CORES_VARIABLE


def _arrays(dtype=np.float32):
    values = np.arange(-16, 16).reshape(2, 4, 4).astype(dtype)
    return values[0].copy(), values[1].copy()


@pytest.fixture(params=BACKENDS)
def backend(request, machine, fake_nki):
    machine("trn2.48xlarge")
    return request.param


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_arrays_are_updated_in_place(backend, dtype):
    (update, cache), (new, old) = _arrays(dtype), _arrays(dtype)
    previous, returned = launch(exchange, update, cache=cache, backend=backend)
    assert returned is cache
    assert previous.tobytes() == old.tobytes()
    assert cache.tobytes() == update.tobytes() == new.tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_torch_tensors_are_updated_in_place(backend, name):
    torch = pytest.importorskip("torch")
    update, cache = (torch.from_numpy(array).to(getattr(torch, name)) for array in _arrays())
    old = cache.float()
    previous, returned = launch(exchange, update, cache, backend=backend)
    assert returned is cache
    assert previous.dtype == cache.dtype and torch.equal(previous.float(), old)
    assert torch.equal(cache.float(), update.float())


def test_each_back_end_is_the_one_that_runs(machine, fake_nki):
    machine("trn2.48xlarge")
    for name in BACKENDS:
        launch(exchange, *_arrays(), backend=name)
    assert fake_nki.calls == [("simulator", "trn1", 1), ("device", "trn2", 2)]
    assert TARGET_VARIABLE not in os.environ


def test_sdk_simulator_under_its_other_name(fake_nki, monkeypatch):
    simulate = fake_nki.simulate
    monkeypatch.delattr(fake_nki, "simulate")
    fake_nki.simulate_kernel = lambda kernel, **arguments: simulate(kernel)(**arguments)
    resolve("sdk-simulator", target="trn3")(exchange, *_arrays())
    assert fake_nki.calls == [("simulator", "trn3", 2)]


def test_default_back_end(machine, fake_nki, monkeypatch):
    with pytest.raises(BackendError, match="NKI_SIMULATOR=1"):
        resolve()
    machine("inf2.xlarge")
    assert (resolve().backend, resolve().target, resolve().cores) == ("device", INF2, 1)
    assert resolve("device", target="trn1").target == TRN1  # the same core
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    assert resolve().backend == "simulator"
    with pytest.raises(BackendError, match="unset it"):
        resolve("device")


@pytest.mark.parametrize("name", [None, "sdk-simulator", "device"])
def test_nothing_falls_back_without_the_sdk(name, machine, no_sdk):
    machine("trn1.2xlarge")
    with pytest.raises(BackendError, match="SDK is not installed"):
        resolve(name)


@pytest.mark.parametrize(
    ("version", "message"),
    [("0.0.1", "placeholder"), ("0.4.0+1234", "too old"), ("0.10.0", "`import nki` fails")],
)
def test_an_unusable_nki_is_named(version, message, no_sdk, monkeypatch):
    monkeypatch.setattr(sdk, "versions", lambda: {"nki": version})
    with pytest.raises(BackendError, match=message):
        resolve("sdk-simulator")


def test_the_device_must_exist_and_match(machine, fake_nki, monkeypatch):
    with pytest.raises(BackendError, match="no Neuron device"):
        resolve("device")
    root = machine("HVM domU")
    with pytest.raises(BackendError, match=f"set {TARGET_VARIABLE}"):
        resolve("device")
    driver = "sys/devices/virtual/neuron_device/neuron0/info/architecture/instance_type"
    write_files(root, {driver: "Trn2\n"})
    assert resolve("device").target == TRN2
    with pytest.raises(BackendError, match="target is trn1, but the device is trn2"):
        resolve("device", target="trn1")
    with pytest.raises(ConfigError, match=f"set {CORES}=1"):
        resolve("device", cores=1)
    monkeypatch.setenv(CORES, "1")
    assert resolve("device").cores == 1


def test_trn3pre_is_simulated_as_trn3_and_named_to_the_sdk(machine, fake_nki, monkeypatch):
    machine("trn3.48xlarge")
    monkeypatch.setenv(TARGET_VARIABLE, "trn3pre")
    assert resolve("simulator").target.generation == TRN3.generation
    launch(exchange, *_arrays())
    assert fake_nki.calls == [("device", "trn3pre", 2)]


def test_default_target_and_cores(monkeypatch):
    assert (resolve("simulator").target, resolve("simulator").cores) == (TRN1, 1)
    monkeypatch.setenv(TARGET_VARIABLE, "trn3")
    assert (resolve("simulator").target, resolve("simulator").cores) == (TRN3, 2)
    monkeypatch.setenv(CORES, "1")
    assert resolve("simulator").cores == 1
    monkeypatch.setenv(CORES, "2")
    with pytest.raises(ConfigError, match=f"{CORES} is '2'; inf2 takes 1"):
        resolve("simulator", target="inf2")


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (exchange, {"backend": "gpu"}, "backend is 'gpu'"),
        (exchange, {"cores": 2}, "trn1 takes 1"),
        (exchange, {"cores": True}, "cores is True"),
        (exchange[2], {}, "without brackets"),
        ("exchange", {}, "kernel is a str"),
    ],
)
def test_a_bad_launch_is_refused(kernel, options, message):
    with pytest.raises(ConfigError, match=message):
        launch(kernel, *_arrays(), **{"backend": "simulator", **options})


def test_observers_see_finished_launches_inside_their_block():
    launcher, (update, cache) = resolve("simulator", target="trn2"), _arrays()
    outer, inner = [], []
    with observe(outer.append):
        with observe(inner.append):
            launcher(exchange, update, cache=cache)
        with pytest.raises(AssertionError, match="refuse is set"):
            launcher(exchange, update, cache, refuse=True)
        launcher(exchange, update, cache)
    launcher(exchange, update, cache)
    assert (len(outer), len(inner)) == (2, 1)
    assert (inner[0].launcher, inner[0].kernel) == (launcher, exchange)
    assert inner[0].args[0] is update and inner[0].kwargs["cache"] is cache


def _returns_by_option(a, b, both):
    out = [a]
    return (out, b, a) if both else a


def _returns_either(a, b, first):
    if first:
        return a
    return b


def test_in_place_results_are_read_from_the_source():
    assert returned_parameters(kernel_function(exchange[2]), 2) == (None, "cache")
    assert returned_parameters(_returns_by_option, 3) == (None, "b", "a")
    assert returned_parameters(_returns_by_option, 1) == ("a",)
    with pytest.raises(BackendError, match="return statements disagree"):
        returned_parameters(_returns_either, 1)
