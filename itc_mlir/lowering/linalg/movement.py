"""Constants, and the ops that rearrange elements."""

from collections.abc import Sequence

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import I64, Shape, dtype_of, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import (
    TensorBuilder,
    lowering,
    signless_array,
    signless_tensor,
)
from itc_mlir.lowering.scalar import Element
from itc_mlir.lowering.scalar.builder import Number
from itc_mlir.support.sizes import is_fixed, may_be_empty


def concatenate(b: TensorBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    joined, start = b.empty(shape, parts[0].dtype), 0
    for part in parts:
        joined = b.insert(part, joined, with_extent((0,) * len(shape), axis, start))
        start += part.shape[axis]
    return joined


def pad(b: TensorBuilder, x: Tensor, shape: Shape, before: Shape, fill: Tensor | Number) -> Tensor:
    if shape == x.shape:
        return x

    # In a `tensor.pad`, an axis is static only if its extent and both of its widths are.
    is_plain = all(
        is_fixed(n) == is_fixed(low, size, n)
        for n, low, size in zip(shape, before, x.shape, strict=True)
    )
    if b.portable and is_plain and 0 not in x.shape and not may_be_empty(*x.shape):
        if isinstance(fill, Tensor):
            return b.pad(x, shape, before, b.code.extract(fill, []))
        return b.pad(x, shape, before, b.code.constant(fill, x.dtype))
    if isinstance(fill, Tensor):
        filled = b.map(shape, lambda body: body.read(fill))
    else:
        filled = b.fill(shape, fill, x.dtype)
    return b.insert(x, filled, before)


@lowering.register
def _parameter(op: itc.ParameterOp, b: TensorBuilder) -> Tensor:
    weight, dtype = op.weight.data, dtype_of(op.result)
    array = None if weight.array is None else signless_array(weight.array)
    if array is not None:
        array.flags.writeable = False
    type_ = signless_tensor(shape_of(op.result), dtype)
    parameter = itc.parameter_of_type(itc.Weight(weight.name, array), type_)
    parameter.attributes |= op.attributes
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
    return pad(b, x, shape_of(op.result), op.before, fill if fill.known is None else fill.known)


@lowering.register
def _arange(op: itc.ArangeOp, b: TensorBuilder) -> Elements:
    def element(body: Body) -> Element:
        return body.position(body.axes[0]) + op.first if body.axes else body.constant(op.first, I64)

    return Elements(shape_of(op.result), element)
