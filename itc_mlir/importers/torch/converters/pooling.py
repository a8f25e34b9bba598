"""Max, average and adaptive pooling."""

from collections.abc import Sequence
from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc import Window
from itc_mlir.dialects.types import Array
from itc_mlir.importers.graph.pooling import (
    average_pool,
    position_of_maximum,
    positions_in_windows,
    positions_of_maxima,
    window_taps,
)
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts, per_axis

Ints = Sequence[int]


def _rank(call: Call) -> int:
    """The number of pooled axes, which only the op's name tells."""
    return int(call.name.partition("pool")[2][0])


def _window(
    call: Call, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Window:
    options = size, stride or size, dilation, padding, padding
    return Window(*(per_axis(option, _rank(call)) for option in options), ceil_mode=bool(ceil_mode))


def _unbatched_like(x: Value, pooled: Value) -> Value:
    return pooled.reshape(pooled.shape[-x.rank :])


@converts("max_pool1d max_pool2d max_pool3d")
def max_pool(call: Call, x: Value, *options: Ints) -> Value:
    window = _window(call, *options)  # pyright: ignore[reportArgumentType]
    return _unbatched_like(x, x.with_rank(_rank(call) + 2).apply(itc.MaxPoolOp, window))


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool_with_indices(call: Call, x: Value, *options: Ints) -> tuple[Value, Value]:
    window = _window(call, *options)  # pyright: ignore[reportArgumentType]
    return max_pool(call, x, *options), positions_in_windows(x, window, call.shape)


@converts("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(
    call: Call,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    window = _window(call, size, stride, padding, [1], ceil_mode)
    batched = x.with_rank(_rank(call) + 2)
    return _unbatched_like(x, average_pool(batched, window, bool(count_padding), divisor))


@converts("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Value, _size: Ints) -> Value:
    rank = _rank(call)
    pooled = x.with_rank(rank + 2).apply(itc.AdaptiveAvgPoolOp, call.shape[-rank:])
    return _unbatched_like(x, pooled)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, _size: Ints) -> tuple[Value, Value]:
    if call.symbols and prod(call.shape[-_rank(call) :]) == 1:
        flat = x.reshape([*x.shape[: -_rank(call)], prod(x.shape[-_rank(call) :])])
        places, largest = flat.positions(-1), flat.reduce("max", [-1])
        return largest.reshape(call.shape), position_of_maximum(
            flat, places, flat.shape[-1]
        ).reshape(call.shape)
    pooled, taps = x, list[Array]()
    for axis in range(-_rank(call), 0):
        extent, count = x.shape[axis], call.shape[axis]
        edges = np.arange(count + 1) * extent
        taps.append(window_taps(edges[:-1] // count, (edges[1:] - 1) // count, 1))
        windows = pooled.gather(taps[-1], axis).reduce("max", [axis])
        pooled = windows.reshape(
            [n for at, n in enumerate(windows.shape) if at != windows.axis(axis)]
        )
    return pooled, positions_of_maxima(x, taps)
