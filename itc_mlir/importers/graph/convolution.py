"""Transposed convolution as an ordinary one."""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from operator import add, mul
from typing import NamedTuple

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.window import Window
from itc_mlir.dialects.types import Array, Shape
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.support.sizes import highest


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs."""

    lags: tuple[int, ...]
    """How far before an output each of those inputs lies, the furthest first."""
    taps: Array
    """`[phase, lag]` to a position in the filter."""


def transposed_conv(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int, space: Shape
) -> Value:
    """Output position `q * stride + phase` is position `q` of an ordinary convolution per phase.

    The phases are computed as extra channels and then interleaved. No filter is padded with zeros,
    since they would cost time, and carry a NaN to outputs that it does not touch.
    """
    rank, batch, outputs = len(space), x.shape[0], weight.shape[1]
    axes = zip(window.pad_before, space, window.stride, x.shape[2:], strict=True)
    after = [int(max(highest(-(-(a + n) // step) - extent), 0)) for a, n, step, extent in axes]
    coarse = [*map(add, x.shape[2:], after)]
    runs = [*map(_phases, window.size, window.stride, window.dilation)]

    def block(chosen: list[_Phases]) -> Value:
        """`[batch, groups, *phases, outputs, *coarse]`, for all the phases of the later axes."""
        if len(chosen) < rank:
            return concat([block([*chosen, run]) for run in runs[len(chosen)]], 2 + len(chosen))
        channels = [groups, *(len(run.taps) for run in chosen), outputs]
        start = bias and bias.reshape([groups, *[1] * rank, outputs]).broadcast(channels)
        if not all(run.lags for run in chosen):
            filling = start.reshape([*channels, *[1] * rank]) if start else x.like(0)
            return filling.broadcast([batch, *channels, *coarse])
        y = x.apply(
            itc.ConvOp,
            _filters(weight, chosen, groups),
            start and start.flatten(),
            padding=(*(run.lags[0] for run in chosen), *after),
            dilation=tuple(r.lags[0] - r.lags[1] if r.lags[1:] else 1 for r in chosen),
            groups=groups,
        )
        for axis, extent in enumerate(coarse):
            y = y.narrow(2 + axis, 0, extent)
        return y.reshape([batch, *channels, *coarse])

    interleaved = (2 + axis + n for axis in range(rank) for n in (rank + 1, 0))
    y = block([])
    y = y.transpose([0, 1, 2 + rank, *interleaved]) if prod(window.stride) > 1 else y
    y = y.reshape([batch, groups * outputs, *map(mul, coarse, window.stride)])
    for axis, (start, count) in enumerate(zip(window.pad_before, space, strict=True)):
        y = y.narrow(2 + axis, start, count)
    return y


def _filters(weight: Value, chosen: Sequence[_Phases], groups: int) -> Value:
    """`[in, out / groups, *size]` as `[groups * phases * out / groups, in / groups, *lags]`."""
    rank, (inputs, outputs) = len(chosen), weight.shape[:2]
    for axis in reversed(range(rank)):
        weight = weight.gather(chosen[axis].taps, 2 + axis)
    split = weight.reshape([groups, inputs // groups, outputs, *weight.shape[2:]])
    phase_axes, tap_axes = range(3, split.rank, 2), range(4, split.rank, 2)
    ordered = split.transpose([0, *phase_axes, 2, 1, *tap_axes])
    return ordered.reshape([prod(ordered.shape[: rank + 2]), *ordered.shape[rank + 2 :]])


def _phases(size: int, stride: int, dilation: int) -> list[_Phases]:
    taps = [[t for t in range(size)[::-1] if t * dilation % stride == p] for p in range(stride)]
    alike = groupby(taps, lambda row: tuple(tap * dilation // stride for tap in row))
    return [_Phases(lags, np.array(list(rows), np.int64)) for lags, rows in alike]
