"""Runs the programs of a version 1 file: ids, a position and whole caches, all of fixed sizes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.cache import Ids
from itc_mlir.runtime.llm.conversations import Guess
from itc_mlir.runtime.llm.decoding import Logits
from itc_mlir.runtime.memory import aligned, allocate

_MOST_SINGLE_TOKENS = 3
"""So few tokens of a prompt run sooner one by one than in a padded chunk."""


class WholeCaches:
    """Each running call has a cache of its own."""

    held = 0

    def __init__(self, programs: Mapping[str, Executable]) -> None:
        self._programs, self._idle = programs, list[_Conversation]()

    @contextmanager
    def open(self, length: int) -> Iterator["_Conversation"]:
        try:
            taken = self._idle.pop()
        except IndexError:
            taken = _Conversation(self._programs)
        try:
            yield taken
        finally:
            self._idle.append(taken)


class _Conversation:
    def __init__(self, programs: Mapping[str, Executable]) -> None:
        self._prompt, self._token = programs["prompt"], programs["token"]
        specs = self._token.inputs[2:]
        self._ids, self._filled = np.zeros(specs[0].shape[2], np.int64), 0
        sizes = [aligned(math.prod(spec.shape) * spec.dtype.itemsize) for spec in specs]
        self._memory = allocate(sum(sizes))
        self._addresses = (np.cumsum([0, *sizes[:-1]]) + self._memory.ctypes.data).tolist()

    def predict(self, ids: Ids, guess: Guess | None = None) -> Logits:
        held = min(self._filled, len(ids) - 1)
        held = self._filled = int(np.r_[ids[:held] != self._ids[:held], True].argmax())
        self._ids[held : len(ids)] = ids[held:]
        logits, self._filled = self._run(held, len(ids)), len(ids)
        return logits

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
