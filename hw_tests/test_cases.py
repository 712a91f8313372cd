"""Every test in ``kernel_cases``, with the SDK's back ends behind the ``launcher`` fixture."""

import importlib
import pkgutil

import kernel_cases

for _found in pkgutil.iter_modules(kernel_cases.__path__):
    _module = importlib.import_module(f"kernel_cases.{_found.name}")
    for _name, _test in vars(_module).items():
        if _name.startswith("test_"):
            assert globals().setdefault(_name, _test) is _test, f"two cases are called {_name}"
