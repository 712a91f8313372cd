"""Tests of the kernels' contracts that run unchanged on every back end.

Each takes the `launcher` fixture, which `simulator_tests/` and `hw_tests/` define. A new module
here is collected by both.
"""

import importlib
import pkgutil


def collect(prefix="", *, without=()):
    """The tests, by name, of the modules whose names start with `prefix` and none of `without`."""
    tests = {}
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith(prefix) and not found.name.startswith(without):
            for name, test in vars(importlib.import_module(f"{__name__}.{found.name}")).items():
                if name.startswith("test_"):
                    assert tests.setdefault(name, test) is test, f"two cases are called {name}"
    assert tests, f"no module of cases starts with {prefix!r}"
    return tests
