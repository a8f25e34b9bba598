"""Evens out the channels of a layer's input, and moves the difference into its weights.

`W x` is `(W * scale) ((x - shift) / scale) + W shift`, so that one range can serve channels of very
different sizes. It covers both equalization across layers and the smoothing of a transformer's
outliers, and costs nothing at run time, since the producer's epilogue scales and shifts anyway.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F32, F64, Array
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.recipe import Settings
from itc_mlir.transforms.quantization.statistics import Histogram, Statistics

_STRENGTHS = (0.25, 0.5, 0.75)
"""Short of 1, so that a channel that calibration saw quiet keeps room to be louder."""
_QUIETEST = 0.5
"""No channel is taken for quieter than this share of the median one."""
_MOST_ROWS = 256


@dataclass(frozen=True, eq=False)
class Equalization:
    """The layer reads `(x - shift) / scale`. Both have one entry per channel."""

    scale: Array
    shift: Array

    @classmethod
    def identity(cls, channels: int) -> "Equalization":
        return cls(np.ones(channels, F32), np.zeros(channels, F32))

    def aligned(self, step: Array) -> "Equalization":
        """Shift by whole steps, so that zero stays exact. Most of a GELU's results are near it."""
        unit = self.scale * step
        return Equalization(self.scale, np.rint(self.shift / unit) * unit)

    def filters_of(self, layer: Layer) -> Array:
        return layer.filters * self.scale.reshape(layer.groups, 1, -1, 1)

    def bias_of(self, layer: Layer) -> Array | None:
        if not self.shift.any():
            return layer.bias
        moved = layer.filters.sum(3) @ self.shift.astype(F64).reshape(layer.groups, -1, 1)
        return (moved.reshape(-1) + (0 if layer.bias is None else layer.bias)).astype(F32)


Reader = tuple[Layer, Settings, Statistics]


def equalize(readers: Sequence[Reader]) -> Equalization:
    """The equalization of one tensor that adds the least noise to the layers that read it."""
    _, settings, statistics = readers[0]
    histogram = statistics.histogram
    low, high = histogram.low.astype(F64), histogram.high.astype(F64)
    # Padding holds zeros, and a ReLU's zeros are exact only while they stay at zero.
    shifts = low.min() < 0 and not any(layer.is_padded for layer, _, _ in readers)
    shifts = shifts and not settings.is_dynamic
    widths = high - low if shifts else _widths_around_zero(low, high)
    if len(widths) == 1 or not widths.any():
        return Equalization.identity(len(widths))
    floored = np.maximum(widths, _QUIETEST * np.median(widths[widths > 0]))
    models = [_NoiseModel(*reader) for reader in readers]
    scale = min(
        _candidates(floored / floored.max(), sum(model.importance for model in models)),
        key=lambda scale: sum(model.noise(scale, floored) for model in models),
    )
    shift = _centres(histogram, scale * floored.max()) if shifts else np.zeros_like(scale)
    return Equalization(scale.astype(F32), shift.astype(F32))


def importance_of(filters: Array) -> Array:
    """How much of each input channel's squared error reaches the result."""
    return np.einsum("goct,goct->gc", filters, filters).reshape(-1).astype(F64)


def _widths_around_zero(low: Array, high: Array) -> Array:
    """The width of range that each channel needs, when all must share one zero point."""
    below, above = max(-low.min(), 0), max(high.max(), 0)
    shares = np.maximum(-low / (below or np.inf), high / (above or np.inf))
    return np.maximum(shares, 0) * (below + above)


def _candidates(widths: Array, importance: Array) -> Iterator[Array]:
    """Scales under which the tensor's range stays what it was, and holds every channel."""
    yield np.ones_like(widths)
    for strength in _STRENGTHS:
        yield widths**strength


def _centres(histogram: Histogram, room: Array) -> Array:
    """Give the spare room to the side on which the tensor has its longer tails."""
    low, high, counts = histogram.low, histogram.high, histogram.counts
    means = (histogram.values() * counts).sum(1) / counts.sum(1)
    share_below = (means - low).sum() / (high - low).sum()
    return low - (room - (high - low)) * share_below + room / 2


class _NoiseModel:
    """Predicts a layer's squared error, taking rounding errors for uniform and independent."""

    def __init__(self, layer: Layer, settings: Settings, statistics: Statistics) -> None:
        filters = layer.filters
        rows = filters[:, :: -(-filters.shape[1] // _MOST_ROWS)]
        self._settings = settings
        self._peaks = np.abs(rows).max(3)
        self._rows_per_peak = filters.shape[1] / rows.shape[1]
        self._variance = statistics.moments.variance().reshape(layer.groups, filters.shape[2], -1)
        counts, values = statistics.histogram.counts, statistics.histogram.values()
        self.importance = importance_of(filters) * (counts * (values != 0)).sum(1) / counts.sum(1)

    def noise(self, scale: Array, widths: Array) -> float:
        settings, (groups, rows, channels) = self._settings, self._peaks.shape
        ranges = np.full_like(scale, widths.max())
        if settings.is_dynamic and channels % settings.group_size == 0:
            ranges = (widths / scale).reshape(-1, settings.group_size).max(1)
            ranges = ranges.repeat(settings.group_size)
        of_inputs = (self.importance * (ranges * scale) ** 2).sum() / 4**settings.activation_bits
        grouped = settings.granularity == "group" and channels % settings.group_size == 0
        size, by_group = settings.group_size if grouped else channels, scale.reshape(groups, 1, -1)
        peaks = (self._peaks * by_group).reshape(groups, rows, -1, size).max(3)
        power = (self._variance.sum(2)[:, None] / by_group**2).reshape(groups, 1, -1, size).sum(3)
        of_weights = (4 * peaks**2 * power).sum() * self._rows_per_peak / 4**settings.weight_bits
        return float(of_inputs + of_weights)
