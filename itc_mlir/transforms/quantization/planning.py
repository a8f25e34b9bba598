"""Works out every number of a quantized model, without touching the module."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import gcd

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects.types import F32, F64, I16, Array
from itc_mlir.ir.interpreter.threads import numpy_pool
from itc_mlir.support.errors import InputError
from itc_mlir.support.progress import progress
from itc_mlir.transforms.quantization.calibration import Calibration, statistics_of
from itc_mlir.transforms.quantization.equalization import Equalization, Reader, equalize
from itc_mlir.transforms.quantization.headroom import scale_for_headroom, within_headroom
from itc_mlir.transforms.quantization.layers import Layer, find_layers
from itc_mlir.transforms.quantization.ranges import Distribution, choose_range, encoding
from itc_mlir.transforms.quantization.recipe import Recipe, Settings
from itc_mlir.transforms.quantization.statistics import Moments
from itc_mlir.transforms.quantization.weights import Grid, choose_grid, round_with_feedback

_LEAST_GROUP = 8
_MOST_WIDENED = 1 << 20
_LEAST_IMPORTANCE = 0.25


@dataclass(frozen=True, eq=False)
class StaticRange:
    scale: Array
    zero_point: Array
    symmetric: bool = False


@dataclass(frozen=True)
class DynamicRange:
    bits: int
    group: int | None
    """The features that share a range, or None for all of a row or of an image."""
    signed: bool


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

    @property
    def input_name(self) -> str:
        return self.input.name


@dataclass(frozen=True)
class Bfloat16Plan:
    """The layer's input and weight are rounded to bfloat16, which takes no further numbers."""

    fingerprint: str
    input_name: str


Plan = dict[str, LayerPlan | Bfloat16Plan]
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
        rounded, input_names = Plan(), dict[SSAValue, str]()
        for layer in layers:
            if (settings := recipe.settings_of(layer)).is_integer:
                by_input[_input_key(layer, settings)][layer] = settings
            # A depthwise convolution has no sum over channels for the dot product to take.
            elif not settings.float and "depthwise" not in layer.kinds:
                input_name = input_names.setdefault(layer.ops[0].input, f"{layer.name}.input")
                rounded[layer.name] = Bfloat16Plan(layer.fingerprint, input_name)
        wanted = {
            tuple((one.name, one.fingerprint, siblings[one]) for one in siblings): siblings
            for siblings in by_input.values()
        }
        new = {key: siblings for key, siblings in wanted.items() if key not in self._planned}
        with numpy_pool() as pool, progress("Quantizing weights", len(new)) as advance:
            for key, plan in zip(new, pool.map(self._plan_siblings, new.values()), strict=True):
                self._planned[key] = plan
                advance()
        return rounded | {name: one for key in wanted for name, one in self._planned[key].items()}

    def _plan_siblings(self, siblings: dict[Layer, Settings]) -> Plan:
        if self._calibration is None:
            input = _uncalibrated_input(*next(iter(siblings.items())))
            return {one.name: _plan_by_rows(one, siblings[one], input) for one in siblings}
        readers = [(one, siblings[one], statistics_of(self._calibration, one)) for one in siblings]
        input = _plan_input(readers)
        return {
            layer.name: _plan_layer(layer, settings, input, statistics.moments)
            for layer, settings, statistics in readers
        }


def _uncalibrated_input(layer: Layer, settings: Settings) -> InputPlan:
    if not settings.is_dynamic:
        raise InputError(
            f"quantizing {layer.name} needs calibration data\n"
            "hint: give a few dozen real inputs, or use w8a8-dynamic, which needs none"
        )
    unchanged = Equalization.identity(layer.groups * layer.weight.shape[1])
    return InputPlan(f"{layer.name}.input", unchanged, _dynamic_range(layer, settings))


def _plan_input(readers: Sequence[Reader]) -> InputPlan:
    layer, settings, _ = readers[0]
    input, name, bits = _distribution(readers), f"{layer.name}.input", settings.activation_bits
    unchanged = Equalization.identity(len(input.values))
    equalization = equalize(readers, input) if settings.equalize else unchanged
    if settings.is_dynamic:
        return InputPlan(name, equalization, _dynamic_range(layer, settings))
    low, high = choose_range(settings.range, equalization.applied_to(input), bits)
    range_ = StaticRange(*encoding(low, high, bits, settings.symmetric), settings.symmetric)
    return InputPlan(name, equalization.aligned(range_.scale), range_)


