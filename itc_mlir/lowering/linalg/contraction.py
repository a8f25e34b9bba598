"""Convolution, matrix products and attention."""

import math
from functools import reduce
from operator import and_

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import broadcast_shape, with_extent
from itc_mlir.dialects.structured import NAMES
from itc_mlir.dialects.types import BOOL, FLOATS, Shape, dtype_of, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.linalg.movement import concatenate
from itc_mlir.lowering.linalg.normalization import softmax
from itc_mlir.lowering.linalg.pooling import pad_for_window, window_subscripts
from itc_mlir.lowering.scalar import Element


def _product(op: itc.WeightedOp, x: Element, weight: Element) -> Element:
    wide = dtype_of(op.result)
    if x.dtype in FLOATS:
        return x.to(wide) * weight.to(wide)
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
    # A subscript cannot divide, so the groups get an axis of their own.
    if groups == 1:
        features, channels, layout = (depth,), (filters,), "conv_{}d_nc{}_fc{}"
    elif groups == filters and depth == 1:
        features, channels, layout = (), (filters,), "depthwise_conv_{}d_nc{}_c{}"
    else:
        features, channels, layout = (depth,), (groups, filters // groups), "conv_{}d_ngc{}_gfc{}"
        padded = b.reshape(padded, (shape[0], groups, depth, *padded.shape[2:]))
    weight = b.reshape(weight, channels + features + window.size)
    grouped, space = (shape[0], *channels, *shape[2:]), "dhw"[-len(window.size) :]
    name = layout.format(len(space), space, space)

    def term(body: Body) -> Element:
        sample, *channel = body.axes[: 1 + len(channels)]
        feature = [*channel[:-1], body.taps[0]] if features else channel
        element = body.read(padded, [sample, *feature, *window_subscripts(body, window)])
        return _product(op, element, body.read(weight, [*channel, *body.taps]))

    if name in NAMES and b.takes_named(padded, weight):
        steps = {"strides": window.stride, "dilations": window.dilation}
        sums = b.named(name, [padded, weight], grouped, 0, **steps)
    else:
        sums = b.reduce("sum", grouped, features + window.size, term)
    return _with_bias(b.reshape(sums, shape), bias, 1)


@lowering.register
def _linear(
    op: itc.LinearOp, b: TensorBuilder, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Lowered:
    def term(body: Body) -> Element:
        *row, column = body.axes
        element = body.read(x, [*row, *body.taps])
        return _product(op, element, body.read(weight, [column, *body.taps]))

    if not b.takes_named(x, weight):
        return _with_bias(b.reduce("sum", shape_of(op.result), x.shape[-1:], term), bias, -1)
    sums = _named_product(b, x, b.transpose(weight, (1, 0)), shape_of(op.result))
    return _with_bias(sums, bias, -1)


def _named_product(b: TensorBuilder, lhs: Tensor, rhs: Tensor, shape: Shape) -> Tensor:
    """`rhs` is one matrix, or has the batch axes of `lhs`."""
    batch = (math.prod(shape[:-2]),) if len(rhs.shape) > 2 else ()
    rows = shape[-2] if batch else math.prod(shape[:-1])
    left, right = (
        b.reshape(lhs, (*batch, rows, lhs.shape[-1])),
        b.reshape(rhs, batch + rhs.shape[-2:]),
    )
    name = "batch_matmul" if batch else "matmul"
    return b.reshape(b.named(name, [left, right], (*batch, rows, shape[-1])), shape)


def _multiply(b: TensorBuilder, lhs: Tensor, rhs: Tensor, transpose_rhs: bool = False) -> Tensor:
    def term(body: Body) -> Element:
        *batch, row, column, inner = body.axes + body.taps
        right = [column, inner] if transpose_rhs else [inner, column]
        return body.read(lhs, [*batch, row, inner]) * body.read(rhs, [*batch, *right])

    batch = broadcast_shape(lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, lhs.shape[-2], rhs.shape[-2 if transpose_rhs else -1])
    if not b.takes_named(lhs, rhs) or rhs.shape[:-2] not in ((), lhs.shape[:-2]):
        return b.reduce("sum", shape, lhs.shape[-1:], term)
    return _named_product(b, lhs, b.transpose(rhs, (0, 1, 3, 2)) if transpose_rhs else rhs, shape)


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
        visible = [body.read(mask)] if mask is not None and mask.dtype == BOOL else []
        if mask is not None and not visible:
            result += body.read(mask)
        if op.causal is not None:
            row, column = map(body.position, body.axes[2:])
            visible.append(column <= row)
        return body.select(reduce(and_, visible), result, -math.inf) if visible else result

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
