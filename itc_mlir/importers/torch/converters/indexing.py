"""Indexing, gathers and scatters."""

from math import prod
from typing import Any

import numpy as np

from itc_mlir.dialects.types import BOOL, I64, integer_range
from itc_mlir.importers.graph.indexing import (
    COMBINES,
    Indices,
    checked,
    flat_elements,
    indexed,
    is_mask,
    overwritten,
    scatter_rows,
    take_along,
)
from itc_mlir.importers.graph.maths import floor_divide
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.importers.torch.items import size_from_data
from itc_mlir.support.sizes import Dim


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


@converts("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Indices) -> Value:
    return indexed(x, indices)


@converts("index_put _unsafe_index_put")
def index_put(call: Call, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        axis, mask = given[0]
        leading = values.shape[: max(values.rank - (x.rank - axis - mask.rank), 0)]
        if prod(leading) == 1:
            same = x.like(values).reshape(values.shape[len(leading) :])
            spread = mask.reshape(mask.shape + (1,) * (x.rank - axis - mask.rank))
            return (x + same if accumulate else same).where(spread, x)
    return overwritten(x, indices, values, "sum" if accumulate else None)


@converts("gather")
def gather(call: Call, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    return take_along(x, dim, index) if index.size else x.like(0).broadcast(call.shape)


def _reduce_into(
    call: Call, x: Value, rows: Value, updates: Value, reduce: str | None, include_self: bool
) -> Value:
    if not include_self:
        x = scatter_rows(x, rows, _identity(x, COMBINES[reduce]), None)
    combined = scatter_rows(x, rows, updates, reduce)
    if reduce != "mean":
        return combined
    counts = scatter_rows(x.like(include_self).broadcast(x.shape[:1]), rows, 1, "sum")
    counts = counts.maximum(1).along(0, x.rank)
    return combined / counts if x.is_float else floor_divide(combined, combined.like(counts))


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
    rows = flat_elements(x, dim, index)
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
    written = scatter_rows(target, checked(index, target.shape[0], wrap=True), fill, None)
    return written.move_axis(0, dim).reshape(x.shape)


@converts("put")
def put(call: Call, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    rows = checked(index, x.size, wrap=True)
    written = scatter_rows(x.flatten(), rows, source.flatten(), "sum" if accumulate else None)
    return written.reshape(x.shape)


def _segments(starts: Value, length: int) -> Value:
    """For each of `length` positions, the last of the ascending `starts` that it has reached."""
    marks = scatter_rows(starts.builder.constant(0, I64).broadcast([length + 1]), starts, 1, "sum")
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
    return scatter_rows(x.like(0).broadcast([bins + 1]), rows, 1, "sum").narrow(0, 0, bins)
