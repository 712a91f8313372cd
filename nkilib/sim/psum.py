"""The sums that the Tensor engine keeps in one PSUM tile: rules I2 and R1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nkilib.sim.constants import PSUM_BANK_BYTES
from nkilib.sim.coverage import Coverage, Region
from nkilib.sim.errors import violation
from nkilib.sim.trace import Access

if TYPE_CHECKING:
    from nkilib.sim.core import Core
    from nkilib.sim.operand import Operand


@dataclass(slots=True)
class _Bank:
    newest: Region  # of the group opened last
    groups: int = 1
    accumulates: bool = False  # some group has more than one matmul


class Groups:
    """The accumulation groups of a tile. A group is the matmuls that add into one region."""

    __slots__ = ("_banks", "_growing", "_held", "_used")

    def __init__(self) -> None:
        self._held = Coverage()  # bytes last written by the Tensor engine
        self._used: set[Region] = set()  # what was read, or written by another engine
        self._banks: dict[int, _Bank] = {}
        self._growing: Access | None = None  # the last instruction on this tile added to it

    def note_read(self, region: Region) -> None:
        self._used.add(region)
        self._growing = None

    def note_other_write(self, region: Region) -> None:
        self.note_read(region)
        self._held.remove(region)

    def join(self, core: Core, dst: Operand, accumulate: Any) -> bool | np.ndarray:
        """Check a Tensor-engine write, and return whether it adds: to all elements, or to each."""
        may_add = accumulate is None or bool(accumulate)
        if may_add and self._growing is dst.access:
            return True
        region, banks, held = dst.region, _banks(core, dst), self._held
        overlaps = held.overlaps(region)
        covered = overlaps and held.covers(region)
        if accumulate and not covered and (core.generation < 4 or not dst.storage.touched):
            raise violation("I2", "accumulate=True adds to PSUM that no matmul has opened")
        if (overlaps and not may_add) or self._is_used(region):
            core.report("R1", "this part of PSUM was used before; give each sum a fresh tile")
        if may_add and covered:
            self._extend(core, region, banks)
            self._growing = dst.access
            return True
        adds = bool(accumulate) or (may_add and overlaps and _written_elements(dst, held))
        held.add(region)
        self._open(core, region, banks, adds is not False)
        self._growing = None
        return adds

    def _is_used(self, region: Region) -> bool:
        partitions, wanted = region
        for members, used in self._used:  # noqa: SIM110 - a generator costs more than the test
            if members & partitions and used & wanted:
                return True
        return False

    def _open(self, core: Core, region: Region, banks: range, adds: bool) -> None:
        for number in banks:
            bank = self._banks.get(number)
            if bank is None:
                self._banks[number] = _Bank(region)
            else:
                bank.newest = region
                bank.groups += 1
                bank.accumulates |= adds
                _check_sharing(core, bank)

    def _extend(self, core: Core, region: Region, banks: range) -> None:
        for number in banks:
            bank = self._banks.get(number) or _Bank(region)
            partitions, opened = bank.newest
            if len(banks) == 1 and (region[0] & ~partitions or region[1] & ~opened):
                core.report("I2", "two accumulation groups interleave in one PSUM bank")
            bank.accumulates = True
            _check_sharing(core, bank)


def _check_sharing(core: Core, bank: _Bank) -> None:
    if bank.accumulates and bank.groups > 1 and core.generation == 2:
        core.report(
            "R1",
            "on trn1 a sum of several matmuls has lost terms when it shared its PSUM bank; "
            "give it a bank of its own",
        )


def _banks(core: Core, dst: Operand) -> range:
    """The PSUM banks that a result lies in."""
    access = dst.access
    base = access.buffer.address[1] if access.buffer.address else 0
    first = base + (dst.offset + dst.layout.low) * access.itemsize
    last = base + (dst.offset + dst.layout.high) * access.itemsize
    banks = range(first // PSUM_BANK_BYTES, last // PSUM_BANK_BYTES + 1)
    if len(banks) > 1 and core.generation < 4:
        raise violation(
            "M2", f"dst covers bytes {first} to {last} of PSUM; it must lie in one 2 KiB bank"
        )
    return banks


def _written_elements(dst: Operand, held: Coverage) -> np.ndarray:
    """[partitions, free] flags of the elements of `dst` that earlier matmuls wrote."""
    size, itemsize = dst.access.buffer.partition_bytes, dst.access.itemsize
    rows = b"".join(
        held.held_by(dst.start + n).to_bytes(size // 8 + 1, "little") for n in range(dst.partitions)
    )
    flags = np.unpackbits(np.frombuffer(rows, np.uint8), bitorder="little")
    strides = [len(flags) // dst.partitions, *(stride * itemsize for stride in dst.strides[1:])]
    view = np.ndarray(dst.shape, np.bool_, flags, dst.offset * itemsize, strides)
    return view.reshape(dst.partitions, dst.free)
