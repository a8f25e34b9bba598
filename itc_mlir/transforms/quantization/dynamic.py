"""Plans the input of layers whose ranges are found at run time.

A range is only as fine as its largest value allows. So each row or pixel gets ranges of its own,
the channels are evened out against the weights, and a rotation spreads what outliers remain.
"""

from collections.abc import Sequence
from math import gcd

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, Array
from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.equalization import Equalization
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.plan import DynamicRange, InputPlan
from itc_mlir.transforms.quantization.recipe import Settings

LEAST_GROUP = 8
_ROTATION = 32
_LEAST_WINOGRAD_CHANNELS = 64
_MOST_FILTERS = 512
_MOST_TRIED_ROWS = 32
_WEAKEST_COLUMN = 0.01
"""Of the median one. A channel that the weights ignore must not be scaled to nothing."""


def ranges_for(layer: Layer, settings: Settings) -> tuple[DynamicRange, ...]:
    """The ranges that have kernels, from the fastest to the finest."""
    bits, signed, channels = settings.activation_bits, layer.limits[0] < 0, layer.weight.shape[1]
    size = gcd(channels, settings.group_size)
    finest = DynamicRange(bits, size if bits == 8 and size >= LEAST_GROUP else None, signed)
    if not isinstance(op := layer.ops[0], itc.ConvOp):
        return (finest,)
    pixel, image = (DynamicRange(bits, None, signed, per_image) for per_image in (False, True))
    if layer.groups > 1:
        return (image,)
    if all(isinstance(one, itc.ConvOp) and one.is_pointwise for one in layer.ops):
        return pixel, finest
    if bits > 8:
        return (image,)
    is_winograd = (op.window.size, op.window.stride) == ((3, 3), (1, 1))
    if (is_thin(layer) and len(op.window.size) > 1) or (
        is_winograd and channels >= _LEAST_WINOGRAD_CHANNELS
    ):
        return image, finest
    return (finest,)


def is_thin(layer: Layer) -> bool:
    """Whether a pixel gives a convolution too few channels to pay for a range of its own."""
    return layer.groups > 1 or layer.weight.shape[1] < LEAST_GROUP


def plan_input(
    layers: Sequence[Layer],
    settings: Settings,
    range_: DynamicRange,
    power: Array | None,
    block: int,
) -> InputPlan:
    """`power` is each channel's mean square, if known. Rotations stay in a `block` of channels."""
    name, channels = f"{layers[0].name}.input", layers[0].groups * layers[0].weight.shape[1]
    if not settings.equalize:
        return InputPlan(name, Equalization.identity(channels), range_)
    columns = np.sqrt(sum(map(_column_power, layers)))
    scale = _at_least(columns, _WEAKEST_COLUMN) ** -0.5
    if power is not None:
        # A channel that was quiet so far keeps room to be louder.
        scale *= _at_least(np.sqrt(power), 1) ** 0.5
    scale /= np.median(scale)
    if (rotation := gcd(range_.group or 1, _ROTATION, block)) > 1:
        # Without random signs, the mean of a group would gather in its first member.
        scale *= np.random.default_rng(0).choice([-1, 1], channels)
    return InputPlan(
        name, Equalization(scale.astype(F32), np.zeros(channels, F32), rotation), range_
    )


def _column_power(layer: Layer) -> Array:
    filters = _some_filters(layer)
    return np.einsum("goct,goct->gc", filters, filters, dtype=F64).reshape(-1) * _stride(layer)


def _stride(layer: Layer) -> int:
    return 1 if layer.groups > 1 else -(-len(layer.weight) // _MOST_FILTERS)


def _some_filters(layer: Layer) -> Array:
    return layer.as_filters(layer.weight[:: _stride(layer)])


def _at_least(sizes: Array, share_of_median: float) -> Array:
    floor = share_of_median * max(np.median(sizes), 0.1 * sizes.mean())
    return np.maximum(sizes, floor or 1)


def mean_and_power(rows: Array) -> tuple[Array, Array]:
    """Of each channel. Errors count against their own row, so a loud row counts for no more."""
    squares = np.square(rows, dtype=F64)
    loudness = squares.sum(1)
    shares = 1 / np.maximum(loudness, np.median(loudness) + np.finfo(F32).tiny)
    return np.average(rows, 0, shares), np.average(squares, 0, shares)


def rounding_sqnr(layer: Layer, input: InputPlan, rows: Array) -> float:
    """What rounding its input leaves of an ungrouped layer's result, each row counting alike."""
    range_, equalization = input.range, input.equalization
    assert isinstance(range_, DynamicRange)
    inputs = equalization.of_inputs(rows).astype(F64)
    groups = inputs.reshape(len(rows), -1, range_.group or rows.shape[1])
    peaks = np.abs(groups).max(None if range_.per_image else 2, keepdims=True)
    steps = peaks / (2 ** (range_.bits - bool(range_.signed or range_.group)) - 1) + 1e-300
    errors = (np.rint(groups / steps) * steps - groups).reshape(inputs.shape)
    filters = equalization.of_filters(_some_filters(layer)[:, :64])
    matrix, tried = (
        filters[0].swapaxes(0, 1).reshape(rows.shape[1], -1),
        -(-len(rows) // _MOST_TRIED_ROWS),
    )
    signal, noise = (np.square(x[::tried] @ matrix).sum(1) for x in (inputs, errors))
    return decibels(1, float(np.minimum(noise / (signal + 1e-300), 1).mean()))
