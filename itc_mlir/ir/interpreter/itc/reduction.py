"""Reductions, running reductions and sorting."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, FLOATS, I64, Array
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.numerics import reduce

COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@semantics.register
def _reduce(op: itc.ReduceOp, x: Array) -> Array:
    axes = op.axes.get_values()
    if op.kind.data == "mean":
        return reduce(np.add, x, axes) / prod(x.shape[axis] for axis in axes)
    return reduce(COMBINERS[op.kind.data], x, axes)


@semantics.register
def _arg_reduce(op: itc.ArgReduceOp, x: Array) -> Array:
    find = np.argmax if op.kind.data == "max" else np.argmin
    return find(x, op.axis.value.data, keepdims=True).astype(I64)


@semantics.register
def _scan(op: itc.ScanOp, x: Array) -> Array:
    working = F64 if x.dtype in FLOATS else x.dtype  # As PyTorch does.
    return COMBINERS[op.kind.data].accumulate(x, op.axis.value.data, working).astype(x.dtype)


@semantics.register
def _sort(op: itc.SortOp, x: Array) -> tuple[Array, Array]:
    if op.descending is None:
        order = np.argsort(x, kind="stable")
    else:
        # Reversing before and after keeps equal values in their first order.
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    return np.take_along_axis(x, order, axis=-1), order.astype(I64)
