"""The tensor ops that make, reshape and slice whole tensors."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.dialects.linalg import ops as linalg

from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Array, Shape, dtype_of, shape_of
from itc_mlir.errors import UnsupportedError
from itc_mlir.interpreter.execution import check, semantics
from itc_mlir.interpreter.itc.movement import strided_slices


@semantics.register
def _empty(op: tensor.EmptyOp, *sizes: Array) -> Array:
    if min(shape_of(op.tensor), default=0) < 0:
        raise UnsupportedError(f"{describe(op)} has no static shape, and no #itc.dims")
    return np.broadcast_to(np.zeros((), dtype_of(op.tensor)), shape_of(op.tensor))


@semantics.register
def _fill(op: linalg.FillOp, element: Array, target: Array) -> Array:
    return np.broadcast_to(element.astype(target.dtype), target.shape)


@semantics.register
def _reshape(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp, x: Array, *sizes: Array) -> Array:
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
