"""The register tile of accumulators that every matrix product uses, and its estimated cost."""

from collections.abc import Callable, Iterator, Sequence

from itc_mlir.lowering.kernels.builder import KernelBuilder, Variable, View, lanes_of
from itc_mlir.lowering.kernels.builder.index import tail_size
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.targets import Target

MOST_VECTORS = 8
_MULTIPLY_ADD_LATENCY = 4
_BROADCASTS_PER_CYCLE = 2


class Accumulators:
    """A grid of vectors that stay in registers through a loop."""

    def __init__(self, k: KernelBuilder, initial: Sequence[Sequence[Element]]) -> None:
        self._k = k
        self._grid = [[k.variable(value) for value in row] for row in initial]

    def multiply_add(
        self,
        row: int,
        scalar: Element,
        vectors: Sequence[Element],
        step: Callable[[Element, Element, Element], Element] | None = None,
    ) -> None:
        """Add `scalar` times each vector to a row. `step(scalar, vector, total)` is the product."""
        # One row has registers to spare unless a product needs some, and gains by loading ahead.
        may_spill = len(self._grid) > 1 or self._k.target.pair_dot
        for total, vector in zip(self._grid[row], vectors, strict=True):
            value = (step or self._k.fma)(scalar, vector, total.value)
            total.value = self._k.pin(value) if may_spill else value

    def load(self, matrix: View) -> None:
        for total, place in self._places():
            total.value = self._k.load(matrix, *place, lanes=lanes_of(total.value))

    def store(self, matrix: View) -> None:
        for total, place in self._places():
            self._k.store(total.value, matrix, *place)

    def _places(self) -> Iterator[tuple[Variable, tuple[int, int]]]:
        for row, totals in enumerate(self._grid):
            for column, total in enumerate(totals):
                yield total, (row, column * self._k.target.lanes)

    def __getitem__(self, row: int) -> list[Element]:
        return [total.value for total in self._grid[row]]

    def __setitem__(self, row: int, values: Sequence[Element]) -> None:
        for total, value in zip(self._grid[row], values, strict=True):
            total.value = value


def vector_widths(count: int, lanes: int) -> list[tuple[int, int]]:
    """The start and lanes of each vector that covers `count` elements."""
    return [(start, min(lanes, count - start)) for start in range(0, count, lanes)]


def tile_sizes(extent: int, size: int, varies: bool = False) -> list[tuple[int, int]]:
    """Each size of tile along an axis, and how many there are of it."""
    if varies and extent % size:
        return tile_sizes(extent - extent % size, size) + tile_sizes(
            extent % size, tail_size(size), True
        )
    return [(s, n) for s, n in ((size, extent // size), (extent % size, 1)) if s and n]


def most_rows(target: Target, vectors: int, spare: int = 0) -> int:
    """How many rows fit beside the vectors of weights and one broadcast."""
    return (target.registers - vectors - 1 - spare) // vectors


def step_cycles(
    target: Target,
    rows: int,
    vectors: int,
    weights_in_l1: bool = False,
    cost: float = 1,
    rereads: bool = False,
) -> float:
    """The cycles for a tile to take in one step of the sum."""
    arithmetic = cost * rows * vectors / target.multiply_adds_per_cycle
    loads = (
        vectors * (rows if rereads else 1) / target.loads_per_cycle + rows / _BROADCASTS_PER_CYCLE
    )
    stream = 0 if weights_in_l1 else vectors * target.vector_bytes / target.l2_bytes_per_cycle
    limits = (arithmetic, loads, stream, _MULTIPLY_ADD_LATENCY)
    # The limits that do not bind still cost a little, more so the closer they come.
    return sum(limit**4 for limit in limits) ** 0.25 + 0.1 * loads


def best_tile(
    target: Target,
    rows: int,
    vectors: int,
    weights_in_l1: bool = False,
    spare: int = 0,
    widest: int = MOST_VECTORS,
) -> tuple[int, int]:
    """The rows and vectors of the tile that covers a product of that size in the fewest cycles."""

    def cycles(tile: tuple[int, int]) -> float:
        return sum(
            row_tiles * vector_tiles * step_cycles(target, r, v, weights_in_l1)
            for r, row_tiles in tile_sizes(rows, tile[0])
            for v, vector_tiles in tile_sizes(vectors, tile[1])
        )

    candidates = (
        (r, v)
        for v in range(1, min(vectors, widest) + 1)
        for r in range(1, min(rows, most_rows(target, v, spare)) + 1)
    )
    return min(candidates, key=cycles)
