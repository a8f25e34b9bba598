"""Batch norm, and the ops that normalize along one axis."""

from math import inf

from xdsl.dialects import math

from itc_mlir.dialects import itc
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.linalg.reduction import mean, reduce_axes
from itc_mlir.lowering.scalar import Element


def softmax(b: TensorBuilder, x: Tensor, axis: int, zero_if_blind: bool = False) -> Elements:
    peak = reduce_axes(b, "max", x, [axis])
    powers = b.map(x.shape, lambda body: (body.read(x) - body.read(peak)).apply(math.ExpOp))
    total = reduce_axes(b, "sum", powers, [axis])

    def share(body: Body) -> Element:
        result = body.read(powers) / body.read(total).to(x.dtype)
        if zero_if_blind:
            return body.select(body.compare("eq", body.read(peak), -inf), 0, result)
        return result

    return Elements(x.shape, share)


@lowering.register
def _softmax(op: itc.SoftmaxOp, b: TensorBuilder, x: Tensor) -> Elements:
    return softmax(b, x, op.axis.value.data)


@lowering.register
def _batch_norm(op: itc.BatchNormOp, b: TensorBuilder, x: Tensor, *vectors: Tensor) -> Elements:
    centre, variance, scale, bias = vectors
    gain = b.map(scale.shape, lambda body: body.read(scale) / _deviation(op, body.read(variance)))

    def normalized(body: Body) -> Element:
        channel = body.axes[1:2]
        centred = body.read(x) - body.read(centre, channel)
        return centred * body.read(gain, channel) + body.read(bias, channel)

    return Elements(x.shape, normalized)


@lowering.register
def _row_norm(op: itc.RowNormOp, b: TensorBuilder, x: Tensor) -> Elements:
    last = [len(x.shape) - 1]
    centre = b.store(mean(b, x, last)) if isinstance(op, itc.LayerNormOp) else None

    def centred(body: Body, element: Element) -> Element:
        return element if centre is None else element - body.read(centre)

    def square(body: Body, element: Element) -> Element:
        distance = centred(body, element)
        return distance * distance

    variance = mean(b, x, last, square)
    gain = b.map(variance.shape, lambda body: 1 / _deviation(op, variance.at(body)))
    return Elements(x.shape, lambda body: centred(body, body.read(x)) * body.read(gain))


@lowering.register
def _l2_norm(op: itc.L2NormOp, b: TensorBuilder, x: Tensor) -> Elements:
    squares = reduce_axes(b, "sum", x, [len(x.shape) - 1], lambda body, element: element * element)

    def length(body: Body) -> Element:
        root = body.read(squares).apply(math.SqrtOp).to(x.dtype)
        return body.select(body.compare("eq", root, 0), 1, root)

    lengths = b.map(squares.shape, length)
    return Elements(x.shape, lambda body: body.read(x) / body.read(lengths))


def _deviation(op: itc.BatchNormOp | itc.RowNormOp, variance: Element) -> Element:
    return (variance + op.epsilon.value.data).apply(math.SqrtOp)
