"""Fused attention kernels for AWS Trainium and Inferentia, with a strict NKI simulator."""

from nkilib import _overlay

_overlay.attach_sdk(globals())

__version__ = "0.1.0"
