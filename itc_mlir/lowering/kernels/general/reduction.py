"""Reducing a contiguous run with vectors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from itc_mlir.dialects.types import DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Variable
from itc_mlir.lowering.scalar import Element, combine, identity_of
from itc_mlir.support.sizes import is_fixed

Elements = Callable[[Position, int], Element]
"""Gives a number of lanes of a row, from a position on."""

_INDEPENDENT_VECTORS = 4
"""As many sums as hide the latency of an add."""


@dataclass(frozen=True)
class Combiner:
    """A `sum`, `prod`, `max` or `min` of one dtype."""

    kind: str
    dtype: DType

    def identity(self, k: KernelBuilder, lanes: int) -> Element:
        return k.splat(identity_of(self.kind, self.dtype), self.dtype, lanes)

    def combine(self, a: Element, b: Element) -> Element:
        return combine(a.builder, self.kind, a.read_as(self.dtype), b.read_as(self.dtype))


def reduce_across_lanes(
    k: KernelBuilder,
    combiner: Combiner,
    extent: int,
    step: Callable[[Element, Sequence[Position], int], Element],
    outer_loops: Callable[[], Iterable[tuple[Position, ...]]] = lambda: [()],
) -> Element:
    """Reduce to a scalar. `step(total, index, lanes)` takes in the lanes from `index` on."""
    lanes, start = k.target.lanes, 0
    stretches: list[tuple[int, int, int, Variable]] = []
    for width in (_INDEPENDENT_VECTORS * lanes, lanes, extent % lanes if is_fixed(extent) else 1):
        stop = start + (extent - start) // max(width, 1) * width
        if stop != start:
            stretches.append((start, stop, width, k.variable(combiner.identity(k, width))))
        start = stop
    for outer in outer_loops():
        for start, stop, width, total in stretches:
            for position in k.loop(start, stop, width):
                total.value = step(total.value, (*outer, position), width)
    scalars = (k.across_lanes(total.value, combiner.combine) for *_, total in stretches)
    return reduce(combiner.combine, scalars)


def reduce_row(k: KernelBuilder, combiner: Combiner, width: int, elements: Elements) -> Element:
    def step(total: Element, index: Sequence[Position], lanes: int) -> Element:
        return combiner.combine(total, elements(index[0], lanes))

    return reduce_across_lanes(k, combiner, width, step)
