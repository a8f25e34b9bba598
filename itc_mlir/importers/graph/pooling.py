"""Average pooling over a space that may vary, and the positions of maxima."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.window import Window
from itc_mlir.dialects.types import I64, Array, Shape
from itc_mlir.importers.graph.values import Value
from itc_mlir.support.sizes import Dim, NeedsFixedSize, is_fixed, symbols_in


def average_pool(
    x: Value, window: Window, count_padding: bool, divisor: int | None = None
) -> Value:
    space, is_padded = x.shape[2:], any(window.pad_before + window.pad_after)
    if is_fixed(*space) or divisor or not (window.ceil_mode or (is_padded and not count_padding)):
        return x.apply(itc.AvgPoolOp, window, count_padding, divisor)
    if max(window.dilation) > 1:
        raise NeedsFixedSize(symbols_in(*space))
    rooms = (size - extent for size, extent in zip(window.size, space, strict=True))
    if window.ceil_mode and not is_padded and all(map(x.builder.symbols.assume, rooms)):
        return x.reduce("mean", range(2, x.rank))
    sums, counts = x.apply(itc.AvgPoolOp, window, False, 1), x.builder.constant(1, I64)
    for axis, (extent, pad) in enumerate(zip(space, window.pad_before, strict=True)):
        low, high = (-pad, extent + window.pad_after[axis]) if count_padding else (0, extent)
        starts = sums.positions(2 + axis) * window.stride[axis] - pad
        counts = counts * ((starts + window.size[axis]).minimum(high) - starts.maximum(low))
    return sums / counts


def positions_in_windows(x: Value, window: Window, pooled: Shape) -> Value:
    """The indices that go with a max pool whose result has the shape `pooled`."""
    taps = list[Array]()
    for axis in range(-len(window.size), 0):
        starts = np.arange(pooled[axis]) * window.stride[axis] - window.pad_before[axis]
        step = window.dilation[axis]
        first = np.where(starts < 0, starts % step, starts)
        last = np.minimum(starts + window.span[axis], x.shape[axis]) - 1
        last -= (last - first) % step
        taps.append(window_taps(first, last, step))
    return positions_of_maxima(x, taps)


def window_taps(first: Array, last: Array, step: int) -> Array:
    """The positions in each window. A short window repeats its last, which leaves the maximum."""
    offsets = np.arange(0, (last - first).max(initial=0) + 1, step)
    return np.minimum(first[:, None] + offsets, last[:, None])


def positions_of_maxima(x: Value, taps: list[Array]) -> Value:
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
    return position_of_maximum(windows, positions, prod(space))


def position_of_maximum(windows: Value, positions: Value, count: Dim) -> Value:
    is_largest = windows.eq(windows.reduce("max", [-1]))
    first = positions.where(is_largest, count).reduce("min", [-1])
    last_nan = positions.where(windows.is_nan(), -1).reduce("max", [-1])
    return last_nan.where(last_nan >= 0, first).reshape(windows.shape[:-1])
