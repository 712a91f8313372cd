"""The chips we write for, and how one is chosen."""

import os
from dataclasses import dataclass

from nkilib.errors import ConfigError

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
CORES_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
SIMULATOR_VARIABLE = "NKI_SIMULATOR"


@dataclass(frozen=True)
class Target:
    """One NeuronCore generation. Sizes and rates are per physical core."""

    name: str
    generation: int  # NKI's nc_version: 2, 3 or 4
    max_cores: int  # physical cores behind one launch
    sbuf_bytes: int  # per partition
    sbuf_usable_bytes: int  # per partition, after the compiler's reserve
    tensor_ghz: float
    dma_gb_per_s: float

    @property
    def bf16_tflops(self) -> float:
        """Peak of the 128 x 128 array, counting a multiply-add as two operations."""
        return 2 * 128 * 128 * self.tensor_ghz / 1000


TRN1 = Target("trn1", 2, 1, 192 * 1024, 180_216, 2.8, 272.0)
TRN2 = Target("trn2", 3, 2, 224 * 1024, 212_984, 2.4, 368.0)
TRN3 = Target("trn3", 4, 2, 256 * 1024, 245_752, 2.4, 528.0)

_BY_NAME = {
    "trn1": TRN1,
    "inf2": TRN1,
    "gen2": TRN1,
    "trn2": TRN2,
    "gen3": TRN2,
    "trn3": TRN3,
    "gen4": TRN3,
}


def get_target(name: str | None = None) -> Target:
    """Return the named chip; without a name, the one in the environment, else trn1."""
    source = "target" if name else TARGET_VARIABLE
    chosen = name or os.environ.get(TARGET_VARIABLE) or "trn1"
    try:
        return _BY_NAME[chosen.strip().lower()]
    except KeyError:
        raise ConfigError(f"{source} is {chosen!r}; use one of {', '.join(_BY_NAME)}") from None
