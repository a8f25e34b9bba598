"""The key-value cache: pools of slots, lent out in counted blocks and shared by prefix."""

import heapq
import math
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.memory import aligned, reserve
from itc_mlir.support.errors import ExecutionError
from itc_mlir.support.forking import new_lock

Ids = NDArray[np.int64]
Numbers = Sequence[int] | Ids
Pool = tuple[int, int, np.dtype[Any]]
"""The heads, features and dtype of one layer's keys or values."""

BLOCK = 16
"""In slots."""
_LEAST_WIDTH = 64


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK)


def slot_bytes(kinds: Iterable[Pool]) -> int:
    return sum(heads * features * dtype.itemsize for heads, features, dtype in kinds)


class Cache:
    """Its pools never move. They take memory only as their slots are first used."""

    def __init__(self, pools: Sequence[NDArray[Any]], most_kept: int = 0) -> None:
        """Up to `most_kept` named blocks that nobody holds are kept for later prompts."""
        self.hold(pools)
        self.blocks, self._most_kept = blocks_for(pools[0].shape[2]), most_kept
        self._lock, self._returned = new_lock(), deque[list[int]]()
        self._holders = list[int]()
        """How many hold each block that has ever been used."""
        self._free, self._kept = list[int](), OrderedDict[int, None]()
        self._named, self._names = dict[bytes, int](), dict[int, bytes]()

    @staticmethod
    def of(kinds: Sequence[Pool], blocks: int, most_kept: int = 0) -> "Cache":
        shapes = [((1, heads, blocks * BLOCK, width), dtype) for heads, width, dtype in kinds]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        free, pools = reserve(sum(map(aligned, sizes))), list[NDArray[Any]]()
        for (shape, dtype), size in zip(shapes, sizes, strict=True):
            pools.append(free[:size].view(dtype).reshape(shape))
            free = free[aligned(size) :]
        return Cache(pools, most_kept)

    def hold(self, pools: Sequence[NDArray[Any]]) -> None:
        """Take over these contiguous pools."""
        self.pools, self.addresses = pools, [pool.ctypes.data for pool in pools]
        self.shapes = tuple(pool.shape for pool in pools)

    @property
    def held(self) -> int:
        """The number of blocks in use."""
        with self._lock:
            self._settle()
            return len(self._holders) - len(self._free) - len(self._kept)

    def take(self) -> int:
        """The lowest free block, so that as little memory as possible is ever touched."""
        with self._lock:
            self._settle()
            if not self._free and len(self._holders) < self.blocks:
                self._free.append(len(self._holders))
                self._holders.append(0)
            if not self._free and not self._kept:
                raise ExecutionError(
                    f"the key-value cache is full at {self.blocks * BLOCK:,} tokens"
                )
            if not self._free:
                self._forget_oldest()
            self._holders[block := heapq.heappop(self._free)] = 1
            return block

    def name(self, block: int, name: bytes) -> None:
        """Offer a full block to others. Its name stands for all the ids up to its end."""
        with self._lock:
            if self._named.setdefault(name, block) == block:
                self._names[block] = name

    def share(self, name: bytes) -> int | None:
        with self._lock:
            if (block := self._named.get(name)) is not None:
                self._holders[block] += 1
                self._kept.pop(block, None)
            return block

    def give_back(self, blocks: list[int]) -> None:
        """It takes no lock, since the garbage collector may call it at any point."""
        self._returned.append(blocks)

    def _settle(self) -> None:
        while self._returned:
            # A block is of no use without those before it, so the last are forgotten first.
            for block in reversed(self._returned.popleft()):
                self._holders[block] -= 1
                if not self._holders[block] and block in self._names:
                    self._kept[block] = None
                elif not self._holders[block]:
                    heapq.heappush(self._free, block)
        while len(self._kept) > self._most_kept:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        block, _ = self._kept.popitem(last=False)
        del self._named[self._names.pop(block)]
        heapq.heappush(self._free, block)


class Pages:
    """One caller's sequences: a table of their slots, and the blocks that these lie in.

    Its sequences share a prefix by listing the same slots, so reordering beams moves no key.
    """

    def __init__(self, cache: Cache, sequences: int) -> None:
        self.cache, self.blocks, self._used = cache, list[int](), 0
        self.table: Ids = np.zeros((sequences, _LEAST_WIDTH), np.int64)
        self.lengths: Ids = np.zeros(sequences, np.int64)
        self.close = weakref.finalize(self, cache.give_back, self.blocks)
        self.close.atexit = False

    def append(self, sequences: Numbers) -> list[tuple[int, int]]:
        """Add a token to each of the `sequences`, and give their ranks and slots."""
        while len(self.blocks) * BLOCK < self._used + len(sequences):
            self.blocks.append(self.cache.take())
        places = list[tuple[int, int]]()
        for used, sequence in enumerate(sequences, self._used):
            rank = self.lengths.item(sequence)
            # Few widths occur, so a program has few shapes to resolve.
            if rank == self.table.shape[1]:
                self.table = np.concatenate([self.table, np.zeros_like(self.table)], 1)
            self.table[sequence, rank] = slot = self.blocks[used // BLOCK] * BLOCK + used % BLOCK
            self.lengths[sequence] = rank + 1
            places.append((rank, slot))
        self._used += len(places)
        return places

    def take_back(self, count: int) -> None:
        """Drop the last tokens of each sequence."""
        if len(self.lengths) == 1 and self._used == self.lengths[0]:
            self._used -= count
        self.lengths -= count

    def select(self, rows: Ids) -> None:
        """Keep, repeat or reorder sequences."""
        self.table, self.lengths = self.table[rows], self.lengths[rows]
