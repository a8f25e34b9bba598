"""Quantized ops. Most become float ops between dequantize and quantize, as ITC's own presets do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, I32, U8, Array, integer_range
from itc_mlir.importers.graph import maths, products
from itc_mlir.importers.graph.movement import padded
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.converters import (
    elementwise,
    layers,
    movement,
    reductions,
    windows,
)
from itc_mlir.importers.onnx.registry import MICROSOFT, Node, converts, dtype_for
from itc_mlir.importers.onnx.shapes import axis_within
from itc_mlir.transforms.quantization.integers import integer_sums

_MICROSOFT = f"{MICROSOFT}."
_Ints = Sequence[int]


def _spread(x: Value, entries: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, in a shape that broadcasts as ITC's ops want."""
    if block_size or entries.rank > 1:
        return entries
    return (
        entries.reshape(())
        if entries.size == 1
        else entries.along(axis_within(x.rank, axis), x.rank)
    )


def _scaled(
    op: type[itc.ScaledOp], x: Value, scale: Value, zero: Value, axis: int = 1, block_size: int = 0
) -> Value:
    scale, zero = (_spread(x, entries, axis, block_size) for entries in (scale, zero))
    groups = (block_size, axis_within(x.rank, axis)) if block_size else ()
    return x.apply(op, scale, zero, *groups)


@converts(f"QuantizeLinear {_MICROSOFT}QuantizeLinear")
def quantize(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    _saturate: int = 1,
) -> Value:
    zero = zero or node.builder.constant(0, dtype_for(output_dtype) if output_dtype else U8)
    return _scaled(itc.QuantizeOp, x.cast(F32), scale.cast(F32), zero, axis, block_size)


@converts(f"DequantizeLinear {_MICROSOFT}DequantizeLinear")
def dequantize(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    if x.dtype == I32 and not block_size:  # A bias, which then folds into a float constant.
        y = (x - _spread(x, zero, axis, 0) if zero else x).cast(F32) * _spread(x, scale, axis, 0)
    else:
        y = _scaled(itc.DequantizeOp, x, scale, zero or x.like(0), axis, block_size)
    return y.cast(dtype_for(output_dtype)) if output_dtype else y


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Value) -> list[Value]:
    low, high = (x.reduce(kind, range(x.rank)).reshape(()) for kind in ("min", "max"))
    low, high = low.minimum(0), high.maximum(0)
    scale = ((high - low) / 255).where(high.ne(low), 1)  # A NaN must reach the scale.
    zero = (-low / scale).apply(itc.RoundOp).minimum(255).cast(U8)
    return [x.apply(itc.QuantizeOp, scale, zero), scale, zero]


def _known_weight(weight: Value, zero: Value | None) -> tuple[Array, Array] | None:
    arrays: Any = [weight.builder.computed(x) for x in (weight, zero or weight.like(0))]
    return None if any(array is None for array in arrays) else (arrays[0], arrays[1].reshape(-1))


def _unsigned(x: Value, zero: Value | None) -> tuple[Value, Value]:
    """The zero point comes in the type of the sums."""
    offset = -integer_range(x.dtype)[0]
    shifted = (x.cast(I32) + offset).cast(U8) if offset else x
    return shifted, (zero or x.like(0)).cast(I32).reshape(()) + offset


def _exact_product(
    layer: Callable[[Value, Value], Value],
    x: Value,
    zero: Value,
    weight: tuple[Array, Array],
    groups: int,
    rank: int,
) -> Value:
    """The sum of `(x - zero) * (weight - its zero point)`. `rank` counts from the channel axis."""
    builder, (array, weight_zero) = x.builder, weight

    def product(part: Array) -> SSAValue:
        totals = builder.constant(part.reshape(len(part), -1).sum(1), I32).along(0, rank)
        return (layer(x, builder.constant(part)) - zero * totals).ssa

    return builder.adopt(integer_sums(product, array, weight_zero, groups, rank))


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a, b = layers.fitting(a, b)
    weight = _known_weight(b.transpose([1, 0]), b_zero) if b.rank == 2 else None
    if weight and (not a_zero or a_zero.size == 1):
        return _exact_product(
            lambda x, w: x.apply(itc.LinearOp, w), *_unsigned(a, a_zero), weight, 1, 1
        )
    a_zero = a_zero and _spread(a, a_zero, -2, 0)
    return products.matmul(a.cast(I32) - (a_zero or 0), b.cast(I32) - (b_zero or 0))


