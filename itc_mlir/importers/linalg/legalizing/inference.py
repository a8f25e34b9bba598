"""Infers every tensor's shape in terms of the arguments' sizes. It changes nothing."""

from collections.abc import Iterable, Sequence
from functools import singledispatchmethod
from math import prod

from xdsl.dialects import cf, scf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, UnrealizedConversionCastOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import SoftmaxOp, StructuredOp
from itc_mlir.dialects.structured.nests import extents_given
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.importers.linalg.legalizing.editing import sizes_of
from itc_mlir.importers.linalg.legalizing.numbers import Numbers
from itc_mlir.importers.linalg.legalizing.ties import Ties
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.sizes import Dim, depends_on_data, highest


class Inference:
    def __init__(self, function: FuncOp, arguments: Sequence[Shape], ties: Ties) -> None:
        self._ties, self._body = ties, function.body.block
        self.shapes = dict[SSAValue, Shape](zip(function.args, arguments, strict=True))
        self.numbers = Numbers(self.shapes.__getitem__, ties.respell)
        self.respelled = dict[tuple[Operation, int], Shape]()
        """The operands whose equal shapes their ops spell in another way."""
        self.taken = dict[scf.IfOp, Block | None]()
        """The branches that all calls take."""
        self.proved = set[cf.AssertOp]()
        self._block(self._body)
        ties.margins += self.numbers.assumed

    def _block(self, block: Block, arguments: Iterable[Shape] | None = None) -> Sequence[SSAValue]:
        """It gives what the block yields."""
        if block is not self._body:
            shapes = map(shape_of, block.args) if arguments is None else arguments
            self.shapes.update(zip(block.args, shapes, strict=True))
        for op in block.ops:
            for result, shape in zip(op.results, self._results(op), strict=True):
                self._require_shape(op, shape, self._as_declared(op, result, shape))
                self.shapes[result] = shape
            self.numbers.follow(op, may_assume=block is self._body)
        return block.last_op.operands if block.last_op else ()

    def _as_declared(self, op: Operation, value: SSAValue, shape: Shape) -> Shape:
        """The shape, with the extents that the value's type states."""
        if len(declared := shape_of(value)) != len(shape):
            raise FormatError(f"{describe(op)} gives {len(shape)} axes, and not {value.type}")
        return tuple(a if b == DYNAMIC_INDEX else b for a, b in zip(shape, declared, strict=True))

    def _require_shape(self, op: Operation, shape: Shape, wanted: Shape) -> None:
        for a, b in zip(shape, wanted, strict=True):
            if min(highest(a - b), highest(b - a), highest(a)) < 0:
                raise FormatError(f"{describe(op)} has the shape {[*shape]}, and needs {[*wanted]}")
            # What holds only in a branch, or for some data, is checked when the run gets there.
            if a != b and op.parent is self._body and not depends_on_data(a, b):
                self._ties.equate(a, b)

    def _expect(self, op: Operation, position: int, wanted: Shape) -> Shape:
        if len(shape := self.shapes[op.operands[position]]) != len(wanted):
            raise FormatError(f"{describe(op)}: operand {position} must have {len(wanted)} axes")
        if shape != wanted:
            self._require_shape(op, shape, wanted)
            self.respelled[op, position] = wanted
        return wanted

    def _sizes(self, op: Operation, static: Iterable[int], dynamic: Iterable[SSAValue]) -> Shape:
        given = [self.numbers.scalars.get(value) for value in dynamic]
        if len(given) != (static := [*static]).count(DYNAMIC_INDEX):
            raise FormatError(f"{describe(op)} needs one size for each ?")
        return _known(op, [given.pop(0) if n == DYNAMIC_INDEX else n for n in static])

    @singledispatchmethod
    def _results(self, op: Operation) -> Sequence[Shape]:
        """Any other op takes and gives what its types say."""
        for position, operand in enumerate(op.operands if op.dialect_name() == "itc" else ()):
            self._expect(op, position, shape_of(operand))
        for block in (block for region in op.regions for block in region.blocks):
            self._block(block)
        if any(DYNAMIC_INDEX in shape_of(result) for result in op.results):
            raise UnsupportedError(f"{describe(op)}: ITC cannot tell the shape of its result")
        return [*map(shape_of, op.results)]

    @_results.register
    def _assert(self, op: cf.AssertOp) -> Sequence[Shape]:
        """A test of equality becomes a tie. Any other stays, with its message."""
        zero, numbers = self.numbers.differences.get(op.arg), self.numbers.scalars
        is_tie = op.parent is self._body and zero is not None and not depends_on_data(zero)
        if is_tie and numbers.get(op.arg) not in (0, 1):
            self._ties.equate(*(numbers[x] for x in op.arg.owner.operands))  # pyright: ignore[reportAttributeAccessIssue]
            self.proved.add(op)
        elif numbers.get(op.arg) == 1:
            self.proved.add(op)
        return []

    @_results.register
    def _empty(self, op: tensor.EmptyOp) -> Sequence[Shape]:
        return [self._sizes(op, op.tensor.type.get_shape(), op.dynamic_sizes)]

    @_results.register
    def _cast(self, op: tensor.CastOp | UnrealizedConversionCastOp) -> Sequence[Shape]:
        shape = self._as_declared(op, op.results[0], self.shapes[op.operands[0]])
        return [self._expect(op, 0, shape)]

    @_results.register
    def _insert(self, op: tensor.InsertOp) -> Sequence[Shape]:
        return [self.shapes[op.dest]]

    @_results.register
    def _softmax(self, op: SoftmaxOp) -> Sequence[Shape]:
        return [self._expect(op, 1, self.shapes[op.input])]

    @_results.register
    def _nest(self, op: StructuredOp) -> Sequence[Shape]:
        shapes, wanted = [self.shapes[x] for x in op.operands], list[Shape]()
        extents = extents_given(op, shapes)
        for position, (map_, shape) in enumerate(zip(op.get_indexing_maps(), shapes, strict=True)):
            pairs = zip(map_.data.results, shape, strict=True)
            row = (extents[x.position] if isinstance(x, AffineDimExpr) else n for x, n in pairs)
            wanted.append(self._expect(op, position, tuple(row)))
        self._block(op.body.block)
        return wanted[len(op.inputs) :]

    @_results.register
    def _collapse(self, op: tensor.CollapseShapeOp) -> Sequence[Shape]:
        shape = self.shapes[op.src]
        result = _collapsed(op, shape)
        self._require_shape(op, (prod(shape),), (prod(result),))
        return [result]

    @_results.register
    def _expand(self, op: tensor.ExpandShapeOp) -> Sequence[Shape]:
        shape = self._sizes(op, op.static_output_shape.get_values(), op.dynamic_output_shape)
        self._expect(op, 0, _collapsed(op, shape))
        return [shape]

    @_results.register
    def _reshape(self, op: tensor.ReshapeOp) -> Sequence[Shape]:
        declared = shape_of(op.result)
        given = self.numbers.elements.get(op.shape, [None] * len(declared))
        if len(given) != len(declared):
            raise FormatError(f"{describe(op)} needs a size for each axis of its result")
        pairs = zip(declared, given, strict=True)
        shape = _known(op, [size if n == DYNAMIC_INDEX else n for n, size in pairs])
        self._require_shape(op, (prod(self.shapes[op.source]),), (prod(shape),))
        return [shape]

    @_results.register
    def _concat(self, op: tensor.ConcatOp) -> Sequence[Shape]:
        axis, first = op.dim.value.data, self.shapes[op.inputs[0]]
        lengths = [self.shapes[part][axis] for part in op.inputs]
        for position, length in enumerate(lengths):
            self._expect(op, position, with_extent(first, axis, length))
        return [with_extent(first, axis, sum(lengths))]

    @_results.register
    def _slice(self, op: tensor.ExtractSliceOp | tensor.InsertSliceOp) -> Sequence[Shape]:
        reads = isinstance(op, tensor.ExtractSliceOp)
        sizes = self._sizes(op, op.static_sizes.get_values(), op.sizes)
        whole = self.shapes[op.operands[not reads]]
        if {len(op.static_offsets), len(sizes), len(op.static_strides)} != {len(whole)}:
            raise FormatError(f"{describe(op)} needs an offset, a size and a stride for each axis")
        part = tuple(sizes[axis] for axis in kept_axes(op))
        if not reads:
            self._expect(op, 0, part)
        return [part if reads else whole]

    @_results.register
    def _pad(self, op: tensor.PadOp) -> Sequence[Shape]:
        shape, declared = self.shapes[op.source], shape_of(op.result)
        rows = self._maybe(op.static_low, op.low), self._maybe(op.static_high, op.high)
        if {len(declared), len(op.region.block.args), *map(len, rows)} != {len(shape)}:
            raise FormatError(f"{describe(op)} needs two widths and an index for each axis")
        self._block(op.region.block)
        sums = (None if None in terms else sum(terms) for terms in zip(shape, *rows, strict=True))  # pyright: ignore[reportCallIssue, reportArgumentType]
        pairs = zip(sums, declared, strict=True)
        return [_known(op, [n if x is None and n != DYNAMIC_INDEX else x for x, n in pairs])]

    def _maybe(self, static: DenseArrayBase, dynamic: Iterable[SSAValue]) -> list[Dim | None]:
        sizes = sizes_of(static, dynamic)
        return [self.numbers.scalars.get(x) if isinstance(x, SSAValue) else x for x in sizes]

    @_results.register
    def _branch(self, op: scf.IfOp) -> Sequence[Shape]:
        blocks = [region.first_block for region in op.regions]
        if (truth := self.numbers.scalars.get(op.cond)) in (0, 1):
            taken = self.taken[op] = blocks[not truth]
            blocks = [taken, taken]
        yielded = [self._block(block) if block else () for block in blocks]
        shapes = list[Shape]()
        for position, (result, x, y) in enumerate(zip(op.results, *yielded, strict=True)):
            pairs = zip(self.shapes[x], self.shapes[y], strict=True)
            shape = _known(op, [self.numbers.choice(op.cond, *pair) for pair in pairs])
            shapes.append(
                shape := self._as_declared(op, result, tuple(map(self._ties.respell, shape)))
            )
            for block in blocks:
                self._expect(block.last_op, position, shape)  # pyright: ignore[reportOptionalMemberAccess, reportArgumentType]
            known = [self.numbers.scalars[one] for one in (x, y) if one in self.numbers.scalars]
            if len(known) == 2 and (number := self.numbers.choice(op.cond, *known)) is not None:
                self.numbers.scalars[result] = number
        return shapes

    @_results.register
    def _for(self, op: scf.ForOp) -> Sequence[Shape]:
        carried = [self.shapes[value] for value in op.iter_args]
        self._block(op.body.block, [(), *carried])
        return self._carry(op.body.block, carried)

    @_results.register
    def _while(self, op: scf.WhileOp) -> Sequence[Shape]:
        carried = [self.shapes[value] for value in op.arguments]
        _, *passed = (self.shapes[x] for x in self._block(op.before_region.block, carried))
        self._block(op.after_region.block, passed)
        self._carry(op.after_region.block, carried)
        return passed

    def _carry(self, block: Block, shapes: Sequence[Shape]) -> Sequence[Shape]:
        *_, last = block.ops
        return [self._expect(last, position, shape) for position, shape in enumerate(shapes)]


def kept_axes(op: tensor.ExtractSliceOp | tensor.InsertSliceOp) -> list[int]:
    """The type of a slice may leave out axes whose size is 1."""
    part = op.result if isinstance(op, tensor.ExtractSliceOp) else op.source
    sizes, shape, kept = op.static_sizes.get_values(), shape_of(part), list[int]()
    for axis, size in enumerate(sizes):
        is_needed = len(sizes) - axis == len(shape) - len(kept)
        if size != 1 or is_needed or shape[len(kept) :][:1] == (1,):
            kept.append(axis)
    return kept


def _collapsed(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp, shape: Shape) -> Shape:
    groups = [[axis.value.data for axis in group] for group in op.reassociation]
    if groups and [axis for group in groups for axis in group] != [*range(len(shape))]:
        raise FormatError(f"{describe(op)}: its groups must list each of {len(shape)} axes once")
    return tuple(prod(shape[axis] for axis in group) for group in groups)


def _known(op: Operation, sizes: Sequence[Dim | None]) -> Shape:
    if None in sizes:
        raise UnsupportedError(f"{describe(op)}: its shape does not follow from the inputs' shapes")
    return tuple(size for size in sizes if size is not None)
