"""Settings for every test, whichever back end it runs on."""

import os

import pytest

os.environ["NKILIB_SIM_STRICT"] = "1"

pytest.register_assert_rewrite("kernel_cases")
