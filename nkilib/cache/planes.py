"""One layer's K or V in the kernels' layout, and its tokens as the host reads and writes them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nkilib._host.devices import Place, on_host
from nkilib.cache.addressing import Addressing, blocks_for
from nkilib.cache.quantization import Coding
from nkilib.targets import Target

# Raised whenever the same tokens would be stored at other bytes of a plane or a slab.
LAYOUT_VERSION = 1

_LONGEST_RUN = 256  # blocks, which bounds the temporaries of whatever is done to a run


def runs(blocks: list[int]) -> list[tuple[slice, slice]]:
    """Consecutive block ids as slices, each with its place in `blocks`."""
    found, first = [], 0
    for index, block in enumerate(blocks, 1):
        if index == len(blocks) or blocks[index] != block + 1 or index - first == _LONGEST_RUN:
            found.append((slice(blocks[first], block + 1), slice(first, index)))
            first = index
    return found


class Plane:
    """`tensor` is [blocks, heads, block_size, dim], or packed [.., block_size / 2, dim, 2]."""

    def __init__(
        self,
        place: Place,
        addressing: Addressing,
        token: tuple[int, int],
        coding: Coding,
        is_packed: bool,
    ) -> None:
        self.place = place
        self.addressing = addressing
        self.token = token  # (heads, dim)
        self.coding = coding
        self.is_packed = is_packed
        self.tensor = self._zeros(addressing.block_size)
        scale = coding.scale
        self.scale = None if scale is None else place.put(np.full((1, 1), scale, np.float32))

    def _zeros(self, depth: int) -> Any:
        heads, dim = self.token
        block = (heads, depth // 2, dim, 2) if self.is_packed else (heads, depth, dim)
        return self.place.zeros((self.addressing.num_blocks, *block), self.coding.dtype)

    def deepened(self, depth: int) -> Any:
        """A copy of `tensor` with deeper blocks."""
        tensor = self._zeros(depth)
        tensor[:, :, : self.tensor.shape[2]] = self.tensor
        return tensor

    @property
    def depth(self) -> int:
        return self.tensor.shape[2] * (2 if self.is_packed else 1)

    def _block_runs(self, slot: int, start: int, count: int) -> list[tuple[slice, slice]]:
        first = start // self.addressing.block_size
        return runs([self.addressing.block(slot, first + index) for index in range(count)])

    def save(self, slot: int, start: int, stop: int) -> Any:
        """A copy of the blocks from position `start`, which begins one, with zeros after `stop`."""
        size = self.addressing.block_size
        count, rest = blocks_for(stop - start, size), stop % size
        saved = self.place.zeros((count, *self.tensor.shape[1:]), self.coding.dtype)
        for blocks, places in self._block_runs(slot, start, count):
            saved[places] = self.tensor[blocks]
        if rest:  # padding or an earlier owner may have left NaN there
            zeros = self.place.zeros(tuple(saved.shape[1:]), self.coding.dtype)
            row, is_odd = divmod(rest, 2) if self.is_packed else (rest, 0)
            saved[-1, :, row + is_odd :] = zeros[:, row + is_odd :]
            if is_odd:
                saved[-1, :, row, :, 1] = zeros[:, row, :, 1]
        return saved

    def load(self, slot: int, start: int, saved: Any) -> None:
        for blocks, places in self._block_runs(slot, start, len(saved)):
            self.tensor[blocks] = saved[places]

    def _runs(self, slot: int, start: int, stop: int) -> Iterator[tuple[tuple[Any, ...], slice]]:
        """Pairs of an index into `tensor`, giving [heads, n, dim], and those n of the tokens.

        Plain slices are the one kind of indexing that every device takes for every dtype.
        """
        size, stride = self.addressing.block_size, 2 if self.is_packed else 1
        every = slice(None)
        for base in range(start - start % size, stop, size):
            block = self.addressing.block(slot, base // size)
            low, high = max(start, base), min(stop, base + size)
            for first in range(low, min(low + stride, high)):
                row, parity = divmod(first - base, stride)
                rows = slice(row, row + len(range(first, high, stride)))
                index = (
                    (block, every, rows, every, parity) if self.is_packed else (block, every, rows)
                )
                yield index, slice(first - start, high - start, stride)

    def write(self, slot: int, start: int, values: np.ndarray, target: Target) -> None:
        """Store values [tokens, heads, dim] from position `start` on."""
        codes = self.place.put(self.coding.encode(values, target).swapaxes(0, 1))
        for index, tokens in self._runs(slot, start, start + len(values)):
            self.tensor[index] = codes[:, tokens]

    def read(self, slot: int, start: int, stop: int) -> Any:
        """A copy of positions start:stop as [tokens, heads, dim], in float32 if they are FP8."""
        heads, dim = self.token
        codes = self.place.zeros((heads, stop - start, dim), self.coding.dtype)
        for index, tokens in self._runs(slot, start, stop):
            codes[:, tokens] = self.tensor[index]
        return self.place.put(self.coding.decode(on_host(codes)).swapaxes(0, 1).copy())
