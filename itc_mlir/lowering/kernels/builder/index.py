"""Positions in loops and buffers, kept as linear sums so that constant offsets stay constant."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from itc_mlir.support.sizes import Dim


class IndexEmitter(Protocol):
    def index_op(self, op: type[Operation], lhs: "Position", rhs: "Position") -> "Index": ...


@dataclass(frozen=True, eq=False)
class Index:
    """`sum(value * factor) + constant`. It emits no op until something needs its value."""

    emitter: IndexEmitter
    terms: Mapping[SSAValue, Dim]
    constant: Dim = 0

    def __add__(self, other: "Position") -> "Position":
        if not isinstance(other, Index):
            return Index(self.emitter, self.terms, self.constant + other)
        terms = dict(self.terms)
        for value, factor in other.terms.items():
            terms[value] = terms.get(value, 0) + factor
        terms = {value: factor for value, factor in terms.items() if factor}
        constant = self.constant + other.constant
        return Index(self.emitter, terms, constant) if terms else constant

    def __mul__(self, factor: int) -> "Position":
        terms = {value: own * factor for value, own in self.terms.items()}
        return Index(self.emitter, terms, self.constant * factor) if factor else 0

    def __sub__(self, other: "Position") -> "Position":
        return self + other * -1

    def __rsub__(self, other: int) -> "Position":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Position":
        """For a position that is not negative, as with `%`."""
        if self._is_multiple_of(divisor):
            terms = {value: factor // divisor for value, factor in self.terms.items()}
            return Index(self.emitter, terms, self.constant // divisor)
        return self.emitter.index_op(arith.DivUIOp, self, divisor)

    def __mod__(self, divisor: int) -> "Position":
        if self._is_multiple_of(divisor):
            return self.constant % divisor
        return self.emitter.index_op(arith.RemUIOp, self, divisor)

    __radd__ = __add__
    __rmul__ = __mul__

    def _is_multiple_of(self, divisor: int) -> bool:
        return all(factor % divisor == 0 for factor in self.terms.values())


Position = Index | Dim
"""An index that is known only inside a task, or from the call's sizes, or at compile time."""
_Count = TypeVar("_Count", bound=Position)


def fixed(position: Position) -> int:
    """A position that Python must decide on. An `Index` would quietly equal no number."""
    assert isinstance(position, int), "it is known only at run time"
    return position


def unravel(position: Position, extents: tuple[int, ...]) -> tuple[Position, ...]:
    """The row-major coordinates of `position` in a grid."""
    coordinates: list[Position] = []
    for axis in reversed(range(len(extents))):
        outermost = all(extent == 1 for extent in extents[:axis])
        coordinates.append(
            position % extents[axis] if not outermost or extents[axis] == 1 else position
        )
        position = position // extents[axis] if not outermost else 0
    return tuple(reversed(coordinates))


def ceil_div(count: _Count, size: int) -> _Count:
    return cast(_Count, (count + size - 1) // size)


def round_up(count: _Count, multiple: int) -> _Count:
    return cast(_Count, ceil_div(count, multiple) * multiple)


def tail_size(size: int) -> int:
    """The next smaller tile. Each has its own code, so halving would take too long to compile."""
    return ceil_div(size, 4)
