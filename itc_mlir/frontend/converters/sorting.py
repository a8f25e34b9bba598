"""Sorting, order statistics and searching. Among equal values the earliest comes first."""

from math import inf, isqrt, nan

import torch

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, integer_range
from itc_mlir.frontend.converters.indexing import take_along
from itc_mlir.frontend.converters.registry import Call, converts, refuse_if
from itc_mlir.frontend.tensors import computed_dtype
from itc_mlir.graph.values import Operand, Value
from itc_mlir.sizes import Dim, is_fixed

_LEAST_CHUNK = 4


def sorted_rows(x: Value, dim: int, descending: bool = False) -> list[Value]:
    """The values and their indices, with `dim` moved last."""
    rows = x.with_rank(1).move_axis(dim, -1)
    values = rows.apply(itc.SortOp, bool(descending))
    return [Value(x.builder, result) for result in values.ssa.owner.results]  # pyright: ignore[reportAttributeAccessIssue]


@converts("sort sort.stable")
def sort(call: Call, x: Value, dim: int, descending: bool, *, stable: bool = True) -> list[Value]:
    return [row.move_axis(-1, dim).reshape(call.shape) for row in sorted_rows(x, dim, descending)]


@converts("topk")
def topk(call: Call, x: Value, k: int, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    rows = _first_in_order(x.with_rank(1).move_axis(dim, -1), k, largest)
    return [row.move_axis(-1, dim).reshape(call.shape) for row in rows]


def _first_in_order(x: Value, count: Dim, descending: bool) -> list[Value]:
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
    _, chosen = _first_in_order(leaders.reshape(chunks.shape[:-1]), count, descending)
    starts = sorted_rows(chosen, -1)[0].reshape([*outer, count, 1]) * width
    places = (starts + x.builder.arange(width)).reshape([*outer, count * width])
    values, order = _first_in_order(take_along(padded, -1, places), count, descending)
    return [values, take_along(places, -1, order)]


@converts("kthvalue")
def kthvalue(call: Call, x: Value, k: int, dim: int, _keepdim: bool) -> list[Value]:
    return [row.narrow(-1, k - 1, 1).reshape(call.shape) for row in sorted_rows(x, dim)]


@converts("median median.dim nanmedian nanmedian.dim")
def median(call: Call, x: Value, dim: int | None = None, _keepdim: bool = False) -> list[Value]:
    if dim is None and not x.size:
        return [call.promote(float("nan"))]
    values, indices = sorted_rows(x.flatten() if dim is None else x, dim or 0)
    numbers = values.eq(values).cast(I64).reduce("sum", [-1])
    middle = (numbers - 1) / 2
    if call.name == "median":
        middle = middle.where(numbers.eq(values.shape[-1]), numbers)  # The first NaN wins.
    chosen = [take_along(row, -1, middle).reshape(call.shape) for row in (values, indices)]
    return chosen[: len(call.results)]


@converts("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    call: Call,
    edges: Value,
    x: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search that takes PyTorch's steps, and so agrees even on unsorted edges."""
    refuse_if(side not in (None, "left", "right"), f"{side=} is unknown")
    dtype = computed_dtype(torch.result_type(*call.fake_args))
    edges, x = edges.cast(dtype), call.builder.value(x, dtype)
    edges = edges if sorter is None else take_along(edges, -1, sorter)
    count = edges.shape[-1]
    low, high = (call.builder.constant(bound, I64).broadcast(x.shape) for bound in (0, count))
    for _ in range(count.bit_length()):
        middle = (low + high) / 2
        at = middle.minimum(count - 1)
        edge = edges.gather(at, 0) if edges.rank == 1 else take_along(edges, -1, at)
        is_above = ~(edge > x if right or side == "right" else edge >= x) & (low < high)
        low, high = (middle + 1).where(is_above, low), high.where(is_above, middle)
    return call.promote(low)


@converts("bucketize.Tensor bucketize.Scalar")
def bucketize(call: Call, x: Operand, edges: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(call, edges, x, out_int32=out_int32, right=right)
