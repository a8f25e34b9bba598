"""Runs a language model's step programs on a paged key-value cache, with NumPy alone.

A step takes a flat batch of tokens, which may be of any sequences. It writes their keys and values
into the cache, and gives the logits of the chosen ones. The programs are one step at three sizes:
`token` takes a single token, `prompt` any number of one sequence, and `batch` anything.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.memory import aligned, allocate

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]
Pool = tuple[int, int, np.dtype[Any]]
"""The heads, features and dtype of one layer's keys or values."""

FIRST_POOL = 3
"""A step's inputs are the tokens, the chosen ones, the cache's table and pools, and then any
encoder's table and pools."""

_MOST_TOKENS = 256
"""Enough for arithmetic, and not reading the weights, to set the pace."""
_LEAST_PROMPT = 32
"""Shorter prompts run sooner together than one after the other."""
_LEAST_ROOM = 64


class Column(IntEnum):
    """What a step is told about each token."""

    ID = 0
    POSITION = 1
    SEQUENCE = 2
    RANK = 3
    """How many tokens of its sequence come before it."""
    SLOT = 4
    REACH = 5
    """The length that rotary scaling is to take the whole call for."""
    SOURCE_LENGTH = 6


class Pages:
    """A slot in the pools for each token, and a table of each sequence's slots.

    Slots are only ever added, so sequences share a prefix by listing the same ones.
    """

    def __init__(self, kinds: Sequence[Pool], sequences: int) -> None:
        self._kinds, self.used, self.capacity = kinds, 0, 0
        self.table: Ids = np.zeros((sequences, 0), np.int64)
        self.lengths: Ids = np.zeros(sequences, np.int64)
        self.hold([np.empty((1, heads, 0, features), dtype) for heads, features, dtype in kinds])

    def hold(self, pools: Sequence[NDArray[Any]]) -> None:
        """Take over these contiguous pools."""
        self.pools, self.capacity = pools, pools[0].shape[2]
        self.addresses = [pool.ctypes.data for pool in pools]
        self.shapes = tuple(pool.shape for pool in pools)

    def reserve(self, slots: int, length: int) -> None:
        if length > (width := self.table.shape[1]):
            self.table = np.pad(
                self.table, [(0, 0), (0, max(length, 2 * width, _LEAST_ROOM) - width)]
            )
        if slots <= self.capacity:
            return
        room = max(slots, 2 * self.capacity, _LEAST_ROOM)
        shapes = [((1, heads, room, features), dtype) for heads, features, dtype in self._kinds]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        free, pools = allocate(sum(map(aligned, sizes))), list[NDArray[Any]]()
        for (shape, dtype), size, old in zip(shapes, sizes, self.pools, strict=True):
            pools.append(free[:size].view(dtype).reshape(shape))
            pools[-1][:, :, : self.used], free = old[:, :, : self.used], free[aligned(size) :]
        self.hold(pools)

    def append(self, sequences: Ids) -> tuple[Ids, Ids]:
        """Add a token to each of the sorted `sequences`, and give their ranks and slots."""
        numbers = np.arange(len(sequences))
        ranks, slots = (
            self.lengths[sequences] + numbers - sequences.searchsorted(sequences),
            self.used + numbers,
        )
        self.reserve(self.used + len(slots), int(ranks.max()) + 1)
        self.table[sequences, ranks] = slots
        self.lengths += np.bincount(sequences, minlength=len(self.lengths))
        self.used += len(slots)
        return ranks, slots

    def select(self, rows: Ids) -> None:
        """Keep, repeat or reorder sequences. No key moves."""
        self.table, self.lengths = self.table[rows], self.lengths[rows]


class Steps:
    def __init__(self, programs: Mapping[str, Executable]) -> None:
        self.programs = programs
        token = programs["token"]
        self.vocabulary: int = token.outputs[0].shape[-1]
        sources = len(programs["source"].outputs) + 1 if "source" in programs else 0
        pools = token.inputs[FIRST_POOL : len(token.inputs) - sources]
        self.pools: list[Pool] = [(spec.shape[1], spec.shape[3], spec.dtype) for spec in pools]

    def encode(self, states: NDArray[np.float32], sequences: Ids) -> Pages:
        """The keys and values for cross-attention, of the encoder's results for sorted tokens."""
        pools = self._project(states)
        source = Pages([(x.shape[1], x.shape[3], x.dtype) for x in pools], int(sequences[-1]) + 1)
        source.hold(pools)
        source.append(sequences)
        return source

    def extend(
        self,
        pages: Pages,
        sequences: Ids,
        ids: Ids,
        positions: Ids,
        chosen: Ids,
        source: Pages | None = None,
    ) -> Logits:
        """Run tokens that are sorted by sequence, and give the logits of the `chosen` ones."""
        tokens = np.empty((len(ids), len(Column)), np.int64)
        tokens[:, Column.ID], tokens[:, Column.POSITION] = ids, positions
        tokens[:, Column.SEQUENCE], tokens[:, Column.REACH] = sequences, positions.max() + 1
        tokens[:, Column.RANK], tokens[:, Column.SLOT] = pages.append(sequences)
        tokens[:, Column.SOURCE_LENGTH] = source.lengths[sequences] if source else 0
        if len(ids) == 1:
            return self._run(tokens, chosen, pages, source)
        starts = [0, *(np.flatnonzero(np.diff(sequences)) + 1).tolist()]
        if "batch" in self.programs and len(ids) < _LEAST_PROMPT * len(starts):
            starts = [0]
        parts = list[Logits]()
        for first, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            for start in range(first, end, _MOST_TOKENS):
                stop = min(start + _MOST_TOKENS, end)
                own = chosen[(chosen >= start) & (chosen < stop)] - start
                parts.append(self._run(tokens[start:stop], own, pages, source))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _run(self, tokens: Ids, chosen: Ids, pages: Pages, source: Pages | None) -> Logits:
        name, rows, count = "batch", slice(None), len(chosen)
        if count <= 1 and (first := tokens[0, Column.SEQUENCE]) == tokens[-1, Column.SEQUENCE]:
            name, rows = "token" if len(tokens) == 1 else "prompt", slice(first, first + 1)
            tokens[:, Column.SEQUENCE] = 0
        chosen = chosen if count else np.zeros(1, np.int64)
        memories = [(one.table[rows], one) for one in (pages, source) if one]
        return self.launcher(name, tokens, chosen, memories)()[:count]

    def launcher(
        self, name: str, tokens: Ids, chosen: Ids, memories: list[tuple[Ids, Pages]]
    ) -> Callable[[], Logits]:
        """It runs on whatever the arrays hold when it is called. The caller keeps them alive."""
        program, shapes = self.programs[name], (tokens.shape, chosen.shape)
        addresses = [tokens.ctypes.data, chosen.ctypes.data]
        for table, pages in memories:
            shapes += (table.shape, *pages.shapes)
            addresses += (table.ctypes.data, *pages.addresses)
        call = program.call_for(shapes)

        def launch() -> Logits:
            logits = np.empty(call.outputs[0], np.float32)
            program.run([*addresses, logits.ctypes.data, *call.sizes])
            return logits

        return launch

    def _project(self, states: NDArray[np.float32]) -> Sequence[NDArray[Any]]:
        return self.programs["source"](states)
