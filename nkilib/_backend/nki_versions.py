"""The versions of NKI that we support, how their APIs differ, and how one is chosen.

The simulator provides the API of 0.6. The tables hold what AWS's API reference and release notes
for Neuron 2.31, 2.32 and 2.33 show to differ from it, by dotted name, as in `nki.isa.topk`.
"""

import functools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib import metadata

from nkilib.errors import ConfigError

NKI_VARIABLE = "NKILIB_NKI_VERSION"


@dataclass(frozen=True, order=True)
class NkiVersion:
    """One release of NKI. Later ones compare greater."""

    number: tuple[int, int]
    neuron: str  # the Neuron release that ships it
    traces_python: bool  # False: a parser reads the source, and takes a subset of Python

    def __str__(self) -> str:
        return "{}.{}".format(*self.number)

    def lacks(self, dotted: str) -> str | None:
        """Why this version has no such name, if another version has it."""
        parts = dotted.split(".")
        for name in (".".join(parts[:end]) for end in range(2, len(parts) + 1)):
            if name in ADDED and self < ADDED[name]:
                return f"NKI {self} has no {name}; {ADDED[name]} adds it"
            if name in REMOVED and self >= REMOVED[name][0]:
                return f"NKI {self} has no {name}; {REMOVED[name][1]}"
        return None

    def refused_arguments(self, dotted: str, given: Collection[str]) -> Iterator[str]:
        """What only another version accepts in a call that sets the parameters in `given`."""
        for parameter, since in ADDED_PARAMETERS.get(dotted, {}).items():
            if parameter in given and self < since:
                yield f"{dotted}() has no parameter `{parameter}` in NKI {self}; {since} adds it"
        for parameter, since in OPTIONAL_SINCE.get(dotted, {}).items():
            if parameter not in given and self < since:
                yield f"{dotted}() needs `{parameter}` in NKI {self}; it is optional from {since}"


NKI_05 = NkiVersion((0, 5), "2.31", traces_python=False)
NKI_06 = NkiVersion((0, 6), "2.32", traces_python=False)
NKI_07 = NkiVersion((0, 7), "2.33", traces_python=True)
VERSIONS = {str(version): version for version in (NKI_05, NKI_06, NKI_07)}

_SPLIT_COLLECTIVE = (
    "srcs, dsts, replica_group, metadata_tensor, recv_counts_known=False, has_rdispls=False, "
    "priority=None, name=None"
)
# The names that 0.7 adds, none of which the simulator has. A function has its parameters.
NEW_IN_07: dict[str, str | None] = {
    "nki.collectives.ReplicaGroup.from_partition_op": "world_size, op, operand",
    "nki.collectives.all_gather_v_prepare": _SPLIT_COLLECTIVE,
    "nki.collectives.all_gather_v_trigger": "prepare_instr, name=None",
    "nki.collectives.all_to_all_v_prepare": _SPLIT_COLLECTIVE,
    "nki.collectives.all_to_all_v_trigger": "prepare_instr, name=None",
    "nki.collectives.rg_partition_op": None,
    "nki.collectives.rg_partition_op.bitwise_and": None,
    "nki.collectives.rg_partition_op.div": None,
    "nki.collectives.rg_partition_op.mod": None,
    "nki.isa.NkiScalar": None,
    "nki.isa.dependency": None,
    "nki.isa.dependency.runtime": None,
    "nki.isa.dependency.schedule": None,
    "nki.isa.scalar_load": "src",
    "nki.isa.scalar_store": "dst, value",
    "nki.isa.sendrecv_compute": "src, dst, send_to_rank, recv_from_rank, reduce_op, name=None",
    "nki.language.NkiBlockGrid": None,
    "nki.language.NkiGrid": None,
    "nki.language.NkiTileGrid": None,
    "nki.language.Op": None,
    "nki.language.alloc_blocks": (
        "*, tile_shape, block_shape, element_shape, buffer, dtype, address=None, name=''"
    ),
    "nki.language.alloc_tiles": (
        "*, tile_shape, element_shape, buffer, dtype, address=None, name=''"
    ),
    "nki.language.blocks": "source, *, tile_shape=None, block_shape",
    "nki.language.int64": None,
    "nki.language.log1p": "x, dtype=None",
    "nki.language.profiler_region_close": "",
    "nki.language.profiler_region_open": "label, color=''",
    "nki.language.tiles": "source, *, tile_shape=None",
    "nki.language.uint64": None,
}
ADDED = {
    "nki.collectives.all_gather_v": NKI_06,
    "nki.isa.NkiInstruction": NKI_06,  # and so `depends_on`
    "nki.isa.topk": NKI_06,
    "nki.language.fori_loop": NKI_06,
    "nki.language.while_loop": NKI_06,
    **dict.fromkeys(NEW_IN_07, NKI_07),
}
# Gone from the default front end or from the reference, and what to write instead.
REMOVED = {
    "nki.language.average": (NKI_07, "use nl.add and scale the sum"),
    "nki.language.dynamic_range": (NKI_07, "use nl.fori_loop"),
}
ADDED_PARAMETERS = {
    "nki.isa.NkiInstruction.depends_on": {"kind": NKI_07},
    "nki.isa.activate2": {"engine": NKI_07},
    "nki.isa.activation": {"engine": NKI_07},
    "nki.isa.scalar_tensor_tensor": dict.fromkeys(
        ("reduce_cmd", "reduce_op", "reduce_res"), NKI_07
    ),
    "nki.isa.tensor_scalar_reduce": {"reduce_res_negate": NKI_06},
    "nki.isa.topk": {"sorted": NKI_07},
    "nki.language.empty_like": dict.fromkeys(("transpose_axes", "address"), NKI_07),
}
OPTIONAL_SINCE = {"nki.isa.tensor_scalar_reduce": {"reduce_res": NKI_06}}
# Functions of nki.language that compute on tensors and are no longer experimental.
STABLE_SINCE = {"nki.language.copy": NKI_06}


def get_nki_version(name: str | None = None) -> NkiVersion:
    """The named version; else the one in the environment, the installed SDK's, or 0.6."""
    chosen = name or os.environ.get(NKI_VARIABLE)
    if not chosen:
        return _nearest_to_installed()
    number = re.fullmatch(r"(\d+\.\d+)(\.\d+)?", str(chosen).strip())
    if number is None or number[1] not in VERSIONS:
        source = "the NKI version" if name else NKI_VARIABLE
        raise ConfigError(f"{source} is {chosen!r}; use one of {', '.join(VERSIONS)}")
    return VERSIONS[number[1]]


def release_number(version: str) -> tuple[int, ...]:
    """(0, 6) for a package version such as `0.6.0+1234.gabcdef`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@functools.cache
def _nearest_to_installed() -> NkiVersion:
    """Cached: every simulated launch asks."""
    try:
        number = release_number(metadata.version("nki"))
    except metadata.PackageNotFoundError:
        return NKI_06
    if number <= (0, 0):  # PyPI's empty placeholder
        return NKI_06
    return max((v for v in VERSIONS.values() if v.number <= number), default=NKI_05)