@converts("ConvInteger")
def conv_integer(
    node: Node,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
    _kernel_shape: _Ints = (),
) -> Value:
    window, (x, zero) = (
        windows.conv_window(x, w, auto_pad, strides, dilations, pads),
        _unsigned(x, x_zero),
    )
    x = padded(x, (0, 0, *window.pad_before), (0, 0, *window.pad_after), zero)
    window = windows.conv_window(x, w, strides=strides, dilations=dilations)

    def layer(x: Value, weight: Value) -> Value:
        return windows.convolved(x, weight, None, window, group)

    if weight := _known_weight(w, w_zero):
        return _exact_product(layer, x, zero, weight, group, x.rank - 1)
    return layer(
        x.cast(F64) - zero, w.cast(F64) - (_spread(w, w_zero, 0, 0) if w_zero else 0)
    ).cast(I32)


def _floats(node: Node, operands: Sequence[Any], axis: int = 1) -> Value:
    return dequantize(node, *operands, axis=axis)


def _like(node: Node, y: Value, source: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantize(node, y, scale, zero or source.like(0))


def _bias(sums: Value, input_scale: Value, weight_scale: Value) -> Value:
    return sums.cast(F32) * (input_scale.reshape(()) * weight_scale.flatten())


@converts("QLinearConv")
def qlinear_conv(
    node: Node,
    *inputs: Value,
    group: int,
    auto_pad: str,
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
    _kernel_shape: _Ints = (),
) -> Value:
    x, weight = _floats(node, inputs[:3]), _floats(node, inputs[3:6], 0)
    bias = _bias(inputs[8], inputs[1], inputs[4]) if inputs[8:] else None
    window = windows.conv_window(x, weight, auto_pad, strides, dilations, pads)
    return quantize(node, windows.convolved(x, weight, bias, window, group), *inputs[6:8])


@converts("QLinearMatMul")
def qlinear_matmul(node: Node, *inputs: Value) -> Value:
    product = layers.matmul(node, _floats(node, inputs[:3], -2), _floats(node, inputs[3:6], -1))
    return quantize(node, product, *inputs[6:], axis=-2)


@converts(f"{_MICROSOFT}QGemm")
def qgemm(node: Node, *inputs: Any, alpha: float = 1, transa: int = 0, transb: int = 0) -> Value:
    a, b = _floats(node, inputs[:3]), _floats(node, inputs[3:6], 1 - transb)
    bias = _bias(inputs[6], inputs[1], inputs[4]) if any(inputs[6:7]) else None
    y = layers.gemm(node, a, b, bias, alpha=alpha, beta=alpha, transa=transa, transb=transb)
    return _like(node, y, inputs[0], *inputs[7:]) if inputs[7:] else y


@converts(f"{_MICROSOFT}QLinearAdd {_MICROSOFT}QLinearMul")
def qlinear_binary(node: Node, *inputs: Value) -> Value:
    y = elementwise.combine(_plain(node), _floats(node, inputs[:3]), _floats(node, inputs[3:6]))
    return _like(node, y, inputs[0], *inputs[6:])


def _plain(node: Node) -> Node:
    return replace(node, op=node.op.removeprefix("QLinear"))


@converts(f"{_MICROSOFT}QLinearConcat")
def qlinear_concat(node: Node, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = (_floats(node, inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return quantize(node, movement.concatenate(node, *parts, axis=axis), scale, zero)


@converts(f"{_MICROSOFT}QLinearSigmoid {_MICROSOFT}QLinearLeakyRelu")
def qlinear_activation(node: Node, *inputs: Value, alpha: float = 0.01) -> Value:
    x = _floats(node, inputs[:3])
    y = x.apply(itc.SigmoidOp) if "Sigmoid" in node.op else maths.leaky_relu(x, alpha)
    return _like(node, y, inputs[0], *inputs[3:])


@converts(f"{_MICROSOFT}QLinearSoftmax")
def qlinear_softmax(node: Node, *inputs: Value, opset: int, axis: int = -1) -> Value:
    y = reductions.softmax(replace(_plain(node), opset=opset), _floats(node, inputs[:3]), axis=axis)
    return _like(node, y, inputs[0], *inputs[3:])


@converts(f"{_MICROSOFT}QLinearAveragePool {_MICROSOFT}QLinearGlobalAveragePool")
def qlinear_pool(
    node: Node,
    *inputs: Value,
    channels_last: int = 0,
    kernel_shape: _Ints = (),
    auto_pad: str = "NOTSET",
    strides: _Ints = (),
    pads: _Ints = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    refuse_if(channels_last, "its channels come last")
    x, options = (
        _floats(node, inputs[:3]),
        {
            "strides": strides,
            "pads": pads,
            "ceil_mode": ceil_mode,
            "count_include_pad": count_include_pad,
        },
    )
    if kernel_shape:
        (y,) = windows.pool(
            _plain(node), x, kernel_shape=kernel_shape, auto_pad=auto_pad, **options
        )
    else:
        y = windows.global_pool(_plain(node), x)
    return _like(node, y, inputs[0], *inputs[3:])
