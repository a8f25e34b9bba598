"""The tensor ops that make, reshape and slice whole tensors."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.dialects.linalg import ops as linalg

from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.structured import SoftmaxOp
from itc_mlir.dialects.types import Array, Shape, dtype_of, shape_of
from itc_mlir.dialects.varying import UNEQUAL_SIZES
from itc_mlir.ir.interpreter.execution import check, semantics, values_read
from itc_mlir.ir.interpreter.itc.movement import strided_slices


@semantics.register
def _empty(op: tensor.EmptyOp, *sizes: Array) -> Array:
    return np.broadcast_to(np.zeros((), dtype_of(op.tensor)), shape_of(op.tensor))


@semantics.register
def _from_elements(op: tensor.FromElementsOp, *elements: Array) -> Array:
    return np.array(elements, dtype_of(op.result)).reshape(shape_of(op.result))


@semantics.register
def _concat(op: tensor.ConcatOp, *parts: Array) -> Array:
    return np.concatenate(parts, op.dim.value.data)


@semantics.register
def _cast(op: tensor.CastOp, x: Array) -> Array:
    check(x.shape == shape_of(op.dest), op, UNEQUAL_SIZES)
    return x


@semantics.register
def _pad(op: tensor.PadOp, *inputs: Array) -> Array:
    outside = dict(zip(values_read(op), inputs, strict=True))
    x, given = outside[op.source], (int(outside[width]) for width in op.operands[1:])
    before, after = (
        [next(given) if n == DYNAMIC_INDEX else n for n in row.get_values()]
        for row in (op.static_low, op.static_high)
    )
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    check(min(before + after, default=0) >= 0, op, "the padding is negative")
    check(shape == shape_of(op.result), op, f"the padded shape is {[*shape]}")
    *_, terminator = op.region.ops
    result = np.array(np.broadcast_to(outside[terminator.operands[0]], shape))
    result[strided_slices(tuple(before), x.shape, (1,) * x.ndim)] = x
    return result


@semantics.register
def _softmax(op: SoftmaxOp, x: Array, target: Array) -> Array:
    axis = op.dimension.value.data
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(axis, np.float64, keepdims=True)).astype(x.dtype)


@semantics.register
def _fill(op: linalg.FillOp, element: Array, target: Array) -> Array:
    return np.broadcast_to(element.astype(target.dtype), target.shape)


@semantics.register
def _reshape(
    op: tensor.CollapseShapeOp | tensor.ExpandShapeOp | tensor.ReshapeOp, x: Array, *sizes: Array
) -> Array:
    return x.reshape(shape_of(op.result))


@semantics.register
def _extract_slice(op: tensor.ExtractSliceOp, x: Array, *dynamic: Array) -> Array:
    return x[_region(op, x.shape, dynamic)].reshape(shape_of(op.result))


@semantics.register
def _insert_slice(op: tensor.InsertSliceOp, part: Array, target: Array, *dynamic: Array) -> Array:
    result = target.copy()
    region = _region(op, target.shape, dynamic)
    result[region] = part.reshape(result[region].shape)
    return result


def _region(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, shape: Shape, dynamic: Sequence[Array]
) -> tuple[slice, ...]:
    given = iter(dynamic)
    starts, counts, steps = (
        tuple(int(next(given)) if n == DYNAMIC_INDEX else n for n in column.get_values())
        for column in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    for start, count, step, extent in zip(starts, counts, steps, shape, strict=True):
        inside = start >= 0 and step > 0 and start + (count - 1) * step < extent
        check(inside or count == 0, op, "the slice leaves the tensor")
    return strided_slices(starts, counts, steps)


@semantics.register
def _extent(op: ExtentOp) -> Array:
    return np.asarray(op.dim, np.int64)
