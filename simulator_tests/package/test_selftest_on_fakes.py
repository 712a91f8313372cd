"""`nkilib selftest` on the device back end. On fakes: the plumbing only."""

import json

from nkilib._backend import sdk
from nkilib.cli.main import main
from simulator_tests.package.test_host_launch import xla  # noqa: F401  (a fixture)


def _statuses(folder, only):
    path = folder / "report.json"
    assert main(["selftest", "--only", only, "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    assert (report["backend"], report["instance_type"]) == ("device", "trn2.48xlarge")
    return {entry["status"] for entry in report["checks"]}


def test_e4m3fn_caches_go_as_device_tensors_under_the_flag(xla, tmp_path):  # noqa: F811
    assert _statuses(tmp_path, "e4m3fn device") == {"passed"}
    assert xla.count(f"tensors {sdk.E4M3FN_FLAG}") == 2


def test_without_torch_neuronx_only_device_tensors_are_skipped(machine, fake_nki, tmp_path):
    machine("trn2.48xlarge")
    assert _statuses(tmp_path, "e4m3fn device") == {"skipped"}
    assert _statuses(tmp_path, "op=silu") == {"passed"}


def test_without_the_sdk_it_names_the_simulator(no_sdk, capsys):
    assert main(["selftest"]) == 1
    assert "--backend simulator" in capsys.readouterr().err
