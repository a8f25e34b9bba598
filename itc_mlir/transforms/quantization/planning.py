"""Works out every number of a quantized model, without touching the module."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import gcd, inf
from operator import itemgetter

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects.types import F32, F64, I16, Array
from itc_mlir.ir.interpreter.threads import numpy_pool
from itc_mlir.support.errors import InputError
from itc_mlir.support.progress import progress
from itc_mlir.transforms.quantization import dynamic
from itc_mlir.transforms.quantization.calibration import Calibration, statistics_of
from itc_mlir.transforms.quantization.equalization import Equalization, Reader, equalize
from itc_mlir.transforms.quantization.example import Example
from itc_mlir.transforms.quantization.headroom import scale_for_headroom, within_headroom
from itc_mlir.transforms.quantization.layers import Layer, find_layers
from itc_mlir.transforms.quantization.loudness import unpinned_values
from itc_mlir.transforms.quantization.plan import (
    Bfloat16Plan,
    FloatPlan,
    InputPlan,
    LayerPlan,
    Plan,
    StaticRange,
)
from itc_mlir.transforms.quantization.ranges import Distribution, choose_range, encoding
from itc_mlir.transforms.quantization.recipe import Recipe, Settings
from itc_mlir.transforms.quantization.report import multiply_adds
from itc_mlir.transforms.quantization.statistics import Moments
from itc_mlir.transforms.quantization.weights import (
    Grid,
    balanced,
    choose_grid,
    round_with_feedback,
)

_MOST_WIDENED = 1 << 20
_LEAST_IMPORTANCE = 0.25
_COARSE_DB = 28
"""Under this, a fast kind of range gives way to a finer one."""
_DAMAGED_DB = 25
"""Under this, a layer is spared. Most keep 35 to 45 dB."""
_MOST_FLOAT_SHARE, _ALWAYS_SPARABLE = 0.15, 0.03


class Planner:
    """Plans recipes for one model. A layer is worked out once for each of its settings."""

    def __init__(self, calibration: Calibration | None, example: Example | None = None) -> None:
        self._calibration, self._example = calibration, example or Example()
        self._planned = dict[Hashable, Plan]()
        self._sqnr = dict[InputPlan, float]()

    def plan(self, module: ModuleOp, recipe: Recipe) -> Plan:
        layers = find_layers(module)
        recipe.check_against(layers)
        by_input = defaultdict[Hashable, dict[Layer, Settings]](dict)
        plan, input_names = Plan(), dict[SSAValue, str]()
        for layer in layers:
            if (settings := recipe.settings_of(layer)).is_integer:
                by_input[_input_key(layer, settings)][layer] = settings
            # A depthwise convolution has no sum over channels for the dot product to take.
            elif not settings.float and "depthwise" not in layer.kinds:
                input_name = input_names.setdefault(layer.ops[0].input, f"{layer.name}.input")
                plan[layer.name] = Bfloat16Plan(layer.fingerprint, input_name)
        wanted = {
            tuple((one.name, one.fingerprint, siblings[one]) for one in siblings): siblings
            for siblings in by_input.values()
        }
        new = {key: siblings for key, siblings in wanted.items() if key not in self._planned}
        plan_siblings = partial(self._plan_siblings, unpinned=unpinned_values(module))
        with numpy_pool() as pool, progress("Quantizing weights", len(new)) as advance:
            for key, planned in zip(new, pool.map(plan_siblings, new.values()), strict=True):
                self._planned[key] = planned
                advance()
        plan |= {name: one for key in wanted for name, one in self._planned[key].items()}
        return plan | self._spared(module, layers, recipe, plan)

    def _plan_siblings(self, siblings: dict[Layer, Settings], unpinned: set[SSAValue]) -> Plan:
        (first, settings), *_ = siblings.items()
        # A dynamic range follows its input's loudness, and a bias that was fitted to one cannot.
        is_pinned = not settings.is_dynamic or unpinned.isdisjoint(op.input for op in first.ops)
        if self._calibration is not None:
            readers = [(x, siblings[x], statistics_of(self._calibration, x)) for x in siblings]
            if settings.is_dynamic:
                moments, taps = readers[0][2].moments, first.weight[0, 0].size
                power = moments.variance() + moments.mean() ** 2
                block = gcd(
                    *(x.moments.sums.shape[1] // one.weight[0, 0].size for one, _, x in readers)
                )
                input = self._dynamic_input(
                    [*siblings], settings, power.reshape(-1, taps).mean(1), block
                )
            else:
                input = _static_input(readers)
            return {
                x.name: _plan_layer(x, own, input, found.moments, is_pinned)
                for x, own, found in readers
            }
        if not settings.is_dynamic:
            raise InputError(
                f"quantizing {first.name} needs calibration data\n"
                "hint: give a few dozen real inputs, or use w8a8-dynamic, which needs none"
            )
        rows = self._example.rows.get(first.name)
        mean, power = (None, None) if rows is None else dynamic.mean_and_power(rows)
        power = None if self._example.is_made_up else power
        input = self._dynamic_input([*siblings], settings, power, first.weight.shape[1])
        return {
            one.name: _plan_by_rows(one, siblings[one], input, mean, is_pinned) for one in siblings
        }

    def _dynamic_input(
        self, layers: list[Layer], settings: Settings, power: Array | None, block: int
    ) -> InputPlan:
        """The fastest kind of range that serves the example well."""
        rows, ranges = (
            self._example.rows.get(layers[0].name),
            dynamic.ranges_for(layers[0], settings),
        )
        for range_ in ranges:
            input = dynamic.plan_input(layers, settings, range_, power, block)
            if rows is None or layers[0].groups > 1 or not settings.adapts:
                return input
            self._sqnr[input] = min(dynamic.rounding_sqnr(one, input, rows) for one in layers)
            if self._sqnr[input] >= _COARSE_DB:
                break
        return input  # pyright: ignore[reportPossiblyUnboundVariable]

    def _spared(self, module: ModuleOp, layers: list[Layer], recipe: Recipe, plan: Plan) -> Plan:
        """The layers that dynamic ranges serve worst stay in float, while their share is small."""
        work, candidates, spared = multiply_adds(module), list[tuple[float, str, Layer]](), Plan()
        costs = {one: sum(work[op] for op in one.ops) / (work.total() or 1) for one in layers}
        for layer in layers:
            settings = recipe.settings_of(layer)
            if isinstance(one := plan.get(layer.name), LayerPlan) and settings.adapts:
                if (sqnr := self._sqnr.get(one.input, inf)) < _DAMAGED_DB:
                    candidates.append((sqnr, f"it keeps {sqnr:.0f} dB of the example", layer))
                elif "conv" in layer.kinds and dynamic.is_thin(layer):
                    candidates.append((_DAMAGED_DB + costs[layer], "it sums few channels", layer))
        quantized = sum(costs[layer] for layer in layers if layer.name in plan)
        room = max(quantized - 1 + _MOST_FLOAT_SHARE, _ALWAYS_SPARABLE * quantized)
        for _, reason, layer in sorted(candidates, key=itemgetter(0)):
            if costs[layer] <= room:
                room -= costs[layer]
                spared[layer.name] = FloatPlan(layer.fingerprint, reason)
        return spared


def _static_input(readers: Sequence[Reader]) -> InputPlan:
    layer, settings, _ = readers[0]
    input, name, bits = _distribution(readers), f"{layer.name}.input", settings.activation_bits
    unchanged = Equalization.identity(len(input.values))
    equalization = equalize(readers, input) if settings.equalize else unchanged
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


def _input_key(layer: Layer, settings: Settings) -> Hashable:
    how = (settings.activation_bits, settings.range, settings.symmetric, settings.equalize)
    ranges = (dynamic.ranges_for(layer, settings), settings.adapt) if settings.is_dynamic else None
    return (*(op.input for op in layer.ops), "conv" in layer.kinds, *how, ranges)


def _group_size(layer: Layer, settings: Settings) -> int | None:
    """Only linears get groups of weights, which must fill a row."""
    size = gcd(layer.weight.shape[1], settings.group_size)
    return size if "linear" in layer.kinds and size >= dynamic.LEAST_GROUP else None


def _plan_by_rows(
    layer: Layer, settings: Settings, input: InputPlan, mean: Array | None, is_pinned: bool
) -> LayerPlan:
    """Without calibration each row is rounded by itself, so no large matrix needs to be widened."""
    whole, equalization, taps = layer.weight, input.equalization, layer.weight[0, 0].size
    is_one = settings.granularity == "tensor" or layer.groups > 1
    count = 1 if is_one else min(-(-whole.size // _MOST_WIDENED), len(whole))
    power, grids, parts, corrections = (
        np.ones((1, whole[0].size), F32),
        list[Grid](),
        list[Array](),
        list[Array](),
    )
    for rows in np.array_split(whole, count):
        matrix = equalization.of_filters(layer.as_filters(rows)).reshape(len(rows), -1)
        grids.append(grid := _grid(layer, settings, matrix, power))
        steps = grid.rounded(grid.steps(matrix))
        if mean is not None:
            means = equalization.of_inputs(mean).repeat(taps)
            if is_pinned:
                corrections.append(_mean_error(layer, matrix - grid.values(steps), means))
            else:
                steps = balanced(matrix, grid, steps, means.reshape(layer.groups, -1))
        parts.append(steps.astype(I16).astype(grid.zero_point.dtype))
    zeros = [grid.zero_point for grid in grids]
    zero_point = np.concatenate(zeros) if zeros[0].ndim else zeros[0]
    grid = Grid(np.concatenate([grid.scale for grid in grids]), zero_point, grids[0].span)
    weight, bias = np.concatenate(parts).reshape(whole.shape), layer.bias
    if corrections:
        bias = np.concatenate(corrections) + (0 if bias is None else bias)
    return LayerPlan(layer.fingerprint, input, weight, grid, bias)


def _mean_error(layer: Layer, errors: Array, means: Array) -> Array:
    """The mean of the error that rounding leaves is a constant, so the bias can cancel it."""
    by_group = errors.reshape(layer.groups, -1, errors.shape[1])
    return (by_group @ means.astype(F32).reshape(layer.groups, -1, 1)).reshape(-1)


def _covariance(moments: Moments, equalization: Equalization, taps: int) -> Array:
    """Of the equalized input, in the blocks that calibration keeps."""
    blocks, width = moments.sums.shape
    scale = equalization.scale.repeat(taps).reshape(blocks, width)
    scaled = moments.covariance() / (scale[:, :, None] * scale[:, None, :])
    split = scaled.reshape(blocks, width // taps, taps, width // taps, taps)
    return equalization.rotated(equalization.rotated(split, 1), 3).reshape(scaled.shape)


def _plan_layer(
    layer: Layer, settings: Settings, input: InputPlan, moments: Moments, is_pinned: bool
) -> LayerPlan:
    equalization = input.equalization
    matrix = equalization.of_filters(layer.filters).reshape(len(layer.weight), -1)
    bias, taps = equalization.bias_of(layer), layer.weight[0, 0].size
    covariance = _covariance(moments, equalization, taps)
    power = np.maximum(covariance.diagonal(axis1=1, axis2=2), 0)
    grid = _grid(layer, settings, matrix, power.astype(F32).reshape(layer.groups, -1))
    if settings.leaves_headroom(layer):
        grid = replace(
            grid, scale=grid.scale * scale_for_headroom(layer.ops[0], grid.steps(matrix))
        )
    if settings.rounding == "nearest":
        steps = grid.rounded(grid.steps(matrix))
    else:
        steps = round_with_feedback(matrix, grid, covariance, moments.count[0], layer.groups)
    if settings.leaves_headroom(layer):
        steps = within_headroom(layer.ops[0], steps)
    means = equalization.of_inputs(moments.mean().reshape(-1, taps).T).T
    if is_pinned:
        correction = _mean_error(layer, matrix - grid.values(steps), means)
        bias = correction if bias is None else bias + correction
    else:
        steps = balanced(matrix, grid, steps, means.reshape(layer.groups, -1))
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
