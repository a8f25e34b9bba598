"""Builds linalg and tensor ops from what they compute."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    ArrayAttr,
    IndexType,
    IntegerAttr,
    LocationAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from itc_mlir.dialects import structured
from itc_mlir.dialects.dims import split_shape
from itc_mlir.dialects.itc.constants import dense_attribute
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F32, F64, Array, DType, Shape, dtype_of
from itc_mlir.lowering.linalg.bodies import Body, Code, Elements, Tensor
from itc_mlir.lowering.scalar import Element, combine, identity_of, signless_type
from itc_mlir.lowering.scalar.builder import Number
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, Expr, highest

# Added one by one, this many f32 terms lose about two of their seven digits.
MOST_SINGLE_PRECISION_TERMS = 4096
Start = Sequence[Dim | SSAValue]


def signless_tensor(shape: Shape, dtype: DType) -> TensorType:
    return TensorType(signless_type(dtype), *split_shape(shape))


def signless_array(array: Array) -> Array:
    """The array as it is stored at this stage: the same bits, or a byte for each 4-bit value."""
    stored = dtype_of(signless_type(array.dtype))
    return array.view(stored) if array.dtype.kind == "u" else array.astype(stored, copy=False)


class TensorBuilder:
    """Appends ops to a block. No op that it makes loops over an empty tensor."""

    def __init__(self, portable: bool = False) -> None:
        self.code = Code(Block())
        self.portable = portable
        """Whether to use the forms that other tools optimize, and not those for native code."""

    def take_ops(self, location: LocationAttr) -> list[Operation]:
        """Hand over the ops built so far, detached and placed at `location`."""
        for op in self.code.block.walk():
            op.location = location
        return [self.code.block.detach_op(op) for op in list(self.code.block.ops)]

    def constant(self, array: Array) -> Tensor:
        constant = arith.ConstantOp(dense_attribute(signless_array(array)))
        return Tensor(self.code.add(constant), array.dtype)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        empty = tensor.EmptyOp(self._varying(shape), signless_tensor(shape, dtype))
        return Tensor(self.code.add(empty), dtype)

    def fill(self, shape: Shape, number: Number, dtype: DType) -> Tensor:
        target = self.empty(shape, dtype)
        if 0 in shape:
            return target
        element = self.code.constant(number, dtype)
        return Tensor(self.code.add(linalg.FillOp([element.ssa], [target.ssa])), dtype)

    def store(self, elements: Elements | Tensor) -> Tensor:
        if isinstance(elements, Tensor):
            return elements
        return self.map(elements.shape, elements.at)

    def map(self, shape: Shape, element: Callable[[Body], Element]) -> Tensor:
        """One parallel loop nest."""
        body = Body(shape)
        value = element(body)
        target = self.empty(shape, value.dtype)
        body.block.insert_arg(value.ssa.type, len(body.block.args))
        return self._generic(body, target, value)

    def reduce(
        self, kind: str, shape: Shape, reduced: Shape, term: Callable[[Body], Element]
    ) -> Tensor:
        """For each position in `shape`, combine the terms of the loops with extents `reduced`."""
        body = Body(shape, reduced)
        value = term(body)
        start = self.fill(shape, identity_of(kind, value.dtype), value.dtype)
        # linalg takes each loop's extent from an operand that the loop alone subscripts.
        if not {*body.taps} <= {subscript for _, row in body.inputs for subscript in row}:
            body.read(self.empty(reduced, F32), body.taps)
        total = body.block.insert_arg(value.ssa.type, len(body.block.args))
        combined = combine(body, kind, body.wrap(total, value.dtype), value)
        return self._generic(body, start, combined)

    def sum(self, shape: Shape, reduced: Shape, term: Callable[[Body], Element]) -> Tensor:
        """A `reduce` that gives `f64` if it may have too many terms for `f32`."""

        def widened(body: Body) -> Element:
            value, long = term(body), highest(prod(reduced)) > MOST_SINGLE_PRECISION_TERMS
            return value.to(F64) if long and value.dtype == F32 else value

        return self.reduce("sum", shape, reduced, widened)

    def named(
        self, name: str, inputs: Sequence[Tensor], shape: Shape, start: Number = 0, **steps: Shape
    ) -> Tensor:
        """A named product, convolution or pool, whose result begins as `start`."""
        target = self.fill(shape, start, inputs[0].dtype)
        op = structured.named_op(name, [x.ssa for x in inputs], target.ssa, **steps)
        return Tensor(self.code.add(op), target.dtype)

    def takes_named(self, *operands: Tensor) -> bool:
        """Named ops would take unsigned integers as signed, and IREE refuses empty operands."""
        is_plain = len({x.dtype for x in operands}) == 1 and operands[0].dtype in (F32, F64)
        return self.portable and is_plain and all(0 not in x.shape for x in operands)

    def transpose(self, source: Tensor, order: Sequence[int]) -> Tensor:
        target = self.empty(tuple(source.shape[axis] for axis in order), source.dtype)
        op = structured.TransposeOp.of([source.ssa], [target.ssa], order)
        return Tensor(self.code.add(op), source.dtype)

    def pad(self, source: Tensor, shape: Shape, before: Shape, fill: Element) -> Tensor:
        after = [n - low - size for n, low, size in zip(shape, before, source.shape, strict=True)]
        (low, lows), (high, highs) = (
            split_dynamic_index_list(self._mixed(row), DYNAMIC_INDEX) for row in (before, after)
        )
        body = Region(Block([tensor.YieldOp(fill.ssa)], arg_types=[IndexType()] * len(shape)))
        type_ = signless_tensor(shape, source.dtype)
        padded = tensor.PadOp(source.ssa, lows, highs, body, low, high, type_)
        return Tensor(self.code.add(padded), source.dtype)

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        """Collapse only as far as the two shapes demand, then expand."""
        if source.shape == shape:
            return source
        if 0 in shape:
            return self.empty(shape, source.dtype)
        if prod(shape) == 1:
            # xDSL's verifier rejects an expansion from rank 0.
            origin = [AffineExpr.constant(0)] * len(source.shape)
            return self.map(shape, lambda body: body.read(source, origin))
        shared = [end for end in accumulate(shape, mul) if end in accumulate(source.shape, mul)]
        common = tuple(after // before for before, after in pairwise(dict.fromkeys([1, *shared])))
        value = source.ssa
        if source.shape != common:
            collapse = tensor.CollapseShapeOp.create(
                operands=[value],
                result_types=[signless_tensor(common, source.dtype)],
                properties={"reassociation": _reassociation(source.shape, common)},
            )
            value = self.code.add(collapse)
        if shape != common:
            groups, type_ = _reassociation(shape, common), signless_tensor(shape, source.dtype)
            sizes, extents = self._varying(shape), type_.get_shape()
            value = self.code.add(tensor.ExpandShapeOp(value, sizes, groups, extents, type_))
        return Tensor(value, source.dtype)

    def slice(self, source: Tensor, start: Start, shape: Shape, steps: Shape) -> Tensor:
        if source.shape == shape and all(first == 0 for first in start):
            return source
        type_ = signless_tensor(shape, source.dtype)
        part = tensor.ExtractSliceOp(
            source.ssa, self._mixed(start), self._mixed(shape), steps, type_
        )
        return Tensor(self.code.add(part), source.dtype)

    def insert(self, part: Tensor, target: Tensor, start: Start) -> Tensor:
        if 0 in part.shape:
            return target
        (starts, offsets), (shape, sizes) = (
            split_dynamic_index_list(self._mixed(row), DYNAMIC_INDEX) for row in (start, part.shape)
        )
        inserted = tensor.InsertSliceOp.get(
            part.ssa, target.ssa, shape, starts, [1] * len(start), offsets, sizes
        )
        return Tensor(self.code.add(inserted), target.dtype)

    def _mixed(self, row: Start) -> list[int | SSAValue]:
        return [self.code.extent(item) if isinstance(item, Expr) else item for item in row]

    def _varying(self, shape: Shape) -> list[SSAValue]:
        return [self.code.extent(extent) for extent in shape if isinstance(extent, Expr)]

    def _generic(self, body: Body, target: Tensor, value: Element) -> Tensor:
        if 0 in body.extents:
            body.block.drop_all_references()
            return target
        body.block.add_op(linalg.YieldOp(value.ssa))
        rows = [*(row for _, row in body.inputs), body.axes]
        generic = linalg.GenericOp(
            [source for source, _ in body.inputs],
            [target.ssa],
            Region(body.block),
            [AffineMapAttr(AffineMap(len(body.extents), 0, row)) for row in rows],
            [IteratorTypeAttr.parallel()] * len(body.axes)
            + [IteratorTypeAttr.reduction()] * len(body.taps),
            [target.ssa.type],
        )
        return Tensor(self.code.add(generic), target.dtype)


Lowered = Tensor | Elements | tuple[Tensor, ...]


@singledispatch
def lowering(op: Operation, b: TensorBuilder, *operands: Tensor) -> Lowered:
    """How an op's results are computed from `values_read(op)`. Each op registers its rule here."""
    raise UnsupportedError(f"{describe(op)} cannot be lowered to linalg")


def _reassociation(expanded: Shape, collapsed: Shape) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    """The axes of `expanded` that make up each axis of `collapsed`, which has no extent of 1."""
    groups: list[list[int]] = [[] for _ in collapsed]
    ends, group = list(accumulate(collapsed, mul)), 0
    for axis, (before, after) in enumerate(pairwise(accumulate(expanded, mul, initial=1))):
        group += before == ends[group] and after != before
        groups[group].append(axis)
    return ArrayAttr(ArrayAttr(IntegerAttr(axis, i64) for axis in group) for group in groups)
