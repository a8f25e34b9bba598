"""Runs a language model's step programs on a paged key-value cache, with NumPy alone.

A step takes a flat batch of tokens, which may be of any sequences. It writes their keys and values
into the cache, and gives the logits of the chosen ones. The programs are one step at three sizes:
`token` takes a single token, `prompt` any number of one sequence, and `batch` anything. A token's
logits are the same bits in each. `embedded` is `prompt` with embeddings in the place of the ids.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.cache import Cache, Ids, Pages, Pool

Logits = NDArray[np.float32]
Memory = tuple[Ids, Cache]
"""A table of slots, and the cache that they are in."""

FIRST_POOL = 3
"""A step's inputs are the tokens, the chosen ones, the cache's table and pools, and then any
encoder's table and pools, or the embeddings."""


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


class Steps:
    def __init__(self, programs: Mapping[str, Executable]) -> None:
        self.programs, first = programs, next(x for n, x in programs.items() if n != "source")
        sources = len(programs["source"].outputs) + 1 if "source" in programs else 0
        pools = first.inputs[FIRST_POOL : len(first.inputs) - sources]
        self.pools: list[Pool] = [
            (spec.shape[1], spec.shape[3], spec.dtype) for spec in pools if len(spec.shape) == 4
        ]

    def encode(self, states: NDArray[np.float32], sequences: Ids) -> Pages:
        """The keys and values for cross-attention, of the encoder's results for sorted tokens."""
        source = Pages(Cache(self._project(states)), int(sequences[-1]) + 1)
        source.append(sequences)
        return source

    def run(
        self, name: str, tokens: Ids, chosen: Ids, memories: list[Memory], *more: NDArray[Any]
    ) -> Logits:
        """All the arrays are contiguous."""
        program, shapes = self.programs[name], (tokens.shape, chosen.shape)
        addresses = [tokens.ctypes.data, chosen.ctypes.data]
        for table, cache in memories:
            shapes += (table.shape, *cache.shapes)
            addresses += (table.ctypes.data, *cache.addresses)
        call = program.call_for(shapes + tuple(x.shape for x in more))
        logits = np.empty(call.outputs[0], np.float32)
        program.run([*addresses, *(x.ctypes.data for x in (*more, logits)), *call.sizes])
        return logits

    def _project(self, states: NDArray[np.float32]) -> Sequence[NDArray[Any]]:
        return self.programs["source"](states)
