"""AWS's simulator and the device as back ends of the cases in ``hw_tests/cases``.

Under plain pytest a back end that is missing skips its tests, with the reason. With
``--backend``, as the make targets pass it, the run stops at once instead.
"""

import functools

import pytest

from hw_tests.catalog import CHIPS, chip_id
from nkilib.errors import BackendError, NkilibError
from nkilib.launch import resolve
from nkilib.targets import TARGET_VARIABLE


@functools.cache
def _why_missing(backend):
    try:
        resolve(backend)
    except BackendError as error:
        return str(error)
    return None


def pytest_configure(config):
    if backend := config.getoption("--backend"):
        try:
            resolve(backend)
        except NkilibError as error:
            raise pytest.UsageError(f"--backend={backend}: {error}") from None


def pytest_generate_tests(metafunc):
    if "launcher" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("--backend")
    params = []
    for backend in [chosen] if chosen else ["sdk-simulator", "device"]:
        if reason := _why_missing(backend):
            params.append(pytest.param(None, id=backend, marks=pytest.mark.skip(reason=reason)))
        elif backend == "device":
            params.append(pytest.param(resolve(backend), id=backend))
        else:
            for name, cores in CHIPS:
                launcher = resolve(backend, target=name, cores=cores)
                params.append(pytest.param(launcher, id=f"{backend}-{chip_id((name, cores))}"))
    metafunc.parametrize("launcher", params, indirect=True)


@pytest.fixture
def launcher(request, monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, request.param.target.name)
    return request.param


@pytest.fixture
def compiler():
    """Skips a test where there is no SDK to compile with."""
    if reason := _why_missing("sdk-simulator"):
        pytest.skip(reason)
