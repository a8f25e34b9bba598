"""The tensor ops that make, reshape and slice whole tensors."""

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.linalg import ops as linalg

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Array, Shape, dtype_of, shape_of
from itc_mlir.errors import UnsupportedError
from itc_mlir.interpreter.execution import check, semantics
from itc_mlir.interpreter.itc.movement import strided_slices


@semantics.register
def _empty(op: tensor.EmptyOp, *sizes: Array) -> Array:
    if sizes:
        raise UnsupportedError(f"{describe(op)} has no static shape")
    return np.broadcast_to(np.zeros((), dtype_of(op.tensor)), shape_of(op.tensor))


@semantics.register
def _fill(op: linalg.FillOp, element: Array, target: Array) -> Array:
    return np.broadcast_to(element.astype(target.dtype), target.shape)


@semantics.register
def _reshape(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp, x: Array, *sizes: Array) -> Array:
    return x.reshape(shape_of(op.result))


@semantics.register
def _extract_slice(op: tensor.ExtractSliceOp, x: Array, *dynamic: Array) -> Array:
    return x[_region(op, x.shape)].reshape(shape_of(op.result))


@semantics.register
def _insert_slice(op: tensor.InsertSliceOp, part: Array, target: Array, *dynamic: Array) -> Array:
    result = target.copy()
    result[_region(op, target.shape)] = part.reshape(op.static_sizes.get_values())
    return result


def _region(op: tensor.ExtractSliceOp | tensor.InsertSliceOp, shape: Shape) -> tuple[slice, ...]:
    if op.offsets or op.sizes or op.strides:
        raise UnsupportedError(f"the interpreter cannot run {describe(op)} with dynamic bounds")
    starts, counts, steps = (
        column.get_values() for column in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    for start, count, step, extent in zip(starts, counts, steps, shape, strict=True):
        inside = start >= 0 and step > 0 and start + (count - 1) * step < extent
        check(inside, op, "the slice leaves the tensor")
    return strided_slices(starts, counts, steps)
