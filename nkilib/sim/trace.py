"""What execution records and timing reads: buffers, accesses and instructions, per core."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nkilib.targets import Target

Space = Literal["sbuf", "psum", "hbm", "register"]
Engine = Literal["tensor", "vector", "scalar", "gpsimd", "dma", "sync"]


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. It holds no data, so a trace keeps no tile alive."""

    space: Space
    partitions: int  # 1 off chip
    partition_bytes: int  # the whole size off chip
    address: tuple[int, int] | None = None  # (partition, byte) when the kernel placed it
    name: str = ""


@dataclass(slots=True)
class Access:
    """The part of a buffer that one operand touches. Off chip there is one partition."""

    buffer: Buffer
    first_partition: int
    partitions: int
    start: int  # first byte within a partition
    stop: int  # one past the last byte; an indirect access spans all that it could reach
    pattern: tuple[tuple[int, int], ...]  # (stride, count) in elements, without the partitions
    dtype: str
    itemsize: int
    indirect: bool = False


@dataclass(slots=True)
class Instruction:
    """One executed `nki.isa` call.

    `writes[0]` is the destination. `reads` lists the data operands in the order of the
    signature, then per-partition operands, indices and registers. `detail` holds what else
    affects cost or order, under the parameter's own name: `op`, `dge_mode`, `tile_size`, ...
    """

    name: str
    engine: Engine
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    source: tuple[str, int]  # file and line in the kernel
    detail: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trace:
    """One launch: each core's instructions in program order."""

    target: Target
    cores: list[list[Instruction]]
