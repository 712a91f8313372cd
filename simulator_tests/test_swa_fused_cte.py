"""The contract of `swa_fused_cte`, on our simulator."""

from hw_tests.cases import collect

globals().update(collect("cte_"))
