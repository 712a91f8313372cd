"""A fake of AWS's ``nrtpy``, for the NEFFs of the fake ``nki``. Run n takes n microseconds."""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class NrtpyTensor:
    @classmethod
    def from_numpy(cls, array, name=None):
        return [array.dtype.name, list(array.shape)]


class NrtpyModel:
    @classmethod
    def load_from_neff(cls, neff_path):
        neff = json.loads(Path(neff_path).read_text())
        assert os.environ["NEURON_LOGICAL_NC_CONFIG"] == str(neff["lnc"])
        model = cls()
        model.input_tensors_info = neff["inputs"]
        return model

    def benchmark(self, inputs, warmup_iter=5, benchmark_iter=5, mode="device"):
        assert inputs == self.input_tensors_info and mode == "device"
        return SimpleNamespace(durations_ms=[n / 1000 for n in range(1, benchmark_iter + 1)])
