"""Sorted rows, and their first few values. Among equal values the earliest comes first."""

from math import inf, isqrt, nan

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, integer_range
from itc_mlir.importers.graph.indexing import take_along
from itc_mlir.importers.graph.values import Value
from itc_mlir.support.sizes import Dim, is_fixed

_LEAST_CHUNK = 4


def sorted_rows(x: Value, dim: int, descending: bool = False) -> list[Value]:
    """The values and their indices, with `dim` moved last."""
    rows = x.with_rank(1).move_axis(dim, -1)
    values = rows.apply(itc.SortOp, bool(descending))
    return [Value(x.builder, result) for result in values.ssa.owner.results]  # pyright: ignore[reportAttributeAccessIssue]


def first_in_order(x: Value, count: Dim, descending: bool) -> list[Value]:
    """The first few values of each row lie in the first few chunks, ranked by their own first."""
    *outer, length = x.shape
    if not is_fixed(length, count) or not 0 < count * _LEAST_CHUNK**2 <= length or x.dtype == BOOL:
        return [row.narrow(-1, 0, count) for row in sorted_rows(x, -1, descending)]
    width = 1 << isqrt(length // count).bit_length() - 1
    low, high = (-inf, nan) if x.is_float else integer_range(x.dtype)
    padded = x.pad(-1, 0, -length % width, low if descending else high)
    chunks = padded.reshape([*outer, padded.shape[-1] // width, width])
    if descending or not x.is_float:
        leaders = chunks.reduce("max" if descending else "min", [-1])
    else:  # NaN would win the minimum, but it sorts last.
        is_number = chunks.eq(chunks)
        leaders = chunks.where(is_number, inf).reduce("min", [-1])
        leaders = leaders.where(is_number.reduce("max", [-1]), nan)
    _, chosen = first_in_order(leaders.reshape(chunks.shape[:-1]), count, descending)
    starts = sorted_rows(chosen, -1)[0].reshape([*outer, count, 1]) * width
    places = (starts + x.builder.arange(width)).reshape([*outer, count * width])
    values, order = first_in_order(take_along(padded, -1, places), count, descending)
    return [values, take_along(places, -1, order)]
