"""Gathers, scatters and selections."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.indexing import (
    checked,
    coordinate_rows,
    flat_elements,
    indexed,
    overwritten,
    scatter_rows,
    selected_by,
    take_along,
)
from itc_mlir.importers.graph.maths import floor_divide
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.sorting import first_in_order, sorted_rows
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import Ints, axis_within, extents, ints, sizes_in, with_shape
from itc_mlir.support.sizes import depends_on_data

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@converts("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int) -> Value:
    extent = x.shape[axis := axis_within(x.rank, axis)]
    if indices.size == 1 and (known := sizes_in(indices)) and not depends_on_data(*known):
        at = known[0] if node.builder.symbols.assume(known[0]) else known[0] + extent
        return x.narrow(axis, at, 1).reshape(
            [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        )
    return x.gather(checked(indices, extent, wrap=True), axis)


@converts("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int) -> Value:
    return take_along(x, axis, _wrapped(x, indices, axis))


def _wrapped(x: Value, indices: Value, axis: int) -> Value:
    axis = axis_within(x.rank, axis)
    for other, (ours, extent) in enumerate(zip(indices.shape, x.shape, strict=True)):
        is_inside = other == axis or x.builder.symbols.assume(extent - ours)
        refuse_if(not is_inside, f"its indices are larger than its input along axis {other}")
    return checked(indices, x.shape[axis], wrap=True)


def _columns(indices: Value) -> list[Value]:
    parts = (indices.narrow(-1, column, 1) for column in range(indices.shape[-1]))
    return [part.reshape(indices.shape[:-1]) for part in parts]


@converts("GatherND")
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    columns = _columns(indices)
    if not columns:
        rest = x.shape[batch_dims:]
        spaced = x.reshape([*x.shape[:batch_dims], *[1] * (indices.rank - 1 - batch_dims), *rest])
        return spaced.broadcast([*indices.shape[:-1], *rest])
    return indexed(x, [*map(columns[0].positions, range(batch_dims)), *columns])


def _scattered(scatter: Callable[..., Value], x: Value, updates: Value, reduction: str) -> Value:
    if reduction == "mean":
        ones = (x.like(1).broadcast(y.shape) for y in (x, updates))
        sums, counts = (
            _scattered(scatter, x, updates, "add"),
            _scattered(scatter, *ones, reduction="add"),
        )
        return sums / counts if x.is_float else floor_divide(sums, counts)
    refuse_if(reduction not in _REDUCTIONS, f"the reduction {reduction} is not supported")
    return scatter(x, values=updates, reduce=_REDUCTIONS[reduction])


@converts("ScatterND")
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    columns = _columns(indices)
    updates = with_shape(updates, (*indices.shape[:-1], *x.shape[len(columns) :]))
    return _scattered(partial(overwritten, indices=columns), x, updates, reduction)


@converts("Scatter ScatterElements")
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    rows, updates = (
        flat_elements(x, axis, _wrapped(x, indices, axis)),
        with_shape(updates, indices.shape),
    )

    def scatter(x: Value, values: Value, reduce: str | None) -> Value:
        return scatter_rows(x, rows, values, reduce)

    return _scattered(scatter, x.flatten(), updates.flatten(), reduction).reshape(x.shape)


@converts("TensorScatter")
def tensor_scatter(
    node: Node, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = axis_within(cache.rank, axis)
    rows = update.positions(axis) + (starts.along(0, cache.rank) if starts else 0)
    rows = rows.fmod(cache.shape[axis]) if mode == "circular" else rows
    return scatter_elements(node, cache, rows.broadcast(update.shape), update, axis=axis)


@converts("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    (count,), column = extents(depth), indices.cast(I64).reshape([*indices.shape, 1])
    column = column.where(column >= 0, column + count) if node.opset >= 11 else column
    off, on = (values.narrow(0, at, 1) for at in (0, 1))
    hot = on.where(column.eq(node.builder.arange(count)), off)
    return hot.move_axis(-1, axis_within(hot.rank, axis))


@converts("ReverseSequence")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    time, lengths = x.positions(time_axis), lengths.along(batch_axis, x.rank)
    source = (lengths - 1 - time).where(time < lengths, time)
    return take_along(x, time_axis, source.broadcast(x.shape))


@converts("TopK")
def top_k(
    node: Node, x: Value, k: Ints, *, axis: int, largest: int = 1, _sorted: int = 1
) -> list[Value]:
    rows = x.move_axis(axis_within(x.rank, axis), -1)
    return [
        row.move_axis(-1, axis)
        for row in first_in_order(rows, extents(k, rows.shape[-1])[0], bool(largest))
    ]


@converts("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    return coordinate_rows(selected_by(x), x).transpose([1, 0])


@converts("Compress")
def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = x.flatten() if axis is None else x
    return x.gather(selected_by(condition), axis_within(x.rank, axis or 0))


@converts("Unique")
def unique(node: Node, x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    along = 0 if axis is None else axis_within(x.rank, axis)
    x = x.flatten() if axis is None else x
    keys = x if x.rank == 1 else _ranks(x.move_axis(along, 0))
    ordered, order = sorted_rows(keys, 0)
    at = order.positions(0)
    is_first = at.eq(0) | ordered.ne(ordered.gather((at - 1).maximum(0), 0))
    firsts, groups = order.gather(selected_by(is_first), 0), is_first.cast(I64).scan("sum", 0) - 1
    if not sorted:
        firsts, moved = sorted_rows(firsts, 0)
        groups = scatter_rows(moved, moved, moved.positions(0), None).gather(groups, 0)
    counts = scatter_rows(firsts * 0, groups, 1, "sum")
    return [x.gather(firsts, along), firsts, scatter_rows(order, order, groups, None), counts]


def _ranks(x: Value) -> Value:
    """For each slice, how many come before it in lexical order. It compares every pair."""
    rows = x.reshape([x.shape[0], x.size // x.shape[0]])
    ours, others = rows.reshape([rows.shape[0], 1, rows.shape[1]]), rows.with_rank(3)
    first_difference = ours.ne(others).cast(I64).scan("sum", 2).eq(1)
    return (
        (first_difference & (others < ours))
        .reduce("max", [2])
        .cast(I64)
        .reduce("sum", [1])
        .flatten()
    )


@converts("MaxUnpool")
def max_unpool(
    node: Node,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    rank = len(kernel_shape)
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, strict=True)
    space = [(n - 1) * step + k - sum(pads[axis::rank]) for axis, (n, k, step) in enumerate(axes)]
    wanted = ints(shape, "shape") if shape else [*x.shape[:2], *space]
    zeros = x.like(0).broadcast([prod(wanted)])
    return scatter_rows(zeros, checked(indices, zeros.size), x.flatten(), None).reshape(wanted)
