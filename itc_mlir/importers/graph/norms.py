"""Norms over several axes, or over groups of channels, as norms of rows."""

from collections.abc import Sequence
from math import prod

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64
from itc_mlir.importers.graph.values import Value


def normalized_rows(
    x: Value,
    norm: type[itc.RowNormOp],
    count: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Value:
    """Over the last `count` axes."""
    return _affine(as_rows(x, count).apply(norm, eps).reshape(x.shape), weight, bias)


def normalized_groups(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    normalized = as_groups(x, groups).apply(itc.LayerNormOp, eps)
    return per_channel_affine(normalized.reshape(x.shape), weight, bias)


def mean_and_variance(
    x: Value, axes: Sequence[int], correction: float | None
) -> tuple[Value, Value]:
    """In two passes, which stays accurate where the mean dwarfs the spread."""
    count = prod(x.with_rank(1).shape[axis] for axis in axes)
    mean = x.reduce("mean", axes)
    deviation = x - mean
    freedom = (x.builder.value(count, F64) - (1 if correction is None else correction)).maximum(0)
    return mean, (deviation * deviation).reduce("sum", axes) / freedom


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def per_channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(x, *(term and term.along(1, x.rank) for term in (weight, bias)))


def as_rows(x: Value, count: int) -> Value:
    """Merge the last `count` axes."""
    return x.reshape([*x.shape[:-count], prod(x.shape[-count:])])


def as_groups(x: Value, groups: int) -> Value:
    return x.reshape([x.shape[0], groups, prod(x.shape[1:]) // groups])
