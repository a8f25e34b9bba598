"""Works out every number of a quantized model, without touching the module."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.types import F32, I16, Array
from itc_mlir.errors import InputError
from itc_mlir.transforms.quantization.calibration import Calibration, statistics_of
from itc_mlir.transforms.quantization.equalization import Equalization, equalize, importance_of
from itc_mlir.transforms.quantization.layers import Layer, find_layers
from itc_mlir.transforms.quantization.ranges import choose_range, encoding
from itc_mlir.transforms.quantization.recipe import Recipe, Settings
from itc_mlir.transforms.quantization.statistics import Moments
from itc_mlir.transforms.quantization.weights import Grid, choose_grid, round_with_feedback

_LEAST_GROUP = 8


@dataclass(frozen=True, eq=False)
class StaticRange:
    scale: Array
    zero_point: Array


@dataclass(frozen=True)
class DynamicRange:
    bits: int
    group: int | None
    """The features that share a range, or None for all of a row or of an image."""


@dataclass(frozen=True, eq=False)
class InputPlan:
    """Layers that read one tensor with the same settings share this object."""

    name: str
    equalization: Equalization
    range: StaticRange | DynamicRange


@dataclass(frozen=True, eq=False)
class LayerPlan:
    fingerprint: str
    input: InputPlan
    weight: Array
    """Integers, in the float weight's shape."""
    grid: Grid
    bias: Array | None


Plan = dict[str, LayerPlan]
"""By layer name. The layers that are left out stay in float."""


class Planner:
    """Plans recipes for one model. A layer is worked out once for each of its settings."""

    def __init__(self, calibration: Calibration | None) -> None:
        self._calibration = calibration
        self._planned = dict[Hashable, Plan]()

    def plan(self, module: ModuleOp, recipe: Recipe) -> Plan:
        layers = find_layers(module)
        recipe.check_against(layers)
        by_input = defaultdict[Hashable, dict[Layer, Settings]](dict)
        for layer in layers:
            if not (settings := recipe.settings_of(layer)).float:
                by_input[_input_key(layer, settings)][layer] = settings
        plan = Plan()
        for siblings in by_input.values():
            key = tuple((one.name, one.fingerprint, siblings[one]) for one in siblings)
            if key not in self._planned:
                self._planned[key] = self._plan_siblings(siblings)
            plan |= self._planned[key]
        return plan

    def _plan_siblings(self, siblings: dict[Layer, Settings]) -> Plan:
        first, settings = next(iter(siblings.items()))
        equalization = Equalization.identity(first.groups * first.filters.shape[2])
        if self._calibration is None:
            moments = dict.fromkeys(siblings)
        else:
            readers = [(x, siblings[x], statistics_of(self._calibration, x)) for x in siblings]
            moments = {layer: statistics.moments for layer, _, statistics in readers}
            equalization = equalize(readers) if settings.equalize else equalization
        range_ = self._range(list(siblings), settings, equalization)
        if isinstance(range_, StaticRange):
            equalization = equalization.aligned(range_.scale)
        input = InputPlan(f"{first.name}.input", equalization, range_)
        return {one.name: _plan_layer(one, siblings[one], input, moments[one]) for one in siblings}

    def _range(
        self, layers: Sequence[Layer], settings: Settings, equalization: Equalization
    ) -> StaticRange | DynamicRange:
        bits = settings.activation_bits
        if settings.is_dynamic:
            return DynamicRange(bits, _group_size(layers[0], settings) if bits == 8 else None)
        if self._calibration is None:
            raise InputError(
                f"quantizing {layers[0].name} needs calibration data\n"
                "hint: give a few dozen real inputs, or use w8a8-dynamic, which needs none"
            )
        histogram = statistics_of(self._calibration, layers[0]).histogram
        values = (histogram.values() - equalization.shift[:, None]) / equalization.scale[:, None]
        importance = np.sum([importance_of(one.filters) for one in layers], 0)
        importance *= equalization.scale**2
        low, high = choose_range(settings.range, values, histogram.counts, importance, bits)
        return StaticRange(*encoding(low, high, bits, settings.symmetric))


def _input_key(layer: Layer, settings: Settings) -> Hashable:
    how = (settings.activation_bits, settings.range, settings.symmetric, settings.equalize)
    group = settings.group_size if settings.is_dynamic else None
    return (*(op.input for op in layer.ops), "conv" in layer.kinds, *how, group)


def _group_size(layer: Layer, settings: Settings) -> int | None:
    """Only linears have kernels for groups, which must fill a row."""
    size = gcd(layer.weight.shape[1], settings.group_size)
    return size if "linear" in layer.kinds and size >= _LEAST_GROUP else None


def _plan_layer(
    layer: Layer, settings: Settings, input: InputPlan, moments: Moments | None
) -> LayerPlan:
    equalization = input.equalization
    matrix = equalization.filters_of(layer).reshape(len(layer.weight), -1)
    bias, taps = equalization.bias_of(layer), layer.filters.shape[3]
    scale, shift = (array.repeat(taps) for array in (equalization.scale, equalization.shift))
    power = np.ones_like(scale) if moments is None else moments.variance().reshape(-1) / scale**2
    grid = _grid(layer, settings, matrix, power.astype(F32).reshape(layer.groups, -1))
    if moments is None or settings.rounding == "nearest":
        steps = grid.rounded(grid.steps(matrix))
    else:
        by_block = scale.reshape(moments.sums.shape)
        covariance = moments.covariance() / (by_block[:, :, None] * by_block[:, None, :])
        steps = round_with_feedback(matrix, grid, covariance, moments.count[0], layer.groups)
    if moments is not None:
        # The mean of the error that rounding leaves is a constant, so the bias can cancel it.
        mean = ((moments.mean().reshape(-1) - shift) / scale).astype(F32)
        errors = (matrix - grid.values(steps)).reshape(layer.groups, -1, matrix.shape[1])
        correction = (errors @ mean.reshape(layer.groups, -1, 1)).reshape(-1)
        bias = correction if bias is None else bias + correction
    weight = steps.astype(I16).astype(grid.zero_point.dtype, order="C").reshape(layer.weight.shape)
    return LayerPlan(layer.fingerprint, input, weight, grid, bias)


def _grid(layer: Layer, settings: Settings, matrix: Array, power: Array) -> Grid:
    granularity, span = settings.granularity, matrix.shape[1]
    if granularity == "group":
        group = _group_size(layer, settings)
        if group and settings.activation_bits == 16:
            raise InputError(
                f"{layer.name} cannot have both grouped weights and 16-bit activations\n"
                'hint: set its "granularity" to "channel"'
            )
        granularity, span = ("group", group) if group else ("channel", span)
    return choose_grid(matrix, settings.weight_bits, granularity, span, power)
