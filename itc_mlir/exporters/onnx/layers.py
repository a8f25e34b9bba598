"""Convolutions, linears, pools and norms."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F64, FLOATS, I64, DType, Shape, dtype_of, shape_of
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate
from itc_mlir.exporters.onnx.movement import reduce
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import NeedsFixedSize, is_fixed, symbols_in


@translate.register
def _conv(op: itc.ConvOp, b: OnnxBuilder, *given: Tensor) -> Tensor:
    pads, operands = op.window.pad_before + op.window.pad_after, _widened(op, b, given)
    return b("Conv", *operands, group=op.groups.value.data, pads=pads, **_sliding(op.window))


@translate.register
def _linear(op: itc.LinearOp, b: OnnxBuilder, *operands: Tensor) -> Tensor:
    return b("Gemm", *_widened(op, b, operands), transB=1)


def _widened(op: itc.WeightedOp, b: OnnxBuilder, operands: Sequence[Tensor]) -> list[Tensor]:
    dtype, pairs = dtype_of(op.result), zip(operands, op.operands, strict=True)
    return [x if dtype_of(value) == dtype else b.cast(x, dtype) for x, value in pairs]


@translate.register
def _max_pool(op: itc.MaxPoolOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    window, pads, dtype = op.window, _pads(op), dtype_of(op.result)
    if dtype == I64:
        raise UnsupportedError(f"{describe(op)}: ONNX cannot pool int64")
    working = dtype if dtype in FLOATS else F64
    x = x if dtype == working else b.cast(x, working)
    if _is_padded_widely(window, pads):
        x, pads = _padded(b, x, pads, -inf, working), (0,) * len(pads)
    pooled = b("MaxPool", x, pads=pads, **_sliding(window))
    return pooled if dtype == working else b.cast(pooled, dtype)


@translate.register
def _avg_pool(op: itc.AvgPoolOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    window, pads, dtype = op.window, _pads(op), dtype_of(op.result)
    if op.dilation is not None:
        b.require_opset(19, "dilated average pooling")
    counts_all = op.count_padding is not None or op.divisor is not None
    if _is_padded_widely(window, pads):
        x, pads, counts_all = _padded(b, x, pads, 0, dtype), (0,) * len(pads), True
    pooled = b("AveragePool", x, pads=pads, count_include_pad=int(counts_all), **_sliding(window))
    if not counts_all or ((factors := prod(window.size) / op.divisors()) == 1).all():
        return pooled
    return b("Mul", pooled, b.constant(factors, dtype))


def _sliding(window: itc.Window) -> dict[str, Any]:
    dilations = {"dilations": window.dilation} if max(window.dilation) > 1 else {}
    return {"kernel_shape": window.size, "strides": window.stride, **dilations}


def _pads(op: itc.PoolOp) -> Shape:
    """The overhang of `ceil_mode` becomes padding, since runtimes disagree on that mode."""
    window = op.window
    after = window.reach_after(shape_of(op.input)[2:]) if window.ceil_mode else window.pad_after
    space, padded = shape_of(op.input)[2:], replace(window, pad_after=after, ceil_mode=False)
    if not is_fixed(*space) and padded.output_size(space) != shape_of(op.result)[2:]:
        raise NeedsFixedSize(symbols_in(*space))
    return window.pad_before + after


def _is_padded_widely(window: itc.Window, pads: Shape) -> bool:
    return any(pad >= size for pad, size in zip(pads, window.size * 2, strict=True))


def _padded(b: OnnxBuilder, x: Tensor, pads: Shape, fill: float, dtype: DType) -> Tensor:
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return b("Pad", x, b.constant((0, 0, *before, 0, 0, *after)), b.constant(fill, dtype))


@translate.register
def _adaptive_avg_pool(op: itc.AdaptiveAvgPoolOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """Along each axis in turn, a product with the matrix of the windows' weights."""
    shape = shape_of(op.input)
    next_axis_last = (0, 1, *range(3, len(shape)), 2)
    for axis in range(2, len(shape)):
        starts, ends = op.bounds(axis)
        positions = np.arange(shape[axis])[:, None]
        weights = ((positions >= starts) & (positions < ends)) / (ends - starts)
        rows = b("Transpose", x, perm=next_axis_last)
        x = b("MatMul", rows, b.constant(weights, dtype_of(op.result)))
    return x


@translate.register
def _batch_norm(op: itc.BatchNormOp, b: OnnxBuilder, x: Tensor, *vectors: Tensor) -> Tensor:
    mean, variance, scale, bias = vectors
    return b("BatchNormalization", x, scale, bias, mean, variance, epsilon=op.epsilon.value.data)


@translate.register
def _row_norm(op: itc.RowNormOp, b: OnnxBuilder, x: Tensor, *affine: Tensor) -> Tensor:
    """`affine` is the gain and the bias that follow the norm, where the node can take them."""
    dtype, epsilon, shape = dtype_of(op.result), op.epsilon.value.data, shape_of(op.input)
    is_layer_norm = isinstance(op, itc.LayerNormOp)
    # The nodes compute in float32, whatever they are given.
    if dtype != F64 and (is_layer_norm or b.opset >= 23):
        affine = affine or (b.constant(np.ones(shape[-1]), dtype, "gain"),)
        op_type = "LayerNormalization" if is_layer_norm else "RMSNormalization"
        return b(op_type, x, *affine, axis=-1, epsilon=epsilon)
    if is_layer_norm:
        x = b("Sub", x, reduce(b, "mean", x, (-1,)))
    variance = b("Add", reduce(b, "mean", b("Mul", x, x), (-1,)), b.constant(epsilon, dtype))
    x = b("Div", x, b("Sqrt", variance))
    for op_type, vector in zip(("Mul", "Add"), affine, strict=False):
        x = b(op_type, x, vector)
    return x


@translate.register
def _l2_norm(op: itc.L2NormOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    return b("LpNormalization", x, axis=-1, p=2)


@translate.register
def _softmax(op: itc.SoftmaxOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    return b("Softmax", x, axis=op.axis.value.data)
