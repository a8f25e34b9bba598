"""Ops that keep as many elements as the data says."""

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.indexing import (
    coordinate_rows,
    coordinates,
    first_selected,
    selected_by,
    take_along,
)
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.sorting import sorted_rows
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.support.sizes import Dim, greatest


@converts("nonzero argwhere")
def nonzero(call: Call, x: Value) -> Value:
    return coordinate_rows(selected_by(x), x)


@converts("where nonzero_numpy")
def nonzero_by_axis(call: Call, x: Value) -> list[Value]:
    return coordinates(selected_by(x), x.with_rank(1))


@converts("nonzero_static")
def nonzero_static(call: Call, x: Value, *, size: Dim, fill_value: int) -> Value:
    positions = first_selected(x, -1).pad(0, 0, greatest(size - x.size, 0), -1).narrow(0, 0, size)
    return coordinate_rows(positions, x).where(positions.along(0, 2) >= 0, fill_value)


@converts("masked_select")
def masked_select(call: Call, x: Value, mask: Value) -> Value:
    shape = x.where(mask, x).shape
    return x.broadcast(shape).flatten().gather(selected_by(mask.broadcast(shape)), 0)


def _runs(x: Value) -> tuple[Value, Value, Value]:
    """Of equal neighbours in a vector: each run's value, each element's run, and the lengths."""
    at = x.positions(0)
    begins = x.ne(x.gather((at - 1).maximum(0), 0)) | at.eq(0) if x.size != 0 else at.eq(0)
    starts = selected_by(begins)
    ends = starts.pad(0, 0, 1, x.size).narrow(0, 1, starts.size)
    return x.gather(starts, 0), begins.cast(I64).scan("sum", 0) - 1, ends - starts


def _wanted(call: Call, x: Value, found: tuple[Value, ...], *wishes: bool) -> list[Value]:
    values, inverse, counts = found
    nothing = inverse.like(0).broadcast([0])
    extras = zip((inverse.reshape(x.shape), counts), wishes, strict=True)
    return [values, *(extra if wish else nothing for extra, wish in extras)][: len(call.results)]


@converts("_unique _unique2")
def unique(call: Call, x: Value, _sorted: bool, inverse: bool, counts: bool = False) -> list[Value]:
    ordered, order = sorted_rows(x.flatten(), 0)
    values, runs, lengths = _runs(ordered)
    if inverse and x.size != 0:
        runs = take_along(runs, 0, sorted_rows(order, 0)[1])
    return _wanted(call, x, (values, runs, lengths), inverse, counts)


@converts("unique_consecutive")
def unique_consecutive(
    call: Call, x: Value, inverse: bool, counts: bool, dim: int | None
) -> list[Value]:
    refuse_if(dim is not None and x.rank != 1, "it compares whole rows")
    return _wanted(call, x, _runs(x.flatten()), inverse, counts)
