"""Evens out the channels of a layer's input, and moves the difference into its weights.

`W x` is `(W * scale) ((x - shift) / scale) + W shift`, so that one range can serve channels of very
different sizes. It covers both equalization across layers and the smoothing of a transformer's
outliers, and costs nothing at run time, since the producer's epilogue scales and shifts anyway.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F32, F64, Array
from itc_mlir.support.hadamard import hadamard
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.ranges import Distribution, least_error
from itc_mlir.transforms.quantization.recipe import Settings
from itc_mlir.transforms.quantization.statistics import Histogram, Statistics

_STRENGTHS = (0.25, 0.5, 0.75)
"""Short of 1, so that a channel that calibration saw quiet keeps room to be louder."""
_QUIETEST = 1.0
"""No channel is taken for quieter than this share of the median one."""
_MOST_ROWS = 256


@dataclass(frozen=True, eq=False)
class Equalization:
    """The layer reads `(x - shift) / scale`. Both have one entry per channel."""

    scale: Array
    shift: Array
    rotation: int = 1
    """So many neighbouring channels are then multiplied by a Hadamard matrix."""

    @classmethod
    def identity(cls, channels: int) -> "Equalization":
        return cls(np.ones(channels, F32), np.zeros(channels, F32))

    def aligned(self, step: Array) -> "Equalization":
        """Shift by whole steps, so that zero stays exact. Most of a GELU's results are near it."""
        unit = self.scale * step
        return Equalization(self.scale, np.rint(self.shift / unit) * unit)

    def applied_to(self, input: Distribution) -> Distribution:
        scale, shift = self.scale[:, None], self.shift[:, None]
        limits = (np.array(input.limits) - shift) / scale
        return Distribution(
            (input.values - shift) / scale,
            input.counts,
            input.importance * self.scale.astype(F64) ** 2,
            (limits[:, 0].max(), limits[:, 1].min()) if not shift.any() else (-np.inf, np.inf),
        )

    def of_inputs(self, rows: Array) -> Array:
        """What the layer reads, for rows of channels."""
        return self.rotated((rows - self.shift) / self.scale, -1)

    def of_filters(self, filters: Array) -> Array:
        """The weights that undo it, in the shape of `Layer.filters`."""
        scale = self.scale.reshape(len(filters), 1, -1, 1) / F32.type(self.rotation)
        return self.rotated(filters * scale, 2)

    def rotated(self, array: Array, axis: int) -> Array:
        if self.rotation == 1:
            return array
        last = np.moveaxis(array, axis, -1)
        mixed = last.reshape(-1, self.rotation) @ hadamard(self.rotation)
        return np.moveaxis(mixed.reshape(last.shape), -1, axis)

    def bias_of(self, layer: Layer) -> Array | None:
        if not self.shift.any():
            return layer.bias
        moved = layer.filters.sum(3) @ self.shift.astype(F64).reshape(layer.groups, -1, 1)
        return (moved.reshape(-1) + (0 if layer.bias is None else layer.bias)).astype(F32)


Reader = tuple[Layer, Settings, Statistics]


def equalize(readers: Sequence[Reader], input: Distribution) -> Equalization:
    """The equalization that adds the least noise to the readers of a tensor with a static range."""
    _, settings, statistics = readers[0]
    # Padding holds zeros.
    may_shift = not any(layer.is_padded for layer, _, _ in readers)
    weights = [_WeightNoise(*reader) for reader in readers]

    def noise(candidate: Equalization) -> float:
        of_input = least_error(candidate.applied_to(input), settings.activation_bits)[2]
        return of_input + sum(weight.noise(candidate.scale) for weight in weights)

    return min(_candidates(statistics.histogram, may_shift), key=noise)


def _candidates(histogram: Histogram, may_shift: bool) -> Iterator[Equalization]:
    """In each, the widest channel keeps its scale, and its range holds all the others."""
    low, high = histogram.low.astype(F64), histogram.high.astype(F64)
    yield Equalization.identity(len(low))
    shifts = may_shift and low.min() < 0
    widths = high - low if shifts else _widths_around_zero(low, high)
    if len(widths) == 1 or not widths.any():
        return
    widths = np.maximum(widths, _QUIETEST * np.median(widths[widths > 0]))
    for strength in (0, *_STRENGTHS) if shifts else _STRENGTHS:
        scale = (widths / widths.max()) ** strength
        shift = _centres(histogram, scale * widths.max()) if shifts else np.zeros_like(scale)
        yield Equalization(scale.astype(F32), shift.astype(F32))


def _widths_around_zero(low: Array, high: Array) -> Array:
    """The width of range that each channel needs, when all must share one zero point."""
    below, above = max(-low.min(), 0), max(high.max(), 0)
    shares = np.maximum(-low / (below or np.inf), high / (above or np.inf))
    return np.maximum(shares, 0) * (below + above)


def _centres(histogram: Histogram, room: Array) -> Array:
    """Give the spare room to the side on which the tensor has its longer tails."""
    low, high, counts = histogram.low, histogram.high, histogram.counts
    means = (histogram.values() * counts).sum(1) / counts.sum(1)
    share_below = (means - low).sum() / (high - low).sum()
    return low - (room - (high - low)) * share_below + room / 2


class _WeightNoise:
    """The squared error that rounding the weights adds, if its parts are independent."""

    def __init__(self, layer: Layer, settings: Settings, statistics: Statistics) -> None:
        groups, outputs, channels, _ = layer.filters.shape
        rows = layer.filters[:, :: -(-outputs // _MOST_ROWS)]
        grouped = settings.granularity == "group" and channels % settings.group_size == 0
        self._span = settings.group_size if grouped else channels
        self._peaks = np.abs(rows).max(3).astype(F64)
        self._factor = outputs / rows.shape[1] / 3 / 4**settings.weight_bits
        self._variance = statistics.moments.variance().reshape(groups, 1, channels, -1).sum(3)

    def noise(self, scale: Array) -> float:
        groups, rows, _ = self._peaks.shape
        scale = scale.reshape(groups, 1, -1)
        peaks = (self._peaks * scale).reshape(groups, rows, -1, self._span).max(3)
        power = (self._variance / scale**2).reshape(groups, 1, -1, self._span).sum(3)
        return float((peaks**2 * power).sum() * self._factor)
