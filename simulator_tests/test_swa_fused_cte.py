"""The contract of `swa_fused_cte`, on our simulator."""

from kernel_cases.cte_cache import *  # noqa: F403
from kernel_cases.cte_interface import *  # noqa: F403
from kernel_cases.cte_shapes import *  # noqa: F403
from kernel_cases.cte_softmax import *  # noqa: F403
