"""What calibration keeps of a layer's input. Its size does not depend on the number of samples."""

from dataclasses import dataclass
from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, Array, shape_of

_HALF = 64
"""A channel's bins on each side of zero."""
EDGES = np.arange(-_HALF, _HALF + 1, dtype=F64)
"""The upper edge of each bin, in bins."""
_LEAST_EXPONENT = -100
_TAIL_DISTANCES, _TAIL_SHARES = np.array([1, 3, 6]), np.array([0.85, 0.14, 0.01])
"""An exponential tail of mean 1, as three points."""
_MASK_MAGNITUDE = 1e9
"""From here on, a value is taken for a mask or for padding that is meant to lose."""

_WIDEST_BLOCK = {itc.LinearOp: 768, itc.ConvOp: 288}


def is_mask(values: Array) -> Array:
    return ~(np.abs(values) < _MASK_MAGNITUDE)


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
        counts, records = np.zeros((channels, len(EDGES)), F32), np.zeros((2, 2, channels))
        return cls(infinite, -infinite, counts, np.zeros(1), records)

    def values(self) -> Array:
        """The value that stands for each of `counts`: the middle, or in an end bin, the extreme."""
        width = np.ldexp(1 / _HALF, self.exponents())[:, None]
        upper, low, high = EDGES * width, self.low[:, None], self.high[:, None]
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

    def exponents(self) -> Array:
        """Of the power of two that each channel's bins span on either side."""
        magnitude = np.maximum(np.maximum(self.high, -self.low), 2.0**_LEAST_EXPONENT)
        return np.frexp(magnitude)[1]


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
        blocks = channels_of(op) * taps // width
        return cls(np.zeros(1), np.zeros((blocks, width)), np.zeros((blocks, width, width), F32))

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
        return cls(Histogram.empty(channels_of(op)), Moments.empty(op))

    def arrays(self) -> dict[str, Array]:
        return vars(self.histogram) | vars(self.moments)


def channels_of(op: itc.WeightedOp) -> int:
    return shape_of(op.input)[1 if isinstance(op, itc.ConvOp) else -1]
