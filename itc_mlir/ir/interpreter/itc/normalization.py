"""Batch norm, and the ops that normalize along one axis."""

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, Array
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.numerics import reduce


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / reduce(np.add, powers, (axis,))


@semantics.register
def _softmax(op: itc.SoftmaxOp, x: Array) -> Array:
    return softmax(x, op.axis.value.data)


@semantics.register
def _batch_norm(op: itc.BatchNormOp, x: Array, *statistics: Array) -> Array:
    along_channels = (x.shape[1], *(1,) * (x.ndim - 2))
    mean, variance, scale, bias = (vector.reshape(along_channels) for vector in statistics)
    return (x - mean) * (scale / np.sqrt(variance + op.epsilon.value.data)) + bias


@semantics.register
def _row_norm(op: itc.RowNormOp, x: Array) -> Array:
    rows = x.astype(F64)
    if isinstance(op, itc.LayerNormOp):
        rows = rows - _row_mean(rows)
    return (rows / np.sqrt(_row_mean(rows * rows) + op.epsilon.value.data)).astype(x.dtype)


@semantics.register
def _l2_norm(op: itc.L2NormOp, x: Array) -> Array:
    length = np.linalg.norm(x.astype(F64), axis=-1, keepdims=True)
    return (x / np.where(length == 0, 1, length)).astype(x.dtype)


def _row_mean(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True) / x.shape[-1]
