"""The quantized ops that work on groups. The rest are elementwise."""

import numpy as np
from xdsl.dialects import math

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I8, I32, I64, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.linalg.elementwise import elementwise
from itc_mlir.lowering.scalar import Element, apply_elementwise
from itc_mlir.support.hadamard import hadamard

_MOST_I32_PRODUCTS = (2**31 - 1) // (255 * 255)


@lowering.register
def _scaled(op: itc.ScaledOp, b: TensorBuilder, x: Tensor, *parameters: Tensor) -> Lowered:
    if op.group is None or op.axis is None:
        return elementwise(op, b, x, *parameters)
    size, from_end = op.group.value.data, op.axis.value.data - len(x.shape)

    def of_group(body: Body, table: Tensor) -> Element:
        def position(axis: int) -> Element:
            if table.shape[axis] == 1:
                return body.constant(0, I64)
            return body.position(body.axes[axis]) / (size if axis == from_end else 1)

        return body.extract(table, [position(axis) for axis in range(-len(table.shape), 0)])

    def element(body: Body) -> Element:
        return apply_elementwise(body, op, [body.read(x), *(of_group(body, p) for p in parameters)])

    return Elements(x.shape, element)


@lowering.register
def _hadamard(op: itc.HadamardOp, b: TensorBuilder, x: Tensor, gain: Tensor) -> Tensor:
    shape, axis, size = op.split_shape, op.along, op.group.value.data
    groups, gains = b.reshape(x, shape), b.reshape(gain, shape[axis : axis + 2])
    signs = b.constant(hadamard(size))

    def term(body: Body) -> Element:
        at, (member,) = body.axes, body.taps
        feature = body.read(groups, [*at[: axis + 1], member, *at[axis + 2 :]])
        return (
            feature
            * body.read(gains, [at[axis], member])
            * body.read(signs, [at[axis + 1], member])
        )

    return b.reshape(b.reduce("sum", shape, (size,), term), x.shape)


@lowering.register
def _dynamic_quantize(
    op: itc.DynamicQuantizeOp, b: TensorBuilder, x: Tensor
) -> tuple[Tensor, Tensor]:
    shape, size, within = shape_of(op.scales), op.group.value.data, op.along + 1
    groups, smallest = b.reshape(x, op.split_shape), float(np.finfo(F32).smallest_normal)

    def magnitude(body: Body) -> Element:
        at = body.axes
        return body.read(groups, [*at[:within], *body.taps, *at[within:]]).apply(math.AbsFOp)

    peaks = b.reduce("max", shape, (size,), magnitude)
    scales = b.map(shape, lambda body: body.maximum(body.read(peaks) / 127, smallest))

    def quantized(body: Body) -> Element:
        scale = body.read(scales, [*body.axes[:within], *body.axes[within + 1 :]])
        return body.round_to_grid(body.read(groups) / scale, body.constant(0, I8))

    return b.reshape(b.map(groups.shape, quantized), x.shape), scales


@lowering.register
def _grouped_linear(op: itc.GroupedLinearOp, b: TensorBuilder, *operands: Tensor) -> Tensor:
    x, input_scale, weight, weight_scale, weight_zero_point = operands
    shape, size = shape_of(op.result), op.group.value.data
    groups, wide = x.shape[-1] // size, I32 if size <= _MOST_I32_PRODUCTS else I64
    x, weight = (b.reshape(rows, (*rows.shape[:-1], groups, size)) for rows in (x, weight))

    def product(body: Body) -> Element:
        *row, column, group, tap = body.axes + body.taps
        centre = body.read(weight_zero_point, [column, group]).to(wide)
        left = body.read(x, [*row, group, tap]).to(wide) - op.zero_point.value.data
        return left * (body.read(weight, [column, group, tap]).to(wide) - centre)

    sums = b.reduce("sum", (*shape, groups), (size,), product)

    def scaled(body: Body) -> Element:
        *row, column, group = body.axes + body.taps
        scale = body.read(input_scale, [*row, group]) * body.read(weight_scale, [column, group])
        return body.read(sums, [*row, column, group]).to(F32) * scale

    return b.reduce("sum", shape, (groups,), scaled)
