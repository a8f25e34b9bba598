"""Reads and writes at run-time indices, flattened onto one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, U8, Shape, integer_range
from itc_mlir.frontend.control import conformed, counted
from itc_mlir.frontend.converters.arithmetic import floor_divide
from itc_mlir.frontend.converters.registry import Call, converts, refuse_if
from itc_mlir.frontend.items import size_from_data
from itc_mlir.graph.values import Operand, Value
from itc_mlir.sizes import Dim, depends_on_data, is_fixed, lowest
from itc_mlir.transforms.positions import positions_in

Indices = Sequence[Value | None]
_COMBINES = {
    None: "replace",
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def checked(index: Value, bound: int, wrap: bool = False) -> Value:
    varies = not is_fixed(bound, *index.shape) and not depends_on_data(bound, *index.shape)
    counting = positions_in(index.ssa) if varies else None
    if (
        counting
        and lowest(counting.low) >= 0
        and not depends_on_data(counting.high)
        and index.builder.symbols.assume(bound - 1 - counting.high)
    ):
        return index  # The sizes decide, so a bad call is refused before it runs.
    return index.cast(I64).apply(itc.CheckIndexOp, bound, wrap)


@converts("embedding")
def embedding(call: Call, table: Value, indices: Value, *_for_gradients: Any) -> Value:
    return table.gather(indices, 0)


@converts("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    return x.with_rank(1).gather(index.flatten(), dim).reshape(call.shape)


@converts("take")
def take(call: Call, x: Value, index: Value) -> Value:
    return x.flatten().gather(checked(index, x.size, wrap=True), 0)


@converts("one_hot")
def one_hot(call: Call, index: Value, classes: int) -> Value:
    column = checked(index, classes).reshape([*index.shape, 1])
    return call.promote(column.eq(np.arange(classes)))


@dataclass(frozen=True)
class _Selection:
    """What `x[indices]` selects, as rows of the indexed axes merged into one."""

    axes: list[int]
    others: list[int]
    rows: Value
    position: int
    """Where the axes of `rows` stand in `x[indices]`: in place if the indexed ones are adjacent."""

    @staticmethod
    def of(x: Value, indices: Indices) -> "_Selection":
        axes, axis, parts = list[int](), 0, list[tuple[Value, Dim]]()
        for index in indices:
            covered = range(axis, axis := axis + (index.rank if index and _is_mask(index) else 1))
            if index is not None:
                refuse_if(not covered, "its mask is a scalar")
                extents = tuple(x.shape[n] for n in covered)
                if _is_mask(index):
                    parts.append((selected_by(conformed(index, extents)), prod(extents)))
                else:
                    parts.append((checked(index, extents[0], wrap=True), extents[0]))
                axes += covered
        rows = parts[0][0]
        for index, extent in parts[1:]:
            rows = rows * extent + _broadcastable(index, rows.shape)
        others = [axis for axis in range(x.rank) if axis not in axes]
        return _Selection(axes, others, rows, axes[0] if axes[-1] - axes[0] < len(axes) else 0)

    def merged(self, x: Value, position: int) -> Value:
        """`x` with the indexed axes as one, at `position`."""
        shape = [x.shape[axis] for axis in self.others]
        shape.insert(position, prod(x.shape[axis] for axis in self.axes))
        order = [*self.others[:position], *self.axes, *self.others[position:]]
        return x.transpose(order).reshape(shape)


def selected_by(mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    builder, known = mask.builder, mask.builder.symbols.data.known
    if (array := builder.computed(mask)) is not None:
        return builder.constant(np.flatnonzero(array), I64)
    if mask.ssa not in known:
        count = mask.cast(BOOL).cast(I64).flatten().reduce("sum", [0])
        known[mask.ssa] = first_selected(mask, 0).narrow(0, 0, counted(count, mask.size))
    return known[mask.ssa]


def first_selected(mask: Value, fill: int) -> Value:
    """Those positions, followed by `fill` up to the size of the mask."""
    flat = mask.cast(BOOL).flatten()
    slots = mask.builder.constant(fill, I64).broadcast([flat.size + 1])
    # Slot 0 takes all that is not selected.
    places = flat.cast(I64).scan("sum", 0).where(flat, 0)
    return _scatter(slots, places, flat.positions(0), None).narrow(0, 1, flat.size)


def _broadcastable(x: Value, shape: Shape) -> Value:
    """Two masks may select equally many, although their counts have different names."""
    pairs = zip(x.shape, (*(1,) * x.rank, *shape)[len(shape) :], strict=True)
    return conformed(
        x, tuple(b if depends_on_data(a, b) and 1 not in (a, b) else a for a, b in pairs)
    )


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


@converts("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Indices) -> Value:
    selection = _Selection.of(x, indices)
    return selection.merged(x, selection.position).gather(selection.rows, selection.position)


@converts("index_put _unsafe_index_put")
def index_put(call: Call, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        axis, mask = given[0]
        leading = values.shape[: max(values.rank - (x.rank - axis - mask.rank), 0)]
        if prod(leading) == 1:
            same = x.like(values).reshape(values.shape[len(leading) :])
            spread = mask.reshape(mask.shape + (1,) * (x.rank - axis - mask.rank))
            return (x + same if accumulate else same).where(spread, x)
    selection = _Selection.of(x, indices)
    rows, at, target = selection.rows, selection.position, selection.merged(x, 0)
    row: Shape = target.shape[1:]
    selected = (*row[:at], *rows.shape, *row[at:])
    updates = x.like(values).reshape(values.shape[max(values.rank - len(selected), 0) :])
    updates = _broadcastable(updates, selected).broadcast(selected)
    updates = updates.reshape([*row[:at], rows.size, *row[at:]])
    written = _scatter(target, rows, updates.move_axis(at, 0), "sum" if accumulate else None)
    order = [*selection.axes, *selection.others]
    return written.reshape(x.shape[axis] for axis in order).transpose(np.argsort(order).tolist())


def _flat_elements(x: Value, dim: int, index: Value) -> Value:
    """The row-major position in `x` of each element that `gather` or `scatter` addresses."""
    x, index, axis = x.with_rank(1), index.with_rank(1), x.axis(dim)
    flat = checked(index, x.shape[axis]) * prod(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis and index.shape[other] != 1:
            flat = flat + index.positions(other) * prod(x.shape[other + 1 :])
    return flat


def take_along(x: Value, dim: int, index: Value) -> Value:
    return x.flatten().gather(_flat_elements(x, dim, index), 0).reshape(index.shape)


@converts("gather")
def gather(call: Call, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    return take_along(x, dim, index) if index.size else x.like(0).broadcast(call.shape)


def _scatter(x: Value, rows: Value, updates: Operand, reduce: str | None) -> Value:
    updates, combine = x.like(updates).broadcast([rows.size, *x.shape[1:]]), _COMBINES[reduce]
    if x.dtype == BOOL and reduce:
        ordered = {"sum": "amax", "prod": "amin"}.get(combine, reduce)
        return _scatter(x.cast(U8), rows, updates, ordered).cast(BOOL)
    return x.apply(itc.ScatterOp, rows.flatten(), updates, combine)


def _reduce_into(
    call: Call, x: Value, rows: Value, updates: Value, reduce: str | None, include_self: bool
) -> Value:
    if not include_self:
        x = _scatter(x, rows, _identity(x, _COMBINES[reduce]), None)
    combined = _scatter(x, rows, updates, reduce)
    if reduce != "mean":
        return combined
    counts = _scatter(x.like(include_self).broadcast(x.shape[:1]), rows, 1, "sum")
    counts = counts.maximum(1).along(0, x.rank)
    return combined / counts if x.is_float else floor_divide(call, combined, counts)


def _identity(x: Value, combine: str) -> float:
    if x.dtype == BOOL:
        return combine in ("prod", "min")
    lowest, highest = (-np.inf, np.inf) if x.is_float else integer_range(x.dtype)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[combine]


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if not index.size:
        return x
    updates = x.like(source)
    if updates.rank:
        for axis, extent in enumerate(index.with_rank(1).shape):
            updates = updates.slice(axis, 0, extent)
    rows = _flat_elements(x, dim, index)
    written = _reduce_into(call, x.flatten(), rows, updates.flatten(), reduce, include_self)
    return written.reshape(x.shape)


@converts("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(call, x, dim, index, source, "sum")


@converts("index_copy index_reduce")
def index_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    target, updates = (part.with_rank(1).move_axis(dim, 0) for part in (x, source))
    written = _reduce_into(call, target, index, updates, reduce, include_self)
    return written.move_axis(0, dim).reshape(x.shape)


@converts("index_add")
def index_add(
    call: Call, x: Value, dim: int, index: Value, source: Value, *, alpha: float
) -> Value:
    return index_reduce(call, x, dim, index, source if alpha == 1 else source * alpha, "sum")


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(call: Call, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    target = x.with_rank(1).move_axis(dim, 0)
    written = _scatter(target, checked(index, target.shape[0], wrap=True), fill, None)
    return written.move_axis(0, dim).reshape(x.shape)


@converts("put")
def put(call: Call, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    rows = checked(index, x.size, wrap=True)
    written = _scatter(x.flatten(), rows, source.flatten(), "sum" if accumulate else None)
    return written.reshape(x.shape)


def _segments(starts: Value, length: int) -> Value:
    """For each of `length` positions, the last of the ascending `starts` that it has reached."""
    marks = _scatter(starts.builder.constant(0, I64).broadcast([length + 1]), starts, 1, "sum")
    return marks.narrow(0, 0, length).scan("sum", 0) - 1


@converts("repeat_interleave.Tensor")
def repeated_indices(call: Call, repeats: Value, *, output_size: Dim | None) -> Value:
    return call.promote(_repeated(repeats, call.results[0].shape[0]))


@converts("repeat_interleave.self_Tensor")
def repeat_interleave(
    call: Call, x: Value, repeats: Value, dim: int | None, *, output_size: Dim | None
) -> Value:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    each = repeats.flatten().broadcast([x.shape[dim]])
    return x.gather(_repeated(each, call.results[0].shape[dim]), dim)


def _repeated(repeats: Value, fake_total: Any) -> Value:
    total = size_from_data(repeats.cast(I64).reduce("sum", [0]), fake_total)
    ends = checked(repeats, total + 1).scan("sum", 0)
    return _segments(ends - repeats, total)


@converts("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    _include_last_offset: bool,
    padding_index: int,
) -> tuple[Value, None, None, None]:
    reduce, count = ("sum", "mean", "amax")[mode], call.shape[0]
    rows = table.gather(indices, 0)
    rows = rows if weights is None else rows * weights.along(0, 2)
    # One spare bag takes the padding and whatever follows the last offset.
    bags = _segments(offsets, indices.size).where(indices.ne(padding_index), count)
    empty = table.like(0).broadcast([count + 1, table.shape[1]])
    filled = _reduce_into(call, empty, bags, rows, reduce, include_self=False)
    return filled.slice(0, 0, count), None, None, None


@converts("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = mask.broadcast(call.shape)
    taken = mask.flatten().cast(I64).scan("sum", 0).reshape(call.shape)
    # Slot 0 serves the places before the first write, so that only a short source is an error.
    return source.flatten().pad(0, 1, 0).gather(taken, 0).where(mask, x)


@converts("histc")
def histc(call: Call, x: Value, bins: int, low: Operand, high: Operand) -> Value:
    values = x.flatten()
    first, last = values.like(low), values.like(high)
    if low == high:
        first, last = (
            (values.reduce(kind, [0]) for kind in ("min", "max")) if x.size else (first, last)
        )
        first, last = first - first.eq(last), last + first.eq(last)
    position = ((values - first) * bins / (last - first)).where(values >= first, 0)
    # One spare bin takes what lies outside.
    rows = position.minimum(bins - 1).cast(I64).where((values >= first) & (values <= last), bins)
    return _scatter(x.like(0).broadcast([bins + 1]), rows, 1, "sum").narrow(0, 0, bins)
