"""What calibration keeps of a layer's input. Its size does not depend on the number of samples."""

from dataclasses import dataclass
from math import gcd, prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, Array, shape_of
from itc_mlir.interpreter.itc.pooling import windows

_HALF = 64
"""A channel's bins on each side of zero."""
_BINS = 2 * _HALF + 1
_LEAST_EXPONENT = -100
_TAIL_DISTANCES, _TAIL_SHARES = np.array([1, 3, 6]), np.array([0.85, 0.14, 0.01])
"""An exponential tail of mean 1, as three points."""
_MASK_MAGNITUDE = 1e9
"""From here on, a value is taken for a mask or for padding that is meant to lose."""

_MOST_PATCHES = 256
"""Neighbouring patches say much the same, so only this many of each image are read."""
_WIDEST_BLOCK = {itc.LinearOp: 768, itc.ConvOp: 288}


def is_mask(values: Array) -> Array:
    return ~(np.abs(values) < _MASK_MAGNITUDE)


def _without_masks(values: Array) -> Array:
    """Masks and infinities become zeros, which every range holds anyway."""
    if max(values.max(), -values.min()) < _MASK_MAGNITUDE:
        return values
    return np.where(is_mask(values), 0, values)


@dataclass(eq=False)
class Histogram:
    """The extremes and a histogram of each channel, so that channels can be rescaled afterwards.

    A channel's bins span the next power of two, so when that grows they merge exactly. Each bin
    includes its upper edge, which gives the zeros of a ReLU a bin of their own.
    """

    low: Array
    high: Array
    counts: Array
    samples: Array
    records: Array
    """How often, and by what squares, values passed the extremes of the samples before them.

    It is `[below or above, count or sum of squares, channels]`. Such a record gets rarer with each
    sample, so each is weighted by the number of samples before it.
    """

    @classmethod
    def empty(cls, channels: int) -> "Histogram":
        infinite = np.full(channels, np.inf, F32)
        counts, records = np.zeros((channels, _BINS), F32), np.zeros((2, 2, channels))
        return cls(infinite, -infinite, counts, np.zeros(1), records)

    def add(self, values: Array) -> None:
        """`values` is `[outer, channels, inner]`."""
        before, low, high = self._exponents(), values.min((0, 2)), values.max((0, 2))
        if self.samples[0]:
            self._note_records(0, values, self.low, low < self.low)
            self._note_records(1, values, self.high, high > self.high)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.samples += 1
        exponents = self._exponents()
        if len(grown := np.flatnonzero(exponents > before)):
            merged = np.ceil(np.ldexp(_edges(), (before - exponents)[grown, None]))
            self.counts[grown] = _count(merged[None], self.counts[grown].reshape(-1))
        bins = values * np.ldexp(F32.type(_HALF), -exponents)[:, None]
        self.counts += _count(np.ceil(bins, out=bins))

    def values(self) -> Array:
        """The value that stands for each of `counts`: the middle, or in an end bin, the extreme."""
        width = np.ldexp(1 / _HALF, self._exponents())[:, None]
        upper, low, high = _edges() * width, self.low[:, None], self.high[:, None]
        return np.where(upper >= high, high, np.where(upper - width < low, low, upper - width / 2))

    def forecast(self) -> tuple[Array, Array]:
        """Values beyond the extremes, and their counts, that as many new samples would bring.

        A few dozen samples leave the extremes of single channels uncertain, and a range that
        only just held them would lose far more by clipping than it gained in precision.
        """
        counts, squares = self.records[:, 0], self.records[:, 1]
        excess = np.sqrt(squares / np.maximum(2 * counts, 1))[..., None] * _TAIL_DISTANCES
        values = np.hstack([self.low[:, None] - excess[0], self.high[:, None] + excess[1]])
        return values, np.hstack([*(counts[..., None] * _TAIL_SHARES / self.samples)])

    def _note_records(self, side: int, values: Array, extremes: Array, broken: Array) -> None:
        excess = values[:, broken] - extremes[broken, None]
        excess = np.maximum(excess if side else -excess, 0).astype(F64)
        totals = [np.count_nonzero(excess, (0, 2)), np.square(excess).sum((0, 2))]
        self.records[side][:, broken] += self.samples * np.array(totals)

    def _exponents(self) -> Array:
        magnitude = np.maximum(np.maximum(self.high, -self.low), 2.0**_LEAST_EXPONENT)
        return np.frexp(magnitude)[1]


