"""Test and benchmark calls of the fused attention kernels: inputs, verdicts and rooflines."""

from nkilib.workload.inputs import build_arguments, chunk_arguments, placeholder_arguments
from nkilib.workload.roofline import Roofline, roofline
from nkilib.workload.shape import CACHE_DTYPES, DECODE, HEADLINE, UNSHARDED, Workload
from nkilib.workload.verifier import OUTPUT_LIMIT, Expected, MismatchError, Verdict, verify

__all__ = [
    "CACHE_DTYPES",
    "DECODE",
    "HEADLINE",
    "OUTPUT_LIMIT",
    "UNSHARDED",
    "Expected",
    "MismatchError",
    "Roofline",
    "Verdict",
    "Workload",
    "build_arguments",
    "chunk_arguments",
    "placeholder_arguments",
    "roofline",
    "verify",
]
