"""Sliding windows, and pooling over them."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from operator import and_, mul

from xdsl.ir.affine import AffineExpr

from itc_mlir.dialects import itc
from itc_mlir.dialects.structured import NAMES
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import MOST_SINGLE_PRECISION_TERMS, TensorBuilder, lowering
from itc_mlir.lowering.linalg.movement import pad
from itc_mlir.lowering.linalg.reduction import mean
from itc_mlir.lowering.scalar import Element, identity_of
from itc_mlir.lowering.scalar.builder import Number
from itc_mlir.support.sizes import Dim, highest, is_fixed


def pad_for_window(b: TensorBuilder, x: Tensor, window: itc.Window, fill: Number) -> Tensor:
    space = x.shape[2:]
    extents = zip(window.pad_before, space, window.reach_after(space), strict=True)
    shape = (*x.shape[:2], *map(sum, extents))
    return pad(b, x, shape, (0, 0, *window.pad_before), fill)


def window_subscripts(body: Body, window: itc.Window) -> list[AffineExpr]:
    """Where the last parallel and the last reduction loops point in the padded input's space."""
    rank = len(window.size)
    columns = body.axes[-rank:], window.stride, body.taps[-rank:], window.dilation
    return [
        position * stride + tap * dilation
        for position, stride, tap, dilation in zip(*columns, strict=True)
    ]


def _pooled(b: TensorBuilder, kind: str, x: Tensor, window: itc.Window, shape: Shape) -> Tensor:
    """The `sum` or `max` of each window."""
    padded = pad_for_window(b, x, window, start := identity_of(kind, x.dtype))
    name = f"pooling_nc{'dhw'[-len(window.size) :]}_{kind}"
    is_short = highest(prod(window.size)) <= MOST_SINGLE_PRECISION_TERMS
    if name in NAMES and b.takes_named(padded) and is_short:
        steps = {"strides": window.stride, "dilations": window.dilation}
        return b.named(name, [padded, b.empty(window.size, x.dtype)], shape, start, **steps)

    def element(body: Body) -> Element:
        return body.read(padded, [*body.axes[:2], *window_subscripts(body, window)])

    if kind == "sum":
        return b.sum(shape, window.size, element)
    return b.reduce(kind, shape, window.size, element)


@lowering.register
def _max_pool(op: itc.MaxPoolOp, b: TensorBuilder, x: Tensor) -> Tensor:
    return _pooled(b, "max", x, op.window, shape_of(op.result))


@lowering.register
def _avg_pool(op: itc.AvgPoolOp, b: TensorBuilder, x: Tensor) -> Elements:
    sums = _pooled(b, "sum", x, op.window, shape_of(op.result))
    divisors = op.divisors()
    if divisors.min() == divisors.max():
        return _averages(sums, x, lambda body: float(divisors.min()))
    table = b.constant(divisors)
    return _averages(sums, x, lambda body: body.read(table).to(sums.dtype))


@lowering.register
def _adaptive_avg_pool(op: itc.AdaptiveAvgPoolOp, b: TensorBuilder, x: Tensor) -> Elements:
    shape, space = shape_of(op.result), range(2, len(x.shape))
    sizes = tuple(_widest_window(op, axis) for axis in space)
    if is_fixed(*sizes) and all(x.shape[axis] % shape[axis] == 0 for axis in space):
        ones, zeros = (1,) * len(space), (0,) * len(space)
        sums = _pooled(b, "sum", x, itc.Window(sizes, sizes, ones, zeros, zeros), shape)
        return _averages(sums, x, lambda body: prod(sizes))
    if {*shape[2:]} == {1}:
        return mean(b, x, space)

    def bounds(body: Body) -> Sequence[tuple[Element, Element]]:
        scaled = [(body.position(body.axes[axis]) * x.shape[axis], axis) for axis in space]
        return [
            (start / shape[axis], (start + (x.shape[axis] + shape[axis] - 1)) / shape[axis])
            for start, axis in scaled
        ]

    def term(body: Body) -> Element:
        """Every window is walked as if it were the largest, and what lies beyond it adds zero."""
        positions, inside = list[Element](), list[Element]()
        for (start, end), tap in zip(bounds(body), body.taps, strict=True):
            position = start + body.position(tap)
            inside.append(position < end)
            positions.append(body.select(inside[-1], position, start))
        element = body.extract(x, [*map(body.index, body.axes[:2]), *positions])
        return body.select(reduce(and_, inside), element, 0)

    sums = b.sum(shape, sizes, term)
    return _averages(
        sums,
        x,
        lambda body: reduce(mul, (end - start for start, end in bounds(body))).to(sums.dtype),
    )


def _widest_window(op: itc.AdaptiveAvgPoolOp, axis: int) -> Dim:
    extent, count = shape_of(op.input)[axis], shape_of(op.result)[axis]
    if not is_fixed(extent, count):
        return extent // count if extent % count == 0 else extent // count + 2
    starts, ends = op.bounds(axis)
    return int((ends - starts).max())


def _averages(sums: Tensor, x: Tensor, count: Callable[[Body], Element | Number]) -> Elements:
    return Elements(sums.shape, lambda body: (body.read(sums) / count(body)).to(x.dtype))
