"""AWS's compiler accepts every call in the catalogue. This needs the SDK but no device."""

import pytest

from hw_tests.catalog import CALLS, CHIPS, chip_id
from nkilib._backend.sdk import compile_kernel
from nkilib.targets import get_target


@pytest.mark.parametrize(
    ("call", "chip"),
    [
        pytest.param(call, chip, id=f"{call.name}-{chip_id(chip)}")
        for call in CALLS
        for chip in CHIPS
        if chip[0] in call.targets
    ],
)
def test_compiles(compiler, call, chip, tmp_path):
    name, cores = chip
    neff = compile_kernel(call.kernel, call.arguments(), get_target(name), cores, tmp_path)
    assert neff.is_relative_to(tmp_path.resolve())
