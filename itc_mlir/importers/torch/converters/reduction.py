"""Reductions and running reductions."""

from collections.abc import Sequence

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL
from itc_mlir.importers.graph.norms import mean_and_variance
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> Sequence[int]:
    """No dims, as None or as an empty list, mean all of them."""
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


def _extreme(call: Call) -> str:
    return "max" if "max" in call.name else "min"


@converts("sum sum.dim_IntList prod prod.dim_int mean mean.dim")
def accumulate(call: Call, x: Value, dims: Dims = None, _keepdim: bool = False) -> Value:
    if call.dtype == BOOL:
        return any_or_all(call, x, _axes(x, dims))
    return call.promote(x).reduce(call.name, _axes(x, dims)).reshape(call.shape)


@converts("prims::sum prims::prod")
def accumulate_primitive(call: Call, x: Value, dims: Sequence[int], *, output_dtype: None) -> Value:
    return call.promote(x).reduce(call.name, dims).reshape(call.shape)


@converts("amax amin max min")
def extreme(call: Call, x: Value, dims: Dims = None, _keepdim: bool = False) -> Value:
    return x.reduce(_extreme(call), _axes(x, dims)).reshape(call.shape)


@converts("argmax argmin")
def arg_extreme(call: Call, x: Value, dim: int | None, _keepdim: bool = False) -> Value:
    x = x.flatten() if dim is None else x.with_rank(1)
    return call.builder.add(itc.ArgReduceOp, _extreme(call), x, x.axis(dim or 0)).reshape(
        call.shape
    )


@converts("max.dim min.dim")
def extreme_and_index(call: Call, x: Value, dim: int, _keepdim: bool) -> tuple[Value, Value]:
    return extreme(call, x, dim), arg_extreme(call, x, dim)


@converts("any any.dim any.dims all all.dim all.dims")
def any_or_all(call: Call, x: Value, dims: Dims = None, _keepdim: bool = False) -> Value:
    is_any = call.name in ("any", "sum")
    if not x.size:
        return call.promote(not is_any).broadcast(call.shape)
    # Unlike the other reductions, these take an empty list to mean no axis.
    axes = [] if isinstance(dims, Sequence) and not dims else _axes(x, dims)
    return call.promote(x.cast(BOOL).reduce("max" if is_any else "min", axes).reshape(call.shape))


@converts("var.correction std.correction var_mean.correction std_mean.correction")
def spread(
    call: Call, x: Value, dims: Dims, *, correction: float | None, keepdim: bool
) -> list[Value]:
    mean, variance = mean_and_variance(x, _axes(x, dims), correction)
    results = [variance.apply(itc.SqrtOp) if "std" in call.name else variance, mean]
    return [result.reshape(call.shape) for result in results[: len(call.results)]]


@converts("_cdist_forward")
def pairwise_distances(call: Call, a: Value, b: Value, p: float, _method: int | None) -> Value:
    rows = a.reshape([*a.shape[:-1], 1, a.shape[-1]])
    gaps = abs(rows - b.reshape([*b.shape[:-2], 1, *b.shape[-2:]]))
    if not gaps.size:
        return call.promote(0).broadcast(call.shape)
    if p == float("inf"):
        norms = gaps.reduce("max", [-1])
    elif p in (0, 1):
        norms = (gaps if p else gaps.like(gaps.ne(0))).reduce("sum", [-1])
    elif p == 2:
        norms = (gaps * gaps).reduce("sum", [-1]).apply(itc.SqrtOp)
    else:
        norms = gaps.pow(p).reduce("sum", [-1]).pow(1 / p)
    return norms.reshape(call.shape)


@converts("cumsum cumprod")
def running(call: Call, x: Value, dim: int) -> Value:
    return call.promote(x).scan(call.name.removeprefix("cum"), dim)


@converts("cummax cummin")
def running_extreme(call: Call, x: Value, dim: int) -> tuple[Value, Value]:
    x = x.with_rank(1)
    values = x.scan(_extreme(call), dim)
    latest = x.positions(dim).where(x.eq(values) | x.is_nan(), 0).scan("max", dim)
    return values.reshape(call.shape), latest.reshape(call.shape)
