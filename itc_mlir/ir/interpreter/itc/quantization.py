"""Conversion between floats and integers, and the product of group-quantized operands."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I8, I32, I64, Array, integer_range, shape_of
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.numerics import convert, multiply_matrices


def quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    """Round half to even and saturate, in the zero point's dtype. NaN gives the lowest value."""
    low, high = integer_range(zero_point.dtype)
    steps = np.rint(x / scale) + zero_point.astype(F32)
    return np.fmin(np.fmax(steps, low), high).astype(I32).astype(zero_point.dtype)


def dequantize(values: Array, scale: Array, zero_point: Array) -> Array:
    return (values.astype(F32) - zero_point.astype(F32)) * scale


def _per_element(op: itc.ScaledOp, entries: Array) -> Array:
    """Repeat each group's scale or zero point for the elements that it serves."""
    if op.group is None or op.axis is None:
        return entries
    shape = shape_of(op.input)
    from_end = op.axis.value.data - len(shape)
    if entries.ndim < -from_end or entries.shape[from_end] == 1:
        return entries
    return entries.take(np.arange(shape[from_end]) // op.group.value.data, from_end)


@semantics.register
def _scaled(op: itc.ScaledOp, x: Array, scale: Array, zero_point: Array) -> Array:
    function = quantize if isinstance(op, itc.QuantizeOp) else dequantize
    return function(x, _per_element(op, scale), _per_element(op, zero_point))


@semantics.register
def _hadamard(op: itc.HadamardOp, x: Array, gain: Array) -> Array:
    """Sums and differences in the kernel's order, so that both round alike."""
    size = op.group.value.data
    members = (np.moveaxis(x, op.along, -1) * gain).reshape(-1, size).T.copy()
    for bit in range(size.bit_length() - 1):
        low, high = members.reshape(size >> bit + 1, 2, members.shape[1] << bit).swapaxes(0, 1)
        low[:], high[:] = low + high, low - high
    return np.moveaxis(members.T.reshape(np.moveaxis(x, op.along, -1).shape), -1, op.along)


@semantics.register
def _dynamic_quantize(op: itc.DynamicQuantizeOp, x: Array) -> tuple[Array, Array]:
    groups, within = x.reshape(op.split_shape), op.along + 1
    scales = np.maximum(np.abs(groups).max(within, keepdims=True) / 127, np.finfo(F32).tiny)
    return quantize(groups, scales, np.zeros((), I8)).reshape(x.shape), scales.squeeze(within)


@semantics.register
def _grouped_linear(
    op: itc.GroupedLinearOp,
    x: Array,
    input_scale: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero_point: Array,
) -> Array:
    size, (*leading, features) = op.group.value.data, x.shape
    rows, groups = prod(leading), features // size
    x = x.reshape(rows, groups, size).astype(I32) - op.zero_point.value.data
    weight = weight.reshape(len(weight), groups, size)
    input_scale = np.broadcast_to(input_scale, (*leading, groups)).reshape(rows, groups)
    weight_scale = np.broadcast_to(weight_scale, weight.shape[:2])
    weight_zero_point = np.broadcast_to(convert(weight_zero_point, I32), weight.shape[:2])
    total = np.zeros((rows, len(weight)), F32)
    for group in range(groups):
        centred = convert(weight[:, group], I32) - weight_zero_point[:, group, None]
        sums = multiply_matrices(x[:, group], centred.T, I64)
        total += sums.astype(F32) * (input_scale[:, group, None] * weight_scale[:, group])
    return total.reshape(shape_of(op.result))
