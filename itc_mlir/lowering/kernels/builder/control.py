"""Loops and conditions as Python's own `for` and `with`, and variables that live across them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import gcd

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue

from itc_mlir.dialects.kernel import USUAL_ROUNDS
from itc_mlir.dialects.types import I64
from itc_mlir.lowering.kernels.builder.index import Index, Position, ceil_div, tail_size
from itc_mlir.lowering.kernels.builder.vectors import VectorBuilder
from itc_mlir.lowering.scalar import Element, signless_type
from itc_mlir.support.sizes import Axes, Expr, common_factor, least
from itc_mlir.support.targets import Target

_INDEX = IndexType()


class Variable:
    """A value that can be assigned inside loops and conditions, which then carry it."""

    def __init__(self, builder: "ControlBuilder", initial: Element) -> None:
        self._builder = builder
        builder.scopes[-1].values[self] = initial

    @property
    def value(self) -> Element:
        scopes = self._builder.scopes
        known = next(d for d in reversed(range(len(scopes))) if self in scopes[d].values)
        value = scopes[known].values[self]
        for scope in scopes[known + 1 :]:
            scope.entering[self] = value
            if scope.is_loop:
                argument = scope.block.insert_arg(value.ssa.type, len(scope.block.args))
                value, scope.arguments[self] = (
                    Element(value.builder, argument, value.dtype),
                    argument,
                )
            scope.values[self] = value
        return value

    @value.setter
    def value(self, value: Element) -> None:
        assert self.value.ssa.type == value.ssa.type, "a variable keeps its type"
        self._builder.scopes[-1].values[self] = value


@dataclass
class Scope:
    block: Block
    is_loop: bool = False
    values: dict[Variable, Element] = field(default_factory=dict)
    entering: dict[Variable, Element] = field(default_factory=dict)
    """What each variable from outside held before this scope."""
    arguments: dict[Variable, BlockArgument] = field(default_factory=dict)


@dataclass(frozen=True)
class Span:
    """The positions from `start` up to `stop`."""

    start: Position
    stop: Position


class ControlBuilder(VectorBuilder):
    """The body of each loop runs once in Python, to emit the body of an `scf.for`."""

    def __init__(self, block: Block, target: Target, axes: Axes) -> None:
        super().__init__(block, target)
        self.typical = axes.typical
        self.scopes = [Scope(block)]
        self._indices: dict[int, SSAValue] = {}

    def variable(self, initial: Element) -> Variable:
        return Variable(self, initial)

    def loop(
        self, start: Position, stop: Position | None = None, step: int = 1, usually: int = 0
    ) -> Iterator[Position]:
        """Like `range`. `usually` is about how many rounds it makes, where that is not known."""
        start, stop = (0, start) if stop is None else (start, stop)
        length = stop - start
        if isinstance(length, int) and length <= step:
            yield from [start] if length > 0 else []
            return
        bounds = [self.index_value(bound) for bound in (start, stop, step)]
        with self._nested(Scope(Block(arg_types=[_INDEX]), is_loop=True)) as scope:
            yield self.index(scope.block.args[0])
        for variable, argument in list(scope.arguments.items()):
            if scope.values[variable].ssa is argument and not _read_by_others(scope, variable):
                argument.replace_all_uses_with(scope.entering.pop(variable).ssa)
                scope.block.erase_arg(argument)
        carried = list(scope.entering)
        scope.block.add_op(scf.YieldOp(*(scope.values[variable].ssa for variable in carried)))
        initial = [scope.entering[variable].ssa for variable in carried]
        loop = scf.ForOp(bounds[0], bounds[1], bounds[2], initial, scope.block)
        if usually := self.typical(length) // step if isinstance(length, Expr) else usually:
            loop.attributes[USUAL_ROUNDS] = IntegerAttr(usually, _INDEX)
        self._close(loop, carried)

    def unrolled(self, count: int, factor: int) -> Iterator[Position]:
        """Count to `count`, with `factor` copies of the body in each round."""
        rounds = count // factor
        for round_ in self.loop(rounds):
            yield from (round_ * factor + step for step in range(factor))
        yield from range(rounds * factor, count)

    def tiles(
        self, extent: Position, size: int, span: Span | None = None
    ) -> Iterator[tuple[Position, int]]:
        """The start and size of each tile of an axis, or of those in a span of whole tiles.

        A short last tile gets its own copy of the body, so every size is a constant.
        """
        span = span or Span(0, extent)
        if isinstance(extent, Index | Expr):
            yield from self._tiles_and_tails(extent, size, span)
            return
        whole = extent - extent % size
        if whole:
            stop = span.stop if whole == extent else self.least(span.stop, whole)
            yield from ((start, size) for start in self.loop(span.start, stop, size))
        if whole < extent and not (isinstance(span.stop, int) and span.stop <= whole):
            with self.when(True if isinstance(span.stop, int) else self.number(span.stop) > whole):
                yield whole, extent - whole

    def _tiles_and_tails(
        self, extent: Position, size: int, span: Span
    ) -> Iterator[tuple[Position, int]]:
        """Where the extent varies, what whole tiles leave goes to ever smaller ones."""
        unit = 1 if isinstance(extent, Index) else gcd(size, common_factor(extent))
        start = span.start
        usually = 0 if isinstance(extent, Index) else self.typical(extent) // size
        while size > unit:
            stop = start + (span.stop - start) // size * size
            yield from ((at, size) for at in self.loop(start, stop, size, usually))
            start, size, usually = stop, tail_size(size // unit) * unit, 1
        yield from ((at, size) for at in self.loop(start, span.stop, size, usually))

    def share(self, part: Position, parts: int, extent: int, unit: int = 1) -> Span:
        """One of `parts` nearly equal spans of an axis, each made of whole units."""
        units = ceil_div(extent, unit)
        start, stop = (end * units // parts * unit for end in (part, part + 1))
        return Span(start, stop if extent % unit == 0 else self.least(stop, extent))

    @contextmanager
    def when(self, condition: Element | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        assert condition is not False
        with self._nested(Scope(Block())) as scope:
            yield
        changed = [v for v, before in scope.entering.items() if scope.values[v] is not before]
        results = [scope.values[variable].ssa for variable in changed]
        scope.block.add_op(scf.YieldOp(*results))
        unchanged = scf.YieldOp(*(scope.entering[variable].ssa for variable in changed))
        otherwise = Region([Block([unchanged])] if changed else [])
        types = [result.type for result in results]
        self._close(scf.IfOp(condition.ssa, types, Region(scope.block), otherwise), changed)

    def index(self, ssa: SSAValue) -> Index:
        return Index(self, {ssa: 1})

    def index_op(self, op: type[Operation], lhs: Position, rhs: Position) -> Index:
        return self.index(self.pure(op, [self.index_value(lhs), self.index_value(rhs)], _INDEX))

    def least(self, a: Position, b: Position) -> Position:
        if not isinstance(a, Index) and not isinstance(b, Index):
            return least(a, b)
        gap = a - b
        return (a if gap < 0 else b) if isinstance(gap, int) else self.index_op(arith.MinSIOp, a, b)

    def within(self, position: Position, extent: int) -> Element:
        return (self.number(position) >= 0) & (self.number(position) < extent)

    def index_value(self, position: Position) -> SSAValue:
        """Emit a position. The constant comes last, where an address can absorb it."""
        if isinstance(position, Expr):
            return self.extent(position)
        if isinstance(position, int):
            if position not in self._indices:
                value = IntegerAttr(position, _INDEX)
                self._indices[position] = self.pure(arith.ConstantOp, [], _INDEX, value=value)
            return self._indices[position]
        parts = [
            value
            if factor == 1
            else self.pure(arith.MuliOp, [value, self.index_value(factor)], _INDEX)
            for value, factor in position.terms.items()
        ]
        total, *rest = parts + ([self.index_value(position.constant)] if position.constant else [])
        for part in rest:
            total = self.pure(arith.AddiOp, [total, part], _INDEX)
        return total

    def settled(self, position: Position) -> Position:
        """The position as one value, computed here and not in the loops that add to it."""
        return self.index(self.index_value(position))

    def number(self, position: Position) -> Element:
        """A position as an `i64` value."""
        if not isinstance(position, Index):
            return self.constant(position, I64)
        cast = self.pure(arith.IndexCastOp, [self.index_value(position)], signless_type(I64))
        return Element(self, cast, I64)

    def position(self, number: Element) -> Position:
        """A scalar integer as a position."""
        if number.known is not None:
            return int(number.known)
        return self.index(self.pure(arith.IndexCastOp, [number.ssa], _INDEX))

    @contextmanager
    def _nested(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        self.block = scope.block
        self._open.add(scope.block)
        yield scope
        self.scopes.pop()
        self._open.remove(scope.block)
        self.block = self.scopes[-1].block

    def _close(self, op: Operation, variables: Sequence[Variable]) -> None:
        self.block.add_op(op)
        for variable, result in zip(variables, op.results, strict=True):
            variable.value = Element(self, result, variable.value.dtype)


def _read_by_others(scope: Scope, variable: Variable) -> bool:
    argument = scope.arguments[variable]
    return any(v.ssa is argument for other, v in scope.values.items() if other is not variable)
