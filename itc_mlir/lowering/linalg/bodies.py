"""Scalar code that reads tensors: the bodies of `linalg.generic` and of `scf.for`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr

from itc_mlir.dialects.types import I64, DType, Shape, shape_of
from itc_mlir.lowering.scalar import Element, ScalarBuilder, signless_type
from itc_mlir.lowering.scalar.builder import Number
from itc_mlir.support.sizes import Expr

Subscripts = tuple[AffineExpr, ...]
Position = Element | SSAValue
"""An integer, or a value that already has type `index`."""


@dataclass(frozen=True)
class Tensor:
    """A signless tensor and its dtype, which holds the signedness that its type does not."""

    ssa: SSAValue
    dtype: DType
    known: Number | None = None
    """The only element, if it is a constant."""

    @property
    def shape(self) -> Shape:
        return shape_of(self.ssa)


class Code(ScalarBuilder):
    """Scalar code with loops, and with reads and writes at computed positions."""

    def add(self, op: Operation) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def extract(self, source: Tensor, positions: Sequence[Position]) -> Element:
        indices = [self.as_index(position) for position in positions]
        element = self.add(tensor.ExtractOp(source.ssa, indices, signless_type(source.dtype)))
        return self.wrap(element, source.dtype)

    def insert(self, element: Element, target: Tensor, positions: Sequence[Position]) -> Tensor:
        indices = [self.as_index(position) for position in positions]
        return Tensor(self.add(tensor.InsertOp(element.ssa, target.ssa, indices)), target.dtype)

    def as_index(self, position: Position | int) -> SSAValue:
        if isinstance(position, Expr):
            return self.extent(position)
        if isinstance(position, int):
            return self.add(arith.ConstantOp(IntegerAttr(position, IndexType())))
        if isinstance(position, Element):
            return self.add(arith.IndexCastOp(position.ssa, IndexType()))
        return position

    def loop(
        self,
        count: int,
        carried: Sequence[SSAValue],
        step: Callable[..., Sequence[SSAValue]],
    ) -> Sequence[SSAValue]:
        """Run `step(code, index, *carried)` `count` times. It gives the next carried values."""
        block = Block(arg_types=[IndexType(), *(value.type for value in carried)])
        block.add_op(scf.YieldOp(*step(Code(block), *block.args)))
        bounds = [self.as_index(bound) for bound in (0, count, 1)]
        loop = scf.ForOp(bounds[0], bounds[1], bounds[2], carried, block)
        self.block.add_op(loop)
        return loop.results

    def update(
        self,
        target: Tensor,
        counts: Shape,
        step: Callable[["Code", list[SSAValue], Tensor], Tensor],
        outer: Sequence[SSAValue] = (),
    ) -> Tensor:
        """Pass `target` through `step(code, indices, target)` at each point of a nest of loops."""
        if not counts:
            return step(self, [*outer], target)

        def inner_loops(code: Code, index: SSAValue, carried: SSAValue) -> list[SSAValue]:
            current = Tensor(carried, target.dtype)
            return [code.update(current, counts[1:], step, [*outer, index]).ssa]

        return Tensor(self.loop(counts[0], [target.ssa], inner_loops)[0], target.dtype)


class Body(Code):
    """The body of a `linalg.generic`, which gains an input for each tensor that it reads."""

    def __init__(self, shape: Shape, reduced: Shape = ()) -> None:
        super().__init__(Block())
        self.extents = shape + reduced
        loops = tuple(map(AffineExpr.dimension, range(len(self.extents))))
        self.axes: Subscripts = loops[: len(shape)]
        """The parallel loops, one for each axis of the result."""
        self.taps: Subscripts = loops[len(shape) :]
        """The reduction loops."""
        self.inputs: dict[tuple[SSAValue, Subscripts], Element] = {}

    def read(self, source: Tensor, subscripts: Sequence[AffineExpr] | None = None) -> Element:
        """An element, by default the one at the result's position. It broadcasts as in NumPy."""
        if source.known is not None:
            return self.constant(source.known, source.dtype)
        given = self.axes if subscripts is None else subscripts
        trailing = given[len(given) - len(source.shape) :]
        key = source.ssa, tuple(map(self._broadcast, trailing, source.shape))
        if key not in self.inputs:
            argument = self.block.insert_arg(signless_type(source.dtype), len(self.inputs))
            self.inputs[key] = self.wrap(argument, source.dtype)
        return self.inputs[key].read_as(source.dtype)

    def index(self, loop: AffineExpr) -> SSAValue:
        assert isinstance(loop, AffineDimExpr)
        return self.add(linalg.IndexOp(loop.position))

    def position(self, loop: AffineExpr) -> Element:
        """The loop's index as an `i64`, to compute with."""
        return self.wrap(self.add(arith.IndexCastOp(self.index(loop), signless_type(I64))))

    def _broadcast(self, subscript: AffineExpr, extent: int) -> AffineExpr:
        repeats = isinstance(subscript, AffineDimExpr) and self.extents[subscript.position] != 1
        return AffineExpr.constant(0) if extent == 1 and repeats else subscript


@dataclass(frozen=True)
class Elements:
    """A tensor that is not in memory yet, so that an epilogue can still join its loop nest."""

    shape: Shape
    at: Callable[[Body], Element]
