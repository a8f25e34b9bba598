"""Reads and writes at indices that are known only at run time."""

import numpy as np
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64, Array
from itc_mlir.ir.interpreter.execution import check, semantics
from itc_mlir.ir.interpreter.itc.reduction import COMBINERS


def checked_indices(op: Operation, indices: Array, bound: int, wrap: bool = False) -> Array:
    valid = (indices >= (-bound if wrap else 0)) & (indices < bound)
    if not valid.all():
        check(valid, op, f"index {indices[~valid][0]} is out of range for an axis of size {bound}")
    return np.where(indices < 0, indices.astype(I64) + bound, indices).astype(indices.dtype)


@semantics.register
def _check_index(op: itc.CheckIndexOp, indices: Array) -> Array:
    return checked_indices(op, indices, op.extent, op.wrap is not None)


@semantics.register
def _gather(op: itc.GatherOp, x: Array, indices: Array) -> Array:
    axis = op.axis.value.data
    return np.take(x, checked_indices(op, indices, x.shape[axis]), axis)


@semantics.register
def _scatter(op: itc.ScatterOp, x: Array, indices: Array, updates: Array) -> Array:
    rows, result = checked_indices(op, indices, len(x)), x.copy()
    if op.combine.data == "replace":
        # NumPy does not promise which of several writes to one row stays.
        distinct, last = np.unique(rows[::-1], return_index=True)
        result[distinct] = updates[::-1][last]
    else:
        COMBINERS[op.combine.data].at(result, rows, updates)
    return result
