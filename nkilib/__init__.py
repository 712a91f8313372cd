"""Fused attention kernels for AWS Trainium and Inferentia, with a strict NKI simulator."""

__version__ = "0.1.0"
