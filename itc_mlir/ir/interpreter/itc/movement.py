"""Constants, and the ops that rearrange elements."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array, Shape, shape_of
from itc_mlir.ir.interpreter.execution import semantics


def pad(x: Array, before: Shape, after: Shape, fill: Array | float) -> Array:
    """Pad the trailing axes, as many as `before` has entries."""
    if not any(before + after):
        return x
    leading = x.ndim - len(before)
    space = x.shape[leading:]
    padded_space = map(sum, zip(before, space, after, strict=True))
    padded = np.full((*x.shape[:leading], *padded_space), fill, x.dtype)
    padded[..., *strided_slices(before, space, (1,) * len(space))] = x
    return padded


def strided_slices(starts: Shape, counts: Shape, steps: Shape) -> tuple[slice, ...]:
    return tuple(
        slice(start, start + count * step, step)
        for start, count, step in zip(starts, counts, steps, strict=True)
    )


@semantics.register
def _constant(op: itc.ParameterOp | itc.ConstantOp) -> Array:
    return op.array


@semantics.register
def _reshape(op: itc.ReshapeOp, x: Array) -> Array:
    return x.reshape(shape_of(op.result))


@semantics.register
def _broadcast(op: itc.BroadcastOp, x: Array) -> Array:
    return np.broadcast_to(x, shape_of(op.result))


@semantics.register
def _transpose(op: itc.TransposeOp, x: Array) -> Array:
    return x.transpose(op.permutation.get_values())


@semantics.register
def _slice(op: itc.SliceOp, x: Array) -> Array:
    return x[strided_slices(op.start.get_values(), shape_of(op.result), op.steps)]


@semantics.register
def _concat(op: itc.ConcatOp, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis.value.data)


@semantics.register
def _pad(op: itc.PadOp, x: Array, fill: Array) -> Array:
    return pad(x, op.before, op.after, fill)


@semantics.register
def _arange(op: itc.ArangeOp) -> Array:
    shape = shape_of(op.result)
    return np.arange(op.first, op.first + prod(shape), dtype=np.int64).reshape(shape)
