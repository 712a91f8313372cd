"""The chips we write for, and how one is chosen."""

import os
from dataclasses import dataclass, replace

from nkilib.errors import ConfigError

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
CORES_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
SIMULATOR_VARIABLE = "NKI_SIMULATOR"


@dataclass(frozen=True)
class Target:
    """One chip. Sizes and rates are per physical core."""

    name: str
    generation: int  # NKI's nc_version: 2, 3 or 4
    max_cores: int  # physical cores behind one launch
    sbuf_bytes: int  # per partition
    sbuf_usable_bytes: int  # per partition, after the compiler's reserve
    tensor_ghz: float
    dma_gb_per_s: float
    throttled_tflops: float | None = None  # what a long dense product reaches, if not the peak

    @property
    def bf16_tflops(self) -> float:
        """Peak of the 128 x 128 array, counting a multiply-add as two operations."""
        return 2 * 128 * 128 * self.tensor_ghz / 1000

    @property
    def sustained_tflops(self) -> float:
        """The bf16 rate that the Tensor engine keeps up."""
        return self.throttled_tflops or self.bf16_tflops

    @property
    def sdk_name(self) -> str:
        """The target that AWS's compiler is given. inf2 has trn1's core, and runs its code."""
        return "trn1" if self.name == "inf2" else self.name


# The throttled rates are device measurements: rows 22a and 23a of docs/timing-model.md.
TRN1 = Target("trn1", 2, 1, 192 * 1024, 180_216, 2.8, 272.0, 78.6)
INF2 = replace(TRN1, name="inf2", throttled_tflops=56.85)
TRN2 = Target("trn2", 3, 2, 224 * 1024, 212_984, 2.4, 368.0)
TRN3 = Target("trn3", 4, 2, 256 * 1024, 245_752, 2.4, 528.0)
TRN3PRE = replace(TRN3, name="trn3pre")  # trn3's first revision, a target of its own to the SDK

_BY_NAME = {
    "trn1": TRN1,
    "inf2": INF2,
    "gen2": TRN1,
    "trn2": TRN2,
    "gen3": TRN2,
    "trn3": TRN3,
    "trn3pre": TRN3PRE,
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
