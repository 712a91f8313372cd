"""The linear layers' results, on our simulator."""

from hw_tests.cases import collect

globals().update(collect("linear_"))
