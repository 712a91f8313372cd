"""Runs kernels that AWS ships, unmodified, on our simulator. See docs/conformance.md."""
