"""Reads and writes at indices that are known only at run time."""

from functools import partial

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Code, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.linalg.movement import concatenate
from itc_mlir.lowering.linalg.scanning import scan_by_doubling
from itc_mlir.lowering.linalg.sorting import permuted, sorted_order
from itc_mlir.lowering.scalar import Element, checked_index, combine
from itc_mlir.lowering.scalar.functions import identity_of
from itc_mlir.support.sizes import is_fixed, may_be_empty


@lowering.register
def _gather(op: itc.GatherOp, b: TensorBuilder, x: Tensor, indices: Tensor) -> Elements:
    first = op.axis.value.data
    past = first + len(indices.shape)

    def element(body: Body) -> Element:
        index = checked_index(body, op, body.read(indices, body.axes[first:past]), x.shape[first])
        before, after = map(body.index, body.axes[:first]), map(body.index, body.axes[past:])
        return body.extract(x, [*before, index, *after])

    return Elements(shape_of(op.result), element)


@lowering.register
def _scatter(
    op: itc.ScatterOp, b: TensorBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Lowered:
    if 0 in indices.shape:
        return x
    portable = _scatter_by_sorting if is_fixed(*indices.shape) else _scatter_by_matching
    return (portable if b.portable else _scatter_in_loops)(op, b, x, indices, updates)


def _scatter_by_matching(
    op: itc.ScatterOp, b: TensorBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Elements:
    """The number of passes of a sort would vary, so each row looks at every index."""
    kind = op.combine.data

    def if_own(body: Body, element: Element, otherwise: float) -> Element:
        row = checked_index(body, op, body.read(indices, body.taps), x.shape[0])
        return body.select(body.compare("eq", row, body.position(body.axes[0])), element, otherwise)

    def update(body: Body) -> Element:
        element = body.read(updates, [*body.taps, *body.axes[1:]])
        return if_own(body, element, identity_of(kind, x.dtype))

    if kind != "replace":
        total = b.reduce(kind, x.shape, indices.shape, update)
        return Elements(x.shape, lambda body: combine(body, kind, body.read(x), body.read(total)))
    last = b.reduce(
        "max",
        x.shape[:1],
        indices.shape,
        lambda body: if_own(body, body.position(body.taps[0]), -1),
    )

    if may_be_empty(*indices.shape):  # Row 0 is read even if there are no updates.
        updates = concatenate(b, [updates, b.fill((1, *x.shape[1:]), 0, x.dtype)], 0)

    def replaced(body: Body) -> Element:
        source = body.read(last, body.axes[:1])
        return body.select(
            source >= 0, _in_row(body, updates, body.maximum(source, 0)), body.read(x)
        )

    return Elements(x.shape, replaced)


def _scatter_in_loops(
    op: itc.ScatterOp, b: TensorBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    def write_row(code: Code, source: list[SSAValue], result: Tensor) -> Tensor:
        row = code.as_index(checked_index(code, op, code.extract(indices, source), x.shape[0]))

        def write(code: Code, within: list[SSAValue], result: Tensor) -> Tensor:
            element = code.extract(updates, [*source, *within])
            if op.combine.data != "replace":
                present = code.extract(result, [row, *within])
                element = combine(code, op.combine.data, present, element)
            return code.insert(element, result, [row, *within])

        return code.update(result, x.shape[1:], write)

    return b.code.update(b.map(x.shape, lambda body: body.read(x)), indices.shape, write_row)


def _scatter_by_sorting(
    op: itc.ScatterOp, b: TensorBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Elements:
    """Sort the updates by row and combine each run of them. Each row then looks its run up."""
    kind = op.combine.data
    rows = b.map(
        indices.shape, lambda body: checked_index(body, op, body.read(indices), x.shape[0])
    )
    order = sorted_order(b, rows)
    rows = permuted(b, rows, order)
    runs = b.map(
        updates.shape, lambda body: _in_row(body, updates, body.read(order, body.axes[:1]))
    )
    if kind != "replace":
        runs = scan_by_doubling(b, kind, runs, 0, segments=rows)
    ends = b.map(x.shape[:1], partial(_last_occurrence, rows))

    def element(body: Body) -> Element:
        end, present = body.read(ends, body.axes[:1]), body.read(x)
        update = _in_row(body, runs, body.maximum(end, 0))
        updated = update if kind == "replace" else combine(body, kind, present, update)
        return body.select(end >= 0, updated, present)

    return Elements(x.shape, element)


def _in_row(body: Body, source: Tensor, row: Element) -> Element:
    return body.extract(source, [row, *map(body.index, body.axes[1:])])


def _last_occurrence(ascending: Tensor, body: Body) -> Element:
    """Where the loop's own index last stands in `ascending`, or -1, by binary search."""
    (count,), wanted, found = ascending.shape, body.position(body.axes[0]), body.constant(0, I64)
    for level in reversed(range((count - 1).bit_length())):
        ahead = body.minimum(found + (1 << level), count - 1)
        found = body.select(body.extract(ascending, [ahead]) <= wanted, ahead, found)
    return body.select(body.compare("eq", body.extract(ascending, [found]), wanted), found, -1)
