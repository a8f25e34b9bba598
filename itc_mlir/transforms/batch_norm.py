"""Removes batch norms, whose statistics are constant at inference."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc import AddOp, BatchNormOp, MulOp, constant_value
from itc_mlir.dialects.types import F64, Array, dtype_of, shape_of
from itc_mlir.transforms.channel_affine import (
    channel_axis,
    fold_affine,
    foldable_producer,
    why_not_foldable,
)
from itc_mlir.transforms.driver import Declined, apply_rules
from itc_mlir.transforms.values import derived, reshaped


@dataclass(frozen=True)
class FoldBatchNorm(ModulePass):
    """Fold each batch norm into the weights of the convolution or linear before it.

    A weight that another op shares is copied, and a result with a second reader is left alone.
    """

    name = "fold-batch-norm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [fold_batch_norm])


def fold_batch_norm(op: BatchNormOp) -> SSAValue:
    producer = foldable_producer(op.input)
    if producer is None:
        reason = why_not_foldable(op.input)
    elif channel_axis(producer) != 1:
        reason = "it does not normalize the linear's features"
    elif (statistics := _statistics(op)) is None:
        reason = "its statistics are not known"
    elif (affine := _scale_and_shift(op, statistics)) and (x := fold_affine(producer, *affine)):
        return x
    else:
        reason = "the weights would not be finite"
    raise Declined(f"is not folded into weights: {reason}")


def expand_batch_norm(op: BatchNormOp) -> SSAValue | None:
    """`batch_norm(x)` to `x * scale + shift`, which can be part of an epilogue.

    Statistics that are not known may not be finite, and then the mean has to be subtracted first.
    """
    dtype, rank = dtype_of(op.input), len(shape_of(op.input))
    shape = (shape_of(op.input)[1], *[1] * (rank - 2))
    if (statistics := _statistics(op)) is None:
        epsilon = itc.ConstantOp(np.array(op.epsilon.value.data, dtype)).result
        deviation = itc.SqrtOp(AddOp(op.variance, epsilon).result).result
        gain = itc.DivOp(op.scale, deviation).result
        centred = itc.SubOp(op.input, reshaped(op.mean, shape)).result
        return AddOp(MulOp(centred, reshaped(gain, shape)).result, reshaped(op.bias, shape)).result
    if (affine := _scale_and_shift(op, statistics)) is None:
        return None
    scale, shift = (array.astype(dtype).reshape(shape) for array in affine)
    scaled = MulOp(op.input, derived(scale, op.scale, "scale")).result
    return AddOp(scaled, derived(shift, op.bias, "shift")).result


def _statistics(op: BatchNormOp) -> list[Array] | None:
    known = [array for value in op.operands[1:] if (array := constant_value(value)) is not None]
    return known if len(known) == 4 else None


def _scale_and_shift(op: BatchNormOp, known: list[Array]) -> tuple[Array, Array] | None:
    mean, variance, gain, bias = (array.astype(F64) for array in known)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + op.epsilon.value.data)
        shift = bias - mean * scale
        fits = np.isfinite(np.stack([scale, shift]).astype(dtype_of(op.input))).all()
    return (scale, shift) if fits else None