def _edges() -> Array:
    return np.arange(-_HALF, _HALF + 1, dtype=F64)


def _count(bins: Array, weights: Array | None = None) -> Array:
    channels = bins.shape[1]
    indices = bins.astype(np.intp)
    indices += (np.arange(channels) * _BINS + _HALF)[:, None]
    return np.bincount(indices.reshape(-1), weights, channels * _BINS).reshape(channels, _BINS)


@dataclass(eq=False)
class Moments:
    """Sums of the features that a layer multiplies by its weights, and of their products.

    Products are kept only within blocks of neighbouring features, which bounds time and memory.
    """

    count: Array
    sums: Array
    """`[blocks, features of a block]`"""
    products: Array

    @classmethod
    def empty(cls, op: itc.WeightedOp) -> "Moments":
        _, channels, *window = shape_of(op.weight)
        taps, widest = prod(window), _WIDEST_BLOCK[itc.LinearOp if prod(window) == 1 else type(op)]
        most = max(1, min(channels, widest // taps))
        width = taps * next(n for n in range(most, 0, -1) if channels % n == 0)
        blocks = as_channels_shape(op)[1] * taps // width
        return cls(np.zeros(1), np.zeros((blocks, width)), np.zeros((blocks, width, width), F32))

    def add(self, features: Array) -> None:
        """`features` has one column for each position."""
        blocks = features.reshape(*self.sums.shape, -1)
        self.count += blocks.shape[2]
        self.sums += blocks.sum(2)
        self.products += blocks @ blocks.swapaxes(1, 2)

    def mean(self) -> Array:
        return self.sums / self.count

    def covariance(self) -> Array:
        mean = self.mean()
        return self.products / self.count - mean[:, :, None] * mean[:, None, :]

    def variance(self) -> Array:
        squares = self.products.diagonal(axis1=1, axis2=2) / self.count
        return np.maximum(squares - self.mean() ** 2, 0)


@dataclass(eq=False)
class Statistics:
    histogram: Histogram
    moments: Moments

    @classmethod
    def empty(cls, op: itc.WeightedOp) -> "Statistics":
        return cls(Histogram.empty(as_channels_shape(op)[1]), Moments.empty(op))

    def arrays(self) -> dict[str, Array]:
        return vars(self.histogram) | vars(self.moments)

    def add(self, op: itc.WeightedOp, input: Array) -> None:
        input = _without_masks(input)
        self.histogram.add(input.reshape(as_channels_shape(op)))
        if isinstance(op, itc.ConvOp):
            self.moments.add(_patches(op, input, start=int(self.moments.count[0]) // 7))
        else:
            self.moments.add(input.reshape(-1, input.shape[-1]).T)


def as_channels_shape(op: itc.WeightedOp) -> tuple[int, int, int]:
    """The op's input as `[outer, channels, inner]`."""
    shape = shape_of(op.input)
    axis = 1 if isinstance(op, itc.ConvOp) else len(shape) - 1
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def _patches(op: itc.ConvOp, input: Array, start: int) -> Array:
    """Evenly spread patches, as `[channels * taps, patches]`."""
    space = shape_of(op.result)[2:]
    step = -(-prod(space) // _MOST_PATCHES)
    while gcd(step, space[-1]) > 1:  # Or else it would keep to a few columns.
        step += 1
    chosen = np.unravel_index(np.arange(start % step, prod(space), step), space)
    patches = windows(input, op.window, 0)[:, :, *chosen]
    by_feature = np.moveaxis(patches, (0, 2), (-2, -1))
    return by_feature.reshape(-1, len(input) * len(chosen[0]))
