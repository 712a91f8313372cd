"""Tests of the kernels' contracts that run unchanged on every back end.

Each takes the `launcher` fixture, which `simulator_tests/` and `hw_tests/` define.
"""
