"""Fused attention kernels for AWS Trainium and Inferentia, with a strict NKI simulator."""
