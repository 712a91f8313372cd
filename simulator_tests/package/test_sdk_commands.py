"""Compiling, timing, doctor and the make targets, against a fake SDK: the plumbing only."""

import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest

from hw_tests import bench
from hw_tests.catalog import CALLS, Call
from nkilib._backend import sdk
from nkilib._backend.inplace import kernel_function, returned_parameters
from nkilib.cli.main import main
from nkilib.errors import BackendError
from nkilib.experimental import attention
from nkilib.launch import resolve
from nkilib.sim.run import trace_kernel
from nkilib.targets import TRN2, get_target
from simulator_tests.package.mock_sdk import ROOT, run

EXCHANGE = "simulator_tests.package.toy_kernels:exchange"
ONE_CASE = "test_twelve_positional_arguments"
needs_no_sdk = pytest.mark.skipif(sdk.sdk_installed(), reason="the real SDK is installed")


def _arguments(**options):
    update, cache = np.ones((2, 4, 4), ml_dtypes.float8_e4m3fn)
    return {"update": update, "cache": cache, **options}


def _make(target, arguments="", check=True):
    command = ("make", target, f"PYTHON={sys.executable}", f"ARGS={arguments}")
    path = os.environ.get("PYTHONPATH", "")
    return run(*command, cwd=ROOT, check=check, PYTHONPATH=path, MAKEFLAGS="")


def test_compiling_needs_no_device(fake_nki, tmp_path, monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")  # must not reach the child, which would only simulate
    neff = json.loads(sdk.compile_kernel(EXCHANGE, _arguments(), TRN2, 2, tmp_path).read_text())
    assert (neff["target"], neff["lnc"]) == ("trn2", 2)
    assert neff["inputs"]["cache"] == ["float8_e4m3", [4, 4]]

    with pytest.raises(BackendError, match=r"(?s)did not compile for trn2.*refuse is set"):
        sdk.compile_kernel(EXCHANGE, _arguments(refuse=True), TRN2, 2, tmp_path)


def test_bench_writes_measured_beside_modelled(machine, fake_nki, tmp_path, monkeypatch):
    machine("trn2.48xlarge")
    monkeypatch.setattr(bench.tempfile, "tempdir", str(tmp_path))
    python = tmp_path / "nrtpy-python"  # an environment of its own, as the real one needs
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{sys.path[0]}" exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    calls = [
        Call("refused", EXCHANGE, lambda: _arguments(refuse=True)),
        Call("exchange", EXCHANGE, _arguments),
        Call("untimed", EXCHANGE, _arguments, timed=False),
        Call("elsewhere", EXCHANGE, _arguments, targets=("trn1",)),
    ]
    monkeypatch.setattr(bench, "CALLS", calls)
    output = tmp_path / "bench.json"

    status = bench.main([f"--nrtpy-python={python}", f"--output={output}", "--iterations=101"])

    report = json.loads(output.read_text())
    refused, timed = report["results"]
    assert status == 1 and "refuse is set" in refused["error"]
    assert [timed[key] for key in ("min_us", "median_us", "p99_us")] == pytest.approx([1, 51, 100])
    assert timed["modelled_us"] > 0
    assert report["version"] == 1 and set(report["packages"]) > set(sdk.PACKAGES)
    assert (report["instance_type"], report["target"], report["cores"]) == (
        "trn2.48xlarge",
        "trn2",
        2,
    )


def test_the_catalogue_holds_every_attention_kernel():
    listed = {call.kernel for call in CALLS}
    assert {f"{attention.__name__}:{name}" for name in attention.__all__} <= listed
    assert len({call.name for call in CALLS}) == len(CALLS)


@pytest.mark.parametrize("kernel", sorted({call.kernel for call in CALLS}))
def test_a_device_launch_would_update_what_the_simulator_does(kernel):
    call = next(call for call in CALLS if call.kernel == kernel)
    arguments, target = call.arguments(), get_target(call.targets[0])
    results, _ = trace_kernel(call.load_kernel(), (), arguments, target=target, compute=False)
    results = results if isinstance(results, tuple) else (results,)
    names = {id(value): name for name, value in arguments.items()}
    expected = tuple(names.get(id(result)) for result in results)
    assert returned_parameters(kernel_function(call.load_kernel()), len(results)) == expected


