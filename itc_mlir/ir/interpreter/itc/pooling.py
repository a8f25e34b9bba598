"""Sliding windows, and pooling over them."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, FLOATS, Array, integer_range
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.itc.movement import pad, strided_slices


def windows(x: Array, window: itc.Window, fill: float) -> Array:
    """View `[batch, channels, *space]` as `[batch, channels, *positions, *window]`."""
    space = x.shape[2:]
    padded = pad(x, window.pad_before, window.reach_after(space), fill)
    spans = sliding_window_view(padded, window.span, tuple(range(2, x.ndim)))  # pyright: ignore
    counts, steps = window.output_size(space) + window.size, window.stride + window.dilation
    return spans[:, :, *strided_slices((0,) * len(counts), counts, steps)]


def _taps(x: Array, window: itc.Window, fill: float) -> Iterator[Array]:
    """One element of every window at a time, since NumPy is slow to reduce short axes."""
    view = windows(x, window, fill)
    return (view[..., *tap] for tap in np.ndindex(window.size))


@semantics.register
def _max_pool(op: itc.MaxPoolOp, x: Array) -> Array:
    lowest = -np.inf if x.dtype in FLOATS else integer_range(x.dtype)[0]
    return reduce(np.maximum, _taps(x, op.window, lowest))


@semantics.register
def _avg_pool(op: itc.AvgPoolOp, x: Array) -> Array:
    return (reduce(np.add, _taps(x.astype(F64), op.window, 0)) / op.divisors()).astype(x.dtype)


@semantics.register
def _adaptive_avg_pool(op: itc.AdaptiveAvgPoolOp, x: Array) -> Array:
    pooled = x.astype(F64)
    for axis in range(2, x.ndim):
        rows = np.moveaxis(pooled, axis, 0)
        starts, ends = op.bounds(axis)
        means = np.empty((len(starts), *rows.shape[1:]))
        for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
            means[position] = rows[start:end].mean(axis=0)
        pooled = np.moveaxis(means, 0, axis)
    return pooled.astype(x.dtype)
