"""The probes' kernels. Like ours, they keep to the Python that every version of NKI accepts."""
