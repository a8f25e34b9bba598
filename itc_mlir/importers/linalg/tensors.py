"""Raises the ops that are not loop nests."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.structured import SoftmaxOp
from itc_mlir.dialects.types import F32, HALVES, Shape, shape_of
from itc_mlir.importers.graph.values import GraphBuilder, Value, concat
from itc_mlir.importers.linalg.scalars import size_in, tensor_of
from itc_mlir.support.sizes import Dim, depends_on_data
from itc_mlir.transforms.driver import Declined
from itc_mlir.transforms.values import made_by, size_of


@singledispatch
def raised(op: Operation, builder: GraphBuilder) -> list[Value]:
    """The op's results, or none if it needs no raising."""
    raise Declined(f"itc has no op for {op.name}")


@raised.register
def _empty(op: tensor.EmptyOp, builder: GraphBuilder) -> list[Value]:
    return []


@raised.register
def _constant(op: arith.ConstantOp, builder: GraphBuilder) -> list[Value]:
    if (array := itc.constant_value(op.result)) is None:
        raise Declined("its value is not dense")
    return [builder.add(itc.constant_op, array, op.result.name_hint or "constant")]


@raised.register
def _reshape(
    op: tensor.CollapseShapeOp | tensor.ExpandShapeOp | tensor.ReshapeOp,
    builder: GraphBuilder,
) -> list[Value]:
    return [tensor_of(builder, op.operands[0]).reshape(shape_of(op.results[0]))]


@raised.register
def _cast(op: tensor.CastOp, builder: GraphBuilder) -> list[Value]:
    """It spells a shape in another way. Outside of branches, each call has checked the two."""
    shape = shape_of(op.dest)
    if not isinstance(op.parent_op(), FuncOp) or depends_on_data(*shape, *shape_of(op.source)):
        raise Declined("it has a check that must be made at run time")
    return [tensor_of(builder, op.source).apply(itc.SliceOp, (0,) * len(shape), shape)]


@raised.register
def _from_elements(op: tensor.FromElementsOp, builder: GraphBuilder) -> list[Value]:
    elements = [tensor_of(builder, element).flatten() for element in op.elements]
    return [concat(elements, 0).reshape(shape_of(op.result))] if elements else []


@raised.register
def _concat(op: tensor.ConcatOp, builder: GraphBuilder) -> list[Value]:
    return [concat([tensor_of(builder, part) for part in op.inputs], op.dim.value.data)]


@raised.register
def _softmax(op: SoftmaxOp, builder: GraphBuilder) -> list[Value]:
    x = tensor_of(builder, op.input)
    wide = x.cast(F32) if x.dtype in HALVES else x
    return [wide.apply(itc.SoftmaxOp, op.dimension.value.data).cast(x.dtype)]


@raised.register
def _pad(op: tensor.PadOp, builder: GraphBuilder) -> list[Value]:
    *_, terminator = op.region.ops
    fill = tensor_of(builder, terminator.operands[0])
    widths = _sizes(op.static_low, op.low), _sizes(op.static_high, op.high)
    return [tensor_of(builder, op.source).apply(itc.PadOp, fill, *widths)]


@raised.register
def _extract_slice(op: tensor.ExtractSliceOp, builder: GraphBuilder) -> list[Value]:
    part = tensor_of(builder, op.source).apply(itc.SliceOp, *_region(op))
    return [part.reshape(shape_of(op.result))]


@raised.register
def _insert_slice(op: tensor.InsertSliceOp, builder: GraphBuilder) -> list[Value]:
    """A series of these is how concatenation is spelled, and one into a fill is padding."""
    (start, shape, steps), whole = _region(op), tensor_of(builder, op.dest)
    part = tensor_of(builder, op.source).reshape(shape)
    after = tuple(n - at - size for n, at, size in zip(whole.shape, start, shape, strict=True))
    partial = [axis for axis, extent in enumerate(shape) if extent != whole.shape[axis]]
    filled = made_by(whole.ssa, itc.BroadcastOp)
    if {*steps} - {1}:
        raise Declined("it writes with a stride")
    if filled and size_of(filled.input) == 1 and not isinstance(op.dest.owner, tensor.EmptyOp):
        fill = Value(builder, filled.input).reshape(())
        return [part.apply(itc.PadOp, fill, start, after)]
    if len(partial) > 1 or min(start + after, default=0) < 0:
        raise Declined("it is neither padding nor concatenation")
    if not partial:
        return [part]
    (axis,) = partial
    head = _pieces(whole, axis, 0, start[axis])
    tail = _pieces(whole, axis, start[axis] + shape[axis], whole.shape[axis])
    return [concat([*head, part, *tail], axis)]


def _pieces(whole: Value, axis: int, start: Dim, stop: Dim) -> list[Value]:
    """The elements from `start` to `stop`, taken from the parts if `whole` is a concatenation."""
    joined, pieces, offset = made_by(whole.ssa, itc.ConcatOp), list[Value](), 0
    for part in joined.inputs if joined and joined.axis.value.data == axis else [whole.ssa]:
        extent = shape_of(part)[axis]
        first, end = max(start - offset, 0), min(stop - offset, extent)
        if first < end:
            pieces.append(Value(whole.builder, part).narrow(axis, first, end - first))
        offset += extent
    return pieces


def _region(op: tensor.ExtractSliceOp | tensor.InsertSliceOp) -> tuple[Shape, Shape, Shape]:
    return (
        _sizes(op.static_offsets, op.offsets),
        _sizes(op.static_sizes, op.sizes),
        _sizes(op.static_strides, op.strides),
    )


def _sizes(static: Any, dynamic: Iterable[SSAValue]) -> Shape:
    given = map(size_in, dynamic)
    return tuple(next(given) if n == DYNAMIC_INDEX else n for n in static.get_values())
