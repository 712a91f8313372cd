"""Decode, whole generations and the stage kernels, on our simulator."""

from kernel_cases.generation import *  # noqa: F403
from kernel_cases.non_finite import *  # noqa: F403
from kernel_cases.stages import *  # noqa: F403
from kernel_cases.tkg import *  # noqa: F403
