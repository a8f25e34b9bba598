"""The cache of one sequence, which runs only the tokens that it does not hold yet."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.decoding import Column, Ids, Logits, Pages, Steps
from itc_mlir.runtime.memory import aligned, allocate

_MOST_SINGLE_TOKENS = 3
"""So few tokens of a prompt run sooner one by one than in a padded chunk."""


class Conversation(ABC):
    def __init__(self, capacity: int) -> None:
        self._ids, self._filled = np.zeros(capacity, np.int64), 0

    def shared_with(self, ids: Ids) -> int:
        """How many of the ids it holds. The last must run again anyway, for its logits."""
        held = min(self._filled, len(ids) - 1)
        if ids[:held].tobytes() == self._ids[:held].tobytes():
            return held
        return int((ids[:held] != self._ids[:held]).argmax())

    def forget(self, beyond: int) -> None:
        """Start again if it holds more tokens than that."""
        self._filled *= self._filled <= beyond

    def predict(self, ids: Ids) -> Logits:
        """The logits of the next token."""
        held = self._filled = self.shared_with(ids)
        self._ids[held : len(ids)] = ids[held:]
        logits, self._filled = self._run(held, len(ids)), len(ids)
        return logits

    @abstractmethod
    def _run(self, start: int, stop: int) -> Logits: ...


class PagedConversation(Conversation):
    def __init__(self, steps: Steps, capacity: int) -> None:
        super().__init__(capacity)
        self._steps, self._pages = steps, Pages(steps.pools, 1)
        self._positions, self._zeros = np.arange(capacity), np.zeros(capacity, np.int64)
        self._pages.reserve(capacity, capacity)
        for pool in self._pages.pools:
            pool.view(np.uint8).fill(0)  # Takes all its pages now, so generating needs no more.
        # Each token goes into the slot of its position, so decoding can skip `extend`.
        self._pages.table[0, :capacity], self._token = (
            self._positions,
            np.zeros((1, len(Column)), np.int64),
        )
        memories = [(self._pages.table, self._pages)]
        self._decode = steps.launcher("token", self._token, self._zeros[:1], memories)

    def _run(self, start: int, stop: int) -> Logits:
        if stop - start == 1:
            self._token[0] = self._ids[start], start, 0, start, start, stop, 0
            return self._decode()[0]
        self._pages.used = self._pages.lengths[0] = start
        tokens = (column[start:stop] for column in (self._zeros, self._ids, self._positions))
        sequences, ids, positions = tokens
        return self._steps.extend(
            self._pages, sequences, ids, positions, np.array([stop - start - 1])
        )[0]


class VersionOneConversation(Conversation):
    """The programs of such a file take ids, a position and whole caches, all of fixed sizes."""

    def __init__(self, programs: Mapping[str, Executable]) -> None:
        self._prompt, self._token = programs["prompt"], programs["token"]
        specs = self._token.inputs[2:]
        super().__init__(specs[0].shape[2])
        sizes = [aligned(math.prod(spec.shape) * spec.dtype.itemsize) for spec in specs]
        self._memory = allocate(sum(sizes))
        self._addresses = (np.cumsum([0, *sizes[:-1]]) + self._memory.ctypes.data).tolist()

    def _run(self, start: int, stop: int) -> Logits:
        chunk, logits = (
            self._prompt.inputs[0].shape[1],
            np.empty(self._token.outputs[0].shape[-1], np.float32),
        )
        while stop - 1 - start > _MOST_SINGLE_TOKENS:
            # At the cache's end the chunk moves back, since its padding is written too.
            self._launch(self._prompt, start := min(start, len(self._ids) - chunk))
            start = min(start + chunk, stop - 1)
        for position in range(start, stop):
            self._launch(self._token, position, logits.ctypes.data)
        return logits

    def _launch(self, program: Executable, position: int, *outputs: int) -> None:
        place = np.array(position, np.int64)
        program.run(
            [self._ids[position:].ctypes.data, place.ctypes.data, *self._addresses, *outputs]
        )
