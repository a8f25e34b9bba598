"""A block of keys and values, as the attention kernel takes it from any source."""

from collections.abc import Callable
from dataclasses import dataclass

from itc_mlir.lowering.kernels.builder import Position, View
from itc_mlir.lowering.scalar import Element

KEY_BLOCK = 144
"""A block's scores take about half of a small L1 cache. Every height of tile divides it."""
TALLEST_TILE = 8
"""In keys."""


@dataclass(frozen=True)
class KeyBlock:
    """The first `count` keys and values are used.

    Keys are scored in whole tiles, so a few more are read. Those must not score above all the rest.
    """

    keys: View
    values: View
    count: Position
    masked: Callable[[Element, Position, int], Element]
    """Takes a vector of scores, their key, and the first of their queries within the block."""
