"""Accumulates the statistics of a layer's input, which must be channels-last."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np

from itc_mlir.compiler.calibration import tally
from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I64, Array, Shape, shape_of
from itc_mlir.ir.interpreter.itc.pooling import windows
from itc_mlir.support.errors import ExecutionError
from itc_mlir.transforms.quantization.statistics import (
    EDGES,
    Histogram,
    Moments,
    is_mask,
)

_MOST_PATCHES = 256
"""Neighbouring patches say much the same, so only this many of each image are read."""
_ROWS_AT_ONCE = 512
"""With fewer, adding to the products would take longer than multiplying."""


class HistogramObserver:
    def __init__(self, name: str, channels: int) -> None:
        self._name, self._histogram = name, Histogram.empty(channels)
        # In float32, adding 1 changes nothing from 17 million on.
        self._counts = np.zeros(self._histogram.counts.shape, I64)

    def add(self, input: Array) -> Array:
        """Add a sample.

        Return it with mask values and infinities replaced by zeros, which every range contains.
        """
        histogram = self._histogram
        values = np.ascontiguousarray(input, F32).reshape(-1, len(histogram.low))
        found = tally.survey(values, histogram.low, histogram.high)
        if np.isnan(found.records).any() and np.isnan(values).any():
            raise ExecutionError(f"it gives NaN at the input of {self._name}")
        if is_mask(found.low).any() or is_mask(found.high).any():
            values = np.where(is_mask(values), 0, values)
            found = tally.survey(values, histogram.low, histogram.high)
        if histogram.samples[0]:
            histogram.records += histogram.samples * found.records
        histogram.samples += 1
        before = histogram.exponents()
        histogram.low = np.minimum(histogram.low, found.low)
        histogram.high = np.maximum(histogram.high, found.high)
        exponents = histogram.exponents()
        if histogram.samples[0] > 1 and len(grown := np.flatnonzero(exponents > before)):
            self._counts[grown] = _merged(self._counts[grown], (exponents - before)[grown])
        tally.count(values, np.ldexp(F32.type(EDGES[-1]), -exponents), self._counts)
        return values.reshape(input.shape)

    def result(self) -> Histogram:
        self._histogram.counts[:] = self._counts
        return self._histogram


def _merged(counts: Array, doublings: Array) -> Array:
    """The counts of each channel in bins that are wider by a power of two."""
    bins = np.ceil(np.ldexp(EDGES, -doublings[:, None])) - EDGES[0]
    places = bins.astype(np.intp) + np.arange(0, counts.size, len(EDGES))[:, None]
    return np.bincount(places.reshape(-1), counts.reshape(-1), counts.size).reshape(counts.shape)


class MomentsObserver:
    """Accumulates the first and second moments of a layer's input.

    Until `result`, features are in memory order: by window position, then by channel.
    """

    def __init__(self, ops: Sequence[itc.WeightedOp]) -> None:
        self._moments, self._taps = Moments.empty(ops[0]), prod(shape_of(ops[0].weight)[2:])
        self._windows = [op.window if isinstance(op, itc.ConvOp) else None for op in ops]
        self._patches = dict[int, _Patches]()
        self._waiting = list[Array]()

    def add(self, number: int, input: Array) -> None:
        """Add the input of the layer's op with that number."""
        if window := self._windows[number]:
            patches, space = self._patches.get(number), input.shape[1:-1]
            if patches is None or patches.space != space:
                patches = self._patches[number] = _Patches(window, space)
            features = patches.of(input, start=int(self._moments.count[0]) // 7)
        else:
            features = input.reshape(-1, 1, input.shape[-1])
        self._moments.count += len(features)
        self._waiting.append(features)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._multiply()
        elif not features.flags.owndata:
            self._waiting[-1] = features.copy()

    def result(self) -> Moments:
        if self._waiting:
            self._multiply()
        moments, split = self._moments, (self._taps, self._moments.sums.shape[1] // self._taps)
        sums = moments.sums.reshape(-1, *split).swapaxes(1, 2)
        products = moments.products.reshape(-1, *split, *split).transpose(0, 2, 1, 4, 3)
        return Moments(
            moments.count,
            np.ascontiguousarray(sums).reshape(moments.sums.shape),
            np.ascontiguousarray(products).reshape(moments.products.shape),
        )

    def _multiply(self) -> None:
        moments, waiting, self._waiting = self._moments, self._waiting, []
        blocks, width = moments.sums.shape
        parts = [p.reshape(len(p), self._taps, blocks, -1).transpose(2, 0, 1, 3) for p in waiting]
        joined = parts[0]
        if len(parts) > 1:
            joined = np.empty((blocks, sum(map(len, waiting)), *joined.shape[2:]), F32)
            np.concatenate(parts, 1, out=joined)
        features = joined.reshape(blocks, -1, width)
        moments.sums += np.ones(features.shape[1], F32) @ features
        moments.products += features.swapaxes(1, 2) @ features


class _Patches:
    """Picks evenly spread patches of a convolution's input."""

    def __init__(self, window: itc.Window, space: Shape) -> None:
        self.space, self._positions = space, window.output_size(space)
        numbers = np.arange(prod(space)).reshape(1, 1, *space)
        self._pixels = windows(numbers, window, -1)[0, 0]
        """The number of the pixel under each tap at each position, or -1 for padding."""
        self._step = -(-prod(self._positions) // _MOST_PATCHES)
        while gcd(self._step, self._positions[-1]) > 1:  # Or else it would keep to a few columns.
            self._step += 1

    def of(self, images: Array, start: int) -> Array:
        """As `[patches, taps, channels]`."""
        chosen = np.arange(start % self._step, prod(self._positions), self._step)
        pixels = self._pixels[np.unravel_index(chosen, self._positions)].reshape(len(chosen), -1)
        offsets = np.arange(len(images))[:, None, None] * prod(images.shape[1:-1])
        rows = images.reshape(-1, images.shape[-1])
        patches = rows.take((offsets + pixels).reshape(-1, pixels.shape[1]), axis=0)
        patches.reshape(len(images), *pixels.shape, -1)[:, pixels < 0] = 0
        return patches
