"""Decode, whole generations, the stage kernels and every other case, on our simulator."""

from hw_tests.cases import collect

globals().update(collect(without=("cte_", "linear_")))
