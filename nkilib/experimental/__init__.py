"""Kernels under the names that AWS's NKI library gives them."""
