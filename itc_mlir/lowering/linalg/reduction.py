"""Reductions."""

from collections.abc import Callable, Sequence
from math import prod

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import FLOATS
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.scalar import Element

Term = Callable[[Body, Element], Element]


def reduce_axes(
    b: TensorBuilder, kind: str, x: Tensor, axes: Sequence[int], term: Term = lambda body, x: x
) -> Tensor:
    """Combine `term(body, element)` over `axes`, which keep extent 1. A sum may come as `f64`."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    reduced = tuple(x.shape[axis] for axis in axes)

    def read(body: Body) -> Element:
        taps = dict(zip(axes, body.taps, strict=True))
        subscripts = [taps.get(axis, loop) for axis, loop in enumerate(body.axes)]
        return term(body, body.read(x, subscripts))

    return b.sum(shape, reduced, read) if kind == "sum" else b.reduce(kind, shape, reduced, read)


def mean(
    b: TensorBuilder, x: Tensor, axes: Sequence[int], term: Term = lambda body, x: x
) -> Elements:
    sums, count = reduce_axes(b, "sum", x, axes, term), prod(x.shape[axis] for axis in axes)
    return Elements(sums.shape, lambda body: (body.read(sums) / count).to(x.dtype))


@lowering.register
def _reduce(op: itc.ReduceOp, b: TensorBuilder, x: Tensor) -> Lowered:
    if op.kind.data == "mean":
        return mean(b, x, op.axes.get_values())
    result = reduce_axes(b, op.kind.data, x, op.axes.get_values())
    if result.dtype == x.dtype:
        return result
    return Elements(result.shape, lambda body: body.read(result).to(x.dtype))


@lowering.register
def _arg_reduce(op: itc.ArgReduceOp, b: TensorBuilder, x: Tensor) -> Tensor:
    """Two plain reductions, which vectorize: the extreme, then the lowest index that holds it."""
    axis = op.axis.value.data
    extreme = reduce_axes(b, op.kind.data, x, [axis])

    def candidate(body: Body, element: Element) -> Element:
        found = body.compare("eq", element, body.read(extreme))
        if x.dtype in FLOATS:
            found |= body.compare("ne", element, element)
        return body.select(found, body.position(body.taps[0]), x.shape[axis])

    return reduce_axes(b, "min", x, [axis], candidate)
