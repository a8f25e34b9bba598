"""Removes batch norms, whose statistics are constant at inference."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects.itc import AddOp, BatchNormOp, MulOp, constant_value
from itc_mlir.dialects.types import F64, Array, dtype_of, shape_of
from itc_mlir.transforms.channel_affine import channel_axis, fold_affine, foldable_producer
from itc_mlir.transforms.driver import apply_rules
from itc_mlir.transforms.values import derived


@dataclass(frozen=True)
class FoldBatchNorm(ModulePass):
    """Fold each batch norm into the weights of the convolution or linear before it.

    A weight that another op shares is copied, and a result with a second reader is left alone.
    """

    name = "fold-batch-norm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [fold_batch_norm])


def fold_batch_norm(op: BatchNormOp) -> SSAValue | None:
    producer = foldable_producer(op.input)
    if producer is None or channel_axis(producer) != 1:
        return None
    affine = _scale_and_shift(op)
    return fold_affine(producer, *affine) if affine else None


def expand_batch_norm(op: BatchNormOp) -> SSAValue | None:
    """`batch_norm(x)` to `x * scale + shift`, which can be part of an epilogue."""
    if (affine := _scale_and_shift(op)) is None:
        return None
    shape = (shape_of(op.input)[1], *[1] * (len(shape_of(op.input)) - 2))
    scale, shift = (array.astype(dtype_of(op.input)).reshape(shape) for array in affine)
    scaled = MulOp(op.input, derived(scale, op.scale, "scale")).result
    return AddOp(scaled, derived(shift, op.bias, "shift")).result


def _scale_and_shift(op: BatchNormOp) -> tuple[Array, Array] | None:
    known = [array for value in op.operands[1:] if (array := constant_value(value)) is not None]
    if len(known) < 4:
        return None
    mean, variance, gain, bias = (array.astype(F64) for array in known)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + op.epsilon.value.data)
        shift = bias - mean * scale
        fits = np.isfinite(np.stack([scale, shift]).astype(dtype_of(op.input))).all()
    return (scale, shift) if fits else None
