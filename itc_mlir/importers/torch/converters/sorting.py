"""Sorting, order statistics and searching. Among equal values the earliest comes first."""

import torch

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.indexing import take_along
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.sorting import first_in_order, sorted_rows
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.importers.torch.tensors import computed_dtype


@converts("sort sort.stable")
def sort(call: Call, x: Value, dim: int, descending: bool, *, stable: bool = True) -> list[Value]:
    return [row.move_axis(-1, dim).reshape(call.shape) for row in sorted_rows(x, dim, descending)]


@converts("topk")
def topk(call: Call, x: Value, k: int, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    rows = first_in_order(x.with_rank(1).move_axis(dim, -1), k, largest)
    return [row.move_axis(-1, dim).reshape(call.shape) for row in rows]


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
