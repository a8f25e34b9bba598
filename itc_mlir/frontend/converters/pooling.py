"""Max, average and adaptive pooling."""

from collections.abc import Sequence
from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc import Window
from itc_mlir.dialects.types import I64, Array, Shape
from itc_mlir.frontend.converters.registry import Call, converts, per_axis
from itc_mlir.graph.values import Value
from itc_mlir.sizes import Dim, is_fixed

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
    window, taps = _window(call, *options), list[Array]()  # pyright: ignore[reportArgumentType]
    for axis in range(-_rank(call), 0):
        starts = np.arange(call.shape[axis]) * window.stride[axis] - window.pad_before[axis]
        step = window.dilation[axis]
        first = np.where(starts < 0, starts % step, starts)
        last = np.minimum(starts + window.span[axis], x.shape[axis]) - 1
        last -= (last - first) % step
        taps.append(_taps(first, last, step))
    return max_pool(call, x, *options), _positions_of_maxima(x, taps)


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
    space, is_padded = batched.shape[2:], any(window.pad_before)
    if is_fixed(*space) or divisor or not (ceil_mode or (is_padded and not count_padding)):
        return _unbatched_like(
            x, batched.apply(itc.AvgPoolOp, window, bool(count_padding), divisor)
        )
    rooms = (size - extent for size, extent in zip(window.size, space, strict=True))
    if ceil_mode and not is_padded and all(map(x.builder.symbols.assume, rooms)):
        return _unbatched_like(x, batched.reduce("mean", range(2, batched.rank)))
    sums, counts = batched.apply(itc.AvgPoolOp, window, False, 1), x.builder.constant(1, I64)
    for axis, (extent, pad) in enumerate(zip(space, window.pad_before, strict=True)):
        low, high = (-pad, extent + pad) if count_padding else (0, extent)
        starts = sums.positions(2 + axis) * window.stride[axis] - pad
        counts = counts * ((starts + window.size[axis]).minimum(high) - starts.maximum(low))
    return _unbatched_like(x, sums / counts)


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
        return largest.reshape(call.shape), _position_of_maximum(
            flat, places, flat.shape[-1]
        ).reshape(call.shape)
    pooled, taps = x, list[Array]()
    for axis in range(-_rank(call), 0):
        extent, count = x.shape[axis], call.shape[axis]
        edges = np.arange(count + 1) * extent
        taps.append(_taps(edges[:-1] // count, (edges[1:] - 1) // count, 1))
        windows = pooled.gather(taps[-1], axis).reduce("max", [axis])
        pooled = windows.reshape(
            [n for at, n in enumerate(windows.shape) if at != windows.axis(axis)]
        )
    return pooled, _positions_of_maxima(x, taps)


def _taps(first: Array, last: Array, step: int) -> Array:
    """The positions in each window. A short window repeats its last, which leaves the maximum."""
    offsets = np.arange(0, (last - first).max(initial=0) + 1, step)
    return np.minimum(first[:, None] + offsets, last[:, None])


def _positions_of_maxima(x: Value, taps: list[Array]) -> Value:
    """Where in the flattened space each window has its first maximum, or else its last NaN."""
    rank = len(taps)
    space: Shape = x.shape[-rank:]
    grids = [
        np.expand_dims(tap, [n for n in range(2 * rank) if n % rank != axis])
        for axis, tap in enumerate(taps)
    ]
    flat = np.ravel_multi_index(np.broadcast_arrays(*grids), space)
    positions = x.builder.constant(flat.reshape(*flat.shape[:rank], prod(flat.shape[rank:])), I64)
    windows = x.reshape([*x.shape[:-rank], prod(space)]).gather(positions, -1)
    return _position_of_maximum(windows, positions, prod(space))


def _position_of_maximum(windows: Value, positions: Value, count: Dim) -> Value:
    is_largest = windows.eq(windows.reduce("max", [-1]))
    first = positions.where(is_largest, count).reduce("min", [-1])
    last_nan = positions.where(windows.is_nan(), -1).reduce("max", [-1])
    return last_nan.where(last_nan >= 0, first).reshape(windows.shape[:-1])
