"""Folds a scale and a shift per output channel into a convolution's or linear's weights."""

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import ConvOp, WeightedOp, constant_op, constant_value
from itc_mlir.dialects.types import FLOATS, HALVES, Array, dtype_of, shape_of
from itc_mlir.transforms.values import derived, made_by, parameter_name, source_name, with_operands


def foldable_producer(value: SSAValue) -> WeightedOp | None:
    """The float op with constant weights that gives `value`, if that has no second reader."""
    op = made_by(value, WeightedOp)
    return None if op is None or why_not_foldable(value) else op


def why_not_foldable(value: SSAValue) -> str | None:
    if (op := made_by(value, WeightedOp)) is None or dtype_of(value) not in FLOATS:
        return f"its input is {source_name(value)}, and not a float convolution or linear"
    if not value.has_one_use():
        return f"the result of {op.name} has a second reader"
    if any(constant_value(weight) is None for weight in op.operands[1:]):
        return f"the weights of {op.name} are not known"
    return None


def channel_axis(op: WeightedOp) -> int:
    return 1 if isinstance(op, ConvOp) else len(shape_of(op.result)) - 1


def fold_affine(op: WeightedOp, scale: Array | None, shift: Array | None) -> SSAValue | None:
    """`op * scale + shift` as one op, or None if its weights would be rounded or not finite."""
    weight, bias = constant_value(op.weight), constant_value(op.bias)
    assert weight is not None
    if scale is not None and weight.dtype in HALVES:
        return None
    with np.errstate(all="ignore"):
        if scale is not None:
            weight = weight * scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
            bias = None if bias is None else bias * scale
        if shift is not None:
            bias = shift if bias is None else bias + shift
        bias = None if bias is None else bias.astype(dtype_of(op.result))
    # Inside the sum, an infinite factor would meet zeros and terms of both signs.
    if not all(np.isfinite(array).all() for array in (weight, bias) if array is not None):
        return None
    operands = [op.input, op.weight if scale is None else derived(weight, op.weight, "scaled")]
    return with_operands(op, operands if bias is None else [*operands, _bias(op, bias)])


def _bias(op: WeightedOp, array: Array) -> SSAValue:
    name = parameter_name(op.weight)
    if parameter_name(op.bias) or name is None:
        return derived(array, op.bias, "shifted")
    return constant_op(array, name.partition(":")[0].removesuffix("weight") + "bias").result