def _distribution(readers: Sequence[Reader]) -> Distribution:
    layer, settings, statistics = readers[0]
    histogram = statistics.histogram
    values, counts = histogram.values(), histogram.counts.astype(F64)
    if settings.range == "mse":
        unseen, their_counts = histogram.forecast()
        floor = 0 if histogram.low.min() >= 0 else -np.inf
        unseen = unseen.clip(max(floor, layer.limits[0]), layer.limits[1])
        values, counts = np.hstack([values, unseen]), np.hstack([counts, their_counts])
    squares = [np.einsum("goct,goct->gc", *[one.filters] * 2, dtype=F64) for one, _, _ in readers]
    importance = np.sum([square.reshape(-1) for square in squares], 0)
    # A residual may read a channel that these weights ignore.
    importance += _LEAST_IMPORTANCE * np.median(importance) + np.finfo(F32).tiny
    return Distribution(values, counts, importance, layer.limits)


def _dynamic_range(layer: Layer, settings: Settings) -> DynamicRange:
    bits = settings.activation_bits
    group = _group_size(layer, settings) if bits == 8 else None
    return DynamicRange(bits, group, signed=layer.limits[0] < 0)


def _input_key(layer: Layer, settings: Settings) -> Hashable:
    how = (settings.activation_bits, settings.range, settings.symmetric, settings.equalize)
    group = settings.group_size if settings.is_dynamic else None
    return (*(op.input for op in layer.ops), "conv" in layer.kinds, *how, group)


def _group_size(layer: Layer, settings: Settings) -> int | None:
    """Only linears have kernels for groups, which must fill a row."""
    size = gcd(layer.weight.shape[1], settings.group_size)
    return size if "linear" in layer.kinds and size >= _LEAST_GROUP else None


def _plan_by_rows(layer: Layer, settings: Settings, input: InputPlan) -> LayerPlan:
    """Without statistics each row is rounded by itself, so no large matrix needs to be widened."""
    matrix = layer.weight.reshape(len(layer.weight), -1)
    count = 1 if settings.granularity == "tensor" else -(-matrix.size // _MOST_WIDENED)
    power, grids, parts = np.ones((1, matrix.shape[1]), F32), list[Grid](), list[Array]()
    for rows in np.array_split(matrix, min(count, len(matrix))):
        grids.append(grid := _grid(layer, settings, rows := rows.astype(F32), power))
        parts.append(grid.rounded(grid.steps(rows)).astype(I16).astype(grid.zero_point.dtype))
    zeros = [grid.zero_point for grid in grids]
    zero_point = np.concatenate(zeros) if zeros[0].ndim else zeros[0]
    grid = Grid(np.concatenate([grid.scale for grid in grids]), zero_point, grids[0].span)
    weight = np.concatenate(parts).reshape(layer.weight.shape)
    return LayerPlan(layer.fingerprint, input, weight, grid, layer.bias)


def _plan_layer(layer: Layer, settings: Settings, input: InputPlan, moments: Moments) -> LayerPlan:
    equalization = input.equalization
    matrix = equalization.filters_of(layer).reshape(len(layer.weight), -1)
    bias, taps = equalization.bias_of(layer), layer.filters.shape[3]
    scale, shift = (array.repeat(taps) for array in (equalization.scale, equalization.shift))
    power = moments.variance().reshape(-1) / scale**2
    grid = _grid(layer, settings, matrix, power.astype(F32).reshape(layer.groups, -1))
    if settings.leaves_headroom(layer):
        grid = replace(
            grid, scale=grid.scale * scale_for_headroom(layer.ops[0], grid.steps(matrix))
        )
    if settings.rounding == "nearest":
        steps = grid.rounded(grid.steps(matrix))
    else:
        by_block = scale.reshape(moments.sums.shape)
        covariance = moments.covariance() / (by_block[:, :, None] * by_block[:, None, :])
        steps = round_with_feedback(matrix, grid, covariance, moments.count[0], layer.groups)
    if settings.leaves_headroom(layer):
        steps = within_headroom(layer.ops[0], steps)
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