@needs_no_sdk
@pytest.mark.parametrize("target", ["test-sdk", "test-hw", "bench-hw"])
def test_make_targets_fail_at_once_without_the_sdk(target):
    done = _make(target, check=False)
    assert done.returncode != 0 and done.stdout.count("\n") <= 2
    assert "nkilib: error:" in done.stderr and "AWS's package index" in done.stderr


@pytest.mark.parametrize("target", ["test-hw", "bench-hw"])
def test_make_targets_fail_at_once_without_a_device(target, fake_nki):
    done = _make(target, check=False)
    assert done.returncode != 0 and "no Neuron device" in done.stderr


@needs_no_sdk
def test_plain_pytest_skips_with_the_reason_unless_a_back_end_is_named():
    command = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "hw_tests")
    selected = ("-k", f"{ONE_CASE} or test_compiles")
    report = run(*command, *selected, cwd=ROOT).stdout
    assert "AWS's package index" in report and " skipped" in report and " passed" not in report
    named = run(*command, "--backend=device", cwd=ROOT, check=False)
    assert named.returncode == pytest.ExitCode.USAGE_ERROR and "package index" in named.stderr


def test_make_test_sdk_simulates_and_compiles(fake_nki, tmp_path):
    selection = f"-v --basetemp={tmp_path}/runs -k 'trn2x2 and ({ONE_CASE} or prefill-small)'"
    passed = [line for line in _make("test-sdk", selection).stdout.split("\n") if "PASSED" in line]
    assert any("sdk-simulator-trn2x2" in line for line in passed)
    assert any("test_compiles[prefill-small-trn2x2]" in line for line in passed)


def test_make_test_hw_runs_the_cases_on_the_device(machine, fake_nki):
    machine("trn1.2xlarge")
    report = _make("test-hw", f"-v -k {ONE_CASE}").stdout
    assert any("[device" in line and "PASSED" in line for line in report.split("\n"))


def test_doctor_describes_the_machine(machine, fake_nki, capsys):
    machine("trn2.48xlarge")
    assert main(["doctor", "--require", "device"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "Instance type trn2.48xlarge Devices neuron0 Default back end device" in report
    assert "Target trn2 Cores per launch 2" in report
    assert f"{sdk.E4M3FN_FLAG} which is not in NEURON_CC_FLAGS" in report
    assert "swa_fused_cte ours" in report


@pytest.mark.parametrize(
    ("version", "compiler", "problem"),
    [
        ("0.5.0+1234", True, None),
        ("0.4.0+1234", True, "nki 0.4.0+1234 is too old; install 0.5 or later"),
        ("0.7.0", False, "neuronx-cc is not on PATH"),
        ("0.0.1", False, None),  # PyPI's placeholder is no SDK
    ],
)
def test_doctor_fails_on_an_unusable_sdk(version, compiler, problem, fake_nki, monkeypatch, capsys):
    monkeypatch.setattr(sdk, "versions", lambda: dict.fromkeys(sdk.PACKAGES) | {"nki": version})
    if not compiler:
        monkeypatch.setenv("PATH", "")
    assert main(["doctor"]) == (1 if problem else 0)
    report, error = capsys.readouterr()
    assert "Cores per launch" in report and (problem in error if problem else not error)
    assert main(["doctor", "--require", "simulator"]) == 0


def test_a_compiler_beside_the_interpreter_must_be_on_the_path(machine, fake_nki, monkeypatch):
    machine("trn1.2xlarge")
    folder = os.path.dirname(sdk.compiler_path())
    monkeypatch.setattr(sys, "executable", os.path.join(folder, "python"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match=f"activate the environment, or add {folder}"):
        resolve("device")


def test_doctor_reports_problems_without_failing(no_sdk, monkeypatch, capsys):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn9")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "SDK is not installed" in report and "is 'trn9'; use one of" in report
