"""Linear layers that run the projection kernel. See docs/linear.md."""

from nkilib.linear.layer import Linear, QLinear, QLinearWoQ
from nkilib.linear.memory import AUTO_PACK_MAX_FREE_FRACTION, use_memory_probe
from nkilib.linear.options import Activation, LinearOptions, OutputQuant, WeightResidency
from nkilib.linear.quantized import MXFP4Weight, QuantizedWeight

__all__ = [
    "AUTO_PACK_MAX_FREE_FRACTION",
    "Activation",
    "Linear",
    "LinearOptions",
    "MXFP4Weight",
    "OutputQuant",
    "QLinear",
    "QLinearWoQ",
    "QuantizedWeight",
    "WeightResidency",
    "use_memory_probe",
]
