"""Our simulator as the back end of the cases in ``kernel_cases``, on every chip."""

import pytest

from nkilib.targets import TARGET_VARIABLE, get_target

CHIPS = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]


@pytest.fixture(params=CHIPS, ids=lambda chip: f"{chip[0]}x{chip[1]}")
def launcher(request, monkeypatch):
    from nkilib.launch import Launcher

    name, cores = request.param
    monkeypatch.setenv(TARGET_VARIABLE, name)
    return Launcher("simulator", get_target(name), cores)
