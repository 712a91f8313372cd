"""The linear layers' results, on our simulator."""

from kernel_cases.linear_dense import *  # noqa: F403
from kernel_cases.linear_quantized import *  # noqa: F403
