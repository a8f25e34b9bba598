"""The interface for Winograd's transforms in one dtype. `kernel.py` schedules the work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from itc_mlir.dialects.types import F32, Array, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder
from itc_mlir.lowering.scalar import Element

OUTPUTS, POINTS, TAPS = 4, 6, 3


class Arithmetic(ABC):
    """The three linear maps of F(4, 3) along one axis, and the product between them.

    The maps evaluate polynomials at 0, at two pairs of opposite points, and at infinity. All
    normalization is in the output map, which runs least often.
    """

    dtype: DType
    """Of the sums, and of the 32-bit words that hold their factors."""
    depth: int
    """The input channels in a word."""
    cost: float
    """The time of `multiply_add`, over that of one instruction."""
    paired_points: Array

    @abstractmethod
    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element: ...

    @abstractmethod
    def of_inputs(self, d: Sequence[Element]) -> list[Element]: ...

    @abstractmethod
    def of_weights(self, g: Sequence[Element]) -> list[Element]: ...

    @abstractmethod
    def weights_at(self, g: Sequence[Element], point: Element) -> Element:
        """One of the values of `of_weights`, for one of the `paired_points`."""

    @abstractmethod
    def of_products(self, m: Sequence[Element]) -> list[Element]: ...

    def input(self, x: Element) -> Element:
        return x.to(F32)

    def weight(self, k: KernelBuilder, taps: Element) -> Element:
        """`taps` has the weights of `depth` channels in each lane."""
        return taps.to(F32)

    def output(self, total: Element) -> Element:
        return total


def along_both_axes(
    transform: Callable[[Sequence[Element]], list[Element]], element: Callable[[int, int], Element]
) -> list[list[Element]]:
    """Transform a square of `element(row, column)`. The result is indexed by column, then row."""
    rows = [transform([element(y, x) for x in range(POINTS)]) for y in range(POINTS)]
    return [transform(column) for column in zip(*rows, strict=True)]
