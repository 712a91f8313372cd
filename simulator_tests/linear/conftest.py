import pytest

from nkilib.launch import observe


@pytest.fixture(autouse=True)
def _simulator_by_default(monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")


@pytest.fixture
def launches():
    """The launches that the test makes."""
    made = []
    with observe(made.append):
        yield made
