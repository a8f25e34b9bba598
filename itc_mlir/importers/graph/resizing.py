"""Resizing along one axis, as a weighted sum of gathers."""

from collections.abc import Mapping
from functools import reduce
from math import ceil

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.values import Value


def nearest(x: Value, axis: int, positions: Value) -> Value:
    """The elements at whole positions. The first and the last stand for those outside."""
    return x.gather(positions.cast(I64).maximum(0).minimum(x.shape[axis] - 1), axis)


def interpolated(x: Value, axis: int, whole: Value, weights: Mapping[int, Value]) -> Value:
    """`weights` has those of the inputs at each offset from `whole`, for all outputs."""
    terms = (nearest(x, axis, whole + at) * row.along(axis, x.rank) for at, row in weights.items())
    return reduce(Value.__add__, terms)


def tap_weights(t: Value, cubic: float | None, scale: float = 1) -> dict[int, Value]:
    """Of the neighbours of the input that lies `t` before an output.

    The filter is linear, or Keys' cubic with that coefficient. A `scale` below 1 widens it.
    """
    reach, weights = ceil((1 if cubic is None else 2) / scale), dict[int, Value]()
    for offset in range(1 - reach, reach + 1):
        d = abs(offset - t) * scale
        if cubic is None:
            weights[offset] = (1 - d).maximum(0)
        else:
            near = ((cubic + 2) * d - (cubic + 3)) * d * d + 1
            far = ((cubic * d - 5 * cubic) * d + 8 * cubic) * d - 4 * cubic
            weights[offset] = near.where(d <= 1, far.where(d < 2, 0))
    return weights
