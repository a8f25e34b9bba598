"""ONNX Runtime's layers with quantized weights and float inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I4, I8, I32, U4, U8, Array
from itc_mlir.importers.graph import products
from itc_mlir.importers.graph.indexing import checked
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.converters import quantized, recurrent
from itc_mlir.importers.onnx.registry import MICROSOFT, Node, converts
from itc_mlir.importers.onnx.shapes import axis_within, with_shape

_INT8_INPUTS = 4
"""The `accuracy_level` with which a file allows its inputs to be rounded to 8 bits."""


@converts("MatMulIntegerToFloat", MICROSOFT)
def dequantized_product(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = quantized.matmul_integer(node, a, b, a_zero, b_zero).cast(F32) * (a_scale * b_scale)
    return y + bias if bias else y


@converts("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_product(
    node: Node,
    a: Value,
    b: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, own_scale, own_zero = quantized.dynamic_quantize(node, a)
    return dequantized_product(node, codes, b, own_scale, scale, own_zero, zero, bias)


@converts("DynamicQuantizeLSTM", MICROSOFT)
def dynamic_lstm(
    node: Node,
    x: Value,
    *inputs: Any,
    direction: str = "forward",
    activations: Any = (),
    input_forget: int = 0,
    _hidden_size: int = 0,
) -> list[Value]:
    """The recurrent kernel takes floats, so the weights are widened and the inputs not rounded."""
    refuse_if(input_forget, "it couples its input and forget gates")
    node.session.runtime_rounds = True

    def floats(weight: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (y.reshape([y.shape[0], y.size // y.shape[0], 1]) for y in (scale, zero))
        return (weight.move_axis(1, 2).cast(F32) - zero) * scale

    weights = floats(inputs[0], *inputs[7:9]), floats(inputs[1], *inputs[9:11])
    return recurrent.recurrent(
        replace(node, op="LSTM"),
        x,
        *weights,
        *inputs[2:7],
        direction=direction,
        activations=activations,
    )


def _known(x: Value, role: str) -> Array:
    array = x.builder.computed(x)
    refuse_if(array is None, f"its {role} must be known at compile time")
    return np.asarray(array)


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, from the lowest bits of each byte."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=U8) & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)


@converts("MatMulNBits", MICROSOFT)
def product_of_few_bits(
    node: Node,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    block_numbers: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    refuse_if(bits not in (2, 4, 8), f"its weights have {bits} bits")
    builder, blocks, dtype = node.builder, -(-k // block_size), U8 if bits == 8 else U4
    if block_numbers:
        is_in_order = np.array_equal(_known(block_numbers, "order")[:k], np.arange(k) // block_size)
        refuse_if(not is_in_order, "its blocks are not made of neighbouring features")
    weight = _unpacked(_known(packed, "weight").reshape(n, -1), bits)
    zero = np.array(1 << bits - 1) if zeros is None else _known(zeros, "zero point").reshape(n, -1)
    zero = _unpacked(zero, bits)[:, :blocks] if zeros and not zeros.is_float else zero
    x, scales = (
        with_shape(x, (*x.shape[:-1], k)).pad(-1, 0, -k % block_size),
        scales.reshape([n, blocks]),
    )
    whole = np.rint(zero).clip(0, (1 << bits) - 1).astype(U8)
    integers = builder.constant(weight.view(dtype))
    matrix = integers.apply(itc.DequantizeOp, scales, builder.constant(whole, dtype), block_size, 1)
    # The kernel multiplies bytes. A second product of what rounding left gives about 16 bits.
    rounded, rest = _rounded(x, block_size)
    y = rounded.apply(itc.LinearOp, matrix, bias)
    if accuracy_level == _INT8_INPUTS:
        node.session.runtime_rounds = True
    else:
        y = y + _rounded(rest, block_size)[0].apply(itc.LinearOp, matrix)
    if (whole != zero).any():
        sums = x.reshape([*x.shape[:-1], blocks, block_size]).reduce("sum", [-1])
        y = y + products.linear(sums.reshape(sums.shape[:-1]), scales * (whole - zero), None)
    return y


def _rounded(x: Value, size: int) -> tuple[Value, Value]:
    """`x` in 8 bits with a range for each block, and what that leaves over."""
    codes = x.apply(itc.DynamicQuantizeOp, size)
    op: Any = codes.ssa.owner
    steps, shape = Value(x.builder, op.scales), op.split_shape
    rest = x.reshape(shape) - codes.reshape(shape).cast(F32) * steps.reshape([*steps.shape, 1])
    zero = x.builder.constant(0, I8)
    return codes.apply(itc.DequantizeOp, steps, zero, size, x.rank - 1), rest.reshape(x.shape)


@converts("GatherBlockQuantized", MICROSOFT)
def gather_quantized(
    node: Node,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """The table stays packed, and only the rows that are read are widened."""
    along, blocked = (axis_within(table.rank, axis) for axis in (gather_axis, quantize_axis))
    refuse_if(along == blocked, "it gathers along the axis of its blocks")
    codes, offset = _known(table, "table"), 8 * (table.dtype == I4)
    zero = (
        _known(zeros, "zero point")
        if zeros
        else np.array(0 if table.dtype != U8 else 1 << bits - 1)
    )
    if table.dtype == U8:
        codes = _unpacked(codes, bits)
        zero = _unpacked(zero, bits)[..., : scales.shape[-1]] if zeros else zero
    codes = np.moveaxis((codes.astype(I8) + offset).view(U8), blocked, -1)
    each, length = 8 // bits if table.dtype == U8 else 2, codes.shape[-1]
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -length % block_size)])
    factors = (1 << np.arange(0, 8, 8 // each)).astype(U8)
    packed = (codes.reshape(*codes.shape[:-1], -1, each) * factors).sum(-1, U8)
    rows, at = checked(indices, table.shape[along], wrap=True), along - (along > blocked)
    read = node.builder.constant(packed).gather(rows, at)
    fields = (read.reshape([*read.shape, 1]) / factors) & (1 << 8 // each) - 1
    fields = (
        fields.reshape([*read.shape[:-1], scales.shape[blocked], block_size]).cast(I32).cast(F32)
    )
    zero = scales.like(zero.astype(I32) + offset)
    scale, zero = (
        y.move_axis(blocked, -1).gather(rows, at) if y.rank else y for y in (scales, zero)
    )
    y = (fields - zero.reshape([*zero.shape, 1])) * scale.reshape([*scale.shape, 1])
    y = y.reshape([*y.shape[:-2], codes.shape[-1]]).narrow(-1, 0, length)
    return y.move_axis(-1, blocked if blocked < along else blocked + indices.rank - 1)
