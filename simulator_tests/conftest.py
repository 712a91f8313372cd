"""Our simulator as the back end of the cases in ``hw_tests/cases``, on every chip."""

import pytest

from hw_tests.catalog import CHIPS, chip_id
from nkilib.launch import resolve
from nkilib.targets import CORES_VARIABLE, SIMULATOR_VARIABLE, TARGET_VARIABLE


@pytest.fixture(autouse=True, scope="module")
def _ignore_the_shells_neuron_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in (TARGET_VARIABLE, CORES_VARIABLE, SIMULATOR_VARIABLE):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(params=CHIPS, ids=chip_id)
def launcher(request, monkeypatch):
    name, cores = request.param
    monkeypatch.setenv(TARGET_VARIABLE, name)
    return resolve("simulator", cores=cores)
