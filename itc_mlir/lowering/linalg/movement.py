"""Constants, and the ops that rearrange elements."""

from collections.abc import Sequence

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.lowering.linalg.bodies import Elements, Tensor
from itc_mlir.lowering.linalg.builder import (
    TensorBuilder,
    lowering,
    signless_array,
    signless_tensor,
)


def concatenate(b: TensorBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    joined, start = b.empty(shape, parts[0].dtype), 0
    for part in parts:
        joined = b.insert(part, joined, with_extent((0,) * len(shape), axis, start))
        start += part.shape[axis]
    return joined


@lowering.register
def _parameter(op: itc.ParameterOp, b: TensorBuilder) -> Tensor:
    weight, dtype = op.weight.data, dtype_of(op.result)
    array = None if weight.array is None else signless_array(weight.array)
    if array is not None:
        array.flags.writeable = False
    parameter = itc.ParameterOp.create(
        result_types=[signless_tensor(shape_of(op.result), dtype)],
        properties={"weight": itc.WeightAttr(itc.Weight(weight.name, array))},
        attributes=op.attributes,
    )
    return Tensor(b.code.add(parameter), dtype)


@lowering.register
def _constant(op: itc.ConstantOp, b: TensorBuilder) -> Tensor:
    return b.constant(op.array)


@lowering.register
def _reshape(op: itc.ReshapeOp, b: TensorBuilder, x: Tensor) -> Tensor:
    return b.reshape(x, shape_of(op.result))


@lowering.register
def _broadcast(op: itc.BroadcastOp, b: TensorBuilder, x: Tensor) -> Elements:
    return Elements(shape_of(op.result), lambda body: body.read(x))


@lowering.register
def _transpose(op: itc.TransposeOp, b: TensorBuilder, x: Tensor) -> Elements:
    order = op.permutation.get_values()
    inverse = [order.index(axis) for axis in range(len(order))]
    return Elements(shape_of(op.result), lambda body: body.read(x, [body.axes[i] for i in inverse]))


@lowering.register
def _slice(op: itc.SliceOp, b: TensorBuilder, x: Tensor) -> Tensor:
    return b.slice(x, op.start.get_values(), shape_of(op.result), op.steps)


@lowering.register
def _concat(op: itc.ConcatOp, b: TensorBuilder, *parts: Tensor) -> Tensor:
    return concatenate(b, parts, op.axis.value.data)


@lowering.register
def _pad(op: itc.PadOp, b: TensorBuilder, x: Tensor, fill: Tensor) -> Tensor:
    shape = shape_of(op.result)
    if shape == x.shape:
        return x
    if fill.known is None:
        return b.insert(x, b.map(shape, lambda body: body.read(fill)), op.before)
    return b.insert(x, b.fill(shape, fill.known, x.dtype), op.before)
