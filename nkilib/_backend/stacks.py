"""Which of AWS's packages go together, and which set suits a machine.

Each set is an extra of the same name. ``make install-sdk`` runs this module to list one, before any
dependency is installed. The versions are those of AWS's release manifests and install guides.
"""

import sys
from dataclasses import dataclass

from nkilib._backend import sdk
from nkilib._backend.nki_versions import NKI_05, NKI_06, NKI_07, NkiVersion, release_number
from nkilib.errors import ConfigError


@dataclass(frozen=True)
class Stack:
    """The packages of one Neuron release."""

    extra: str
    nki: NkiVersion
    chips: tuple[str, ...]
    requirements: tuple[str, ...]


_ALL_CHIPS = ("trn1", "inf2", "trn2", "trn3")
NATIVE = Stack(
    "neuron", NKI_07, ("trn2", "trn3"), ("nki>=0.7", "neuronx-cc>=2.28", "torch-neuronx>=2.13")
)
XLA = Stack(
    "neuron-xla", NKI_05, _ALL_CHIPS, ("nki==0.5.*", "neuronx-cc==2.26.*", "torch-neuronx==2.9.*")
)
STANDALONE = Stack("neuron-standalone", NKI_06, _ALL_CHIPS, ("nki==0.6.*", "neuronx-cc==2.27.*"))
STACKS = {stack.extra: stack for stack in (NATIVE, XLA, STANDALONE)}


def get_stack(extra: str = "") -> Stack:
    """The named stack. Without a name, the installed NKI's, else the first that suits the chip."""
    if extra:
        if extra not in STACKS:
            raise ConfigError(f"the stack is {extra!r}; use one of {', '.join(STACKS)}")
        return STACKS[extra]
    chip = sdk.device_target()
    suitable = [stack for stack in STACKS.values() if chip is None or chip.name in stack.chips]
    installed = min(release_number(sdk.versions()["nki"] or "0.0"), NATIVE.nki.number)
    default = suitable[0] if chip else STANDALONE
    return next((stack for stack in suitable if stack.nki.number == installed), default)


if __name__ == "__main__":
    try:
        print(*get_stack(*sys.argv[1:2]).requirements)
    except ConfigError as error:
        sys.exit(f"nkilib: error: {error}")
