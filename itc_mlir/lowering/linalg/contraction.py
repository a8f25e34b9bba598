"""Convolution, matrix products and attention."""

import math

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import broadcast_shape, with_extent
from itc_mlir.dialects.types import BOOL, FLOATS, dtype_of, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.linalg.movement import concatenate
from itc_mlir.lowering.linalg.normalization import softmax
from itc_mlir.lowering.linalg.pooling import pad_for_window, window_subscripts
from itc_mlir.lowering.scalar import Element


def _product(op: itc.WeightedOp, x: Element, weight: Element) -> Element:
    if x.dtype in FLOATS:
        return x * weight
    wide = dtype_of(op.result)
    return (x.to(wide) - op.zero_point.value.data) * weight.to(wide)


def _with_bias(sums: Tensor, bias: Tensor | None, axis: int) -> Lowered:
    if bias is None:
        return sums
    return Elements(sums.shape, lambda body: body.read(sums) + body.read(bias, [body.axes[axis]]))


@lowering.register
def _conv(
    op: itc.ConvOp, b: TensorBuilder, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Lowered:
    window, groups, shape = op.window, op.groups.value.data, shape_of(op.result)
    filters, depth = weight.shape[:2]
    padded = pad_for_window(b, x, window, op.zero_point.value.data)
    # A subscript cannot divide, so a group needs its own loop unless it has a single filter.
    split = groups not in (1, filters)
    channels = (groups, filters // groups) if split else (filters,)
    weight = b.reshape(weight, channels + weight.shape[1:])

    def term(body: Body) -> Element:
        sample, *channel = body.axes[: 1 + len(channels)]
        feature = body.taps[0] if groups == 1 else channel[0] * depth + body.taps[0]
        element = body.read(padded, [sample, feature, *window_subscripts(body, window)])
        return _product(op, element, body.read(weight, [*channel, *body.taps]))

    sums = b.reduce("sum", (shape[0], *channels, *shape[2:]), (depth, *window.size), term)
    return _with_bias(b.reshape(sums, shape), bias, 1)


@lowering.register
def _linear(
    op: itc.LinearOp, b: TensorBuilder, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Lowered:
    def term(body: Body) -> Element:
        *row, column = body.axes
        element = body.read(x, [*row, *body.taps])
        return _product(op, element, body.read(weight, [column, *body.taps]))

    return _with_bias(b.reduce("sum", shape_of(op.result), x.shape[-1:], term), bias, -1)


def _multiply(b: TensorBuilder, lhs: Tensor, rhs: Tensor, transpose_rhs: bool = False) -> Tensor:
    def term(body: Body) -> Element:
        *batch, row, column, inner = body.axes + body.taps
        right = [column, inner] if transpose_rhs else [inner, column]
        return body.read(lhs, [*batch, row, inner]) * body.read(rhs, [*batch, *right])

    batch = broadcast_shape(lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, lhs.shape[-2], rhs.shape[-2 if transpose_rhs else -1])
    return b.reduce("sum", shape, lhs.shape[-1:], term)


@lowering.register
def _matmul(op: itc.MatmulOp, b: TensorBuilder, lhs: Tensor, rhs: Tensor) -> Tensor:
    return _multiply(b, lhs, rhs)


def multiply_heads(b: TensorBuilder, rows: Tensor, matrices: Tensor, transpose: bool) -> Tensor:
    """The heads that share a key head become more rows of one matrix."""
    (batch, heads, queries, features), key_heads = rows.shape, matrices.shape[1]
    stacked = b.reshape(rows, (batch, key_heads, heads // key_heads * queries, features))
    products = _multiply(b, stacked, matrices, transpose)
    return b.reshape(products, (batch, heads, queries, products.shape[-1]))


@lowering.register
def _attention(
    op: itc.AttentionOp,
    b: TensorBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    products = multiply_heads(b, query, key, transpose=True)

    def score(body: Body) -> Element:
        result = body.read(products) * op.scale.value.data
        if mask is not None and mask.dtype == BOOL:
            result = body.select(body.read(mask), result, -math.inf)
        elif mask is not None:
            result += body.read(mask)
        if op.causal is None:
            return result
        row, column = map(body.position, body.axes[2:])
        return body.select(column <= row, result, -math.inf)

    weights = softmax(b, b.map(products.shape, score), 3, zero_if_blind=op.nan_if_blind is None)
    return multiply_heads(b, b.store(weights), value, transpose=False)


@lowering.register
def _rotary(op: itc.RotaryOp, b: TensorBuilder, x: Tensor, cos: Tensor, sin: Tensor) -> Elements:
    last, half = len(x.shape) - 1, x.shape[-1] // 2
    origin, steps, shape = (0,) * len(x.shape), (1,) * len(x.shape), (*x.shape[:-1], half)
    first, second = (b.slice(x, with_extent(origin, last, at), shape, steps) for at in (0, half))
    turned = concatenate(b, [b.map(shape, lambda body: -body.read(second)), first], last)
    return Elements(
        x.shape, lambda body: body.read(x) * body.read(cos) + body.read(turned) * body.read(sin)
    )
