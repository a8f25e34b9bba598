"""Winograd's method for a 1-D convolution of any length, stride, dilation and groups.

A patch is four outputs that lie one dilation apart. The taps are cut into pieces of four, so the
next piece reads the inputs of the next patch, which are transformed once for all the pieces. A
stride counts as that many times the channels. The weights are stored transformed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from math import lcm

import numpy as np

from itc_mlir.dialects.types import F32, F64, Array
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products import packing
from itc_mlir.lowering.kernels.products.arithmetic import FloatProduct
from itc_mlir.lowering.kernels.products.dense import DenseLayer
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.kernels.products.winograd.arithmetic import OUTPUTS
from itc_mlir.lowering.kernels.staging import staged_band
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import greatest, least
from itc_mlir.support.targets import Target

_FINITE_POINTS = (0, 1, -1, 0.5, -2, 2)
_TRANSFORM_OPS = 45
"""For one vector of a patch's inputs, or of its outputs."""
_LEAST_GAIN, _MOST_DILATION = 1.25, 32
_BAND_PATCHES = range(24, 97)
"""Fewer would wait for the weights, and more gain nothing."""
_UNROLLED = 4
_MOST_LOST_ENERGY = 2.0**15
"""Outputs that are smaller than their patch's products by more are summed directly."""


@dataclass(frozen=True)
class LineTiling:
    rows: int
    """The register tile is this many patches by `vectors`."""
    vectors: int
    blocks: int
    """In a band, at most. A block has a patch for each phase of the dilation."""
    unit: int
    """The blocks that make whole tiles."""


@dataclass(frozen=True)
class _Cut:
    taps: int
    """In a piece."""
    pieces: int
    stride: int
    dilation: int
    channels: int
    """The inputs of one group."""

    @staticmethod
    def of(layer: DenseLayer) -> "_Cut":
        window, channels = layer.geometry.window, layer.geometry.input[3] // layer.groups
        taps = ceil_div(window.size[0], stride := window.stride[0])
        pieces = ceil_div(taps, OUTPUTS)
        return _Cut(min(taps, OUTPUTS), pieces, stride, window.dilation[0], channels)

    @property
    def points(self) -> int:
        return OUTPUTS + self.taps - 1

    @property
    def depth(self) -> int:
        return self.stride * self.channels

    @property
    def block(self) -> int:
        return OUTPUTS * self.dilation


def line_plans(target: Target, layer: DenseLayer) -> list[LineTiling]:
    """One plan, if it beats the direct sum."""
    window, (_, length, _, outputs) = layer.geometry.window, layer.usual.output
    is_line = layer.geometry.padded_width == 1 == window.size[1]
    if not is_line or type(layer.product) is not FloatProduct or layer.packed.plain is None:
        return []
    cut, vectors = _Cut.of(layer), ceil_div(outputs // layer.groups, target.lanes)
    if cut.taps == 1 or cut.dilation > (_MOST_DILATION if cut.stride == 1 else 1):
        return []
    patches = ceil_div(length, cut.block) * cut.dilation
    products = cut.points * cut.pieces * cut.depth * vectors
    transforms = _TRANSFORM_OPS * (cut.stride * ceil_div(cut.channels, target.lanes) + 2 * vectors)
    ours = max(patches, _BAND_PATCHES.start) * (products + transforms)
    if ours * _LEAST_GAIN > length * window.size[0] * cut.channels * vectors:
        return []
    rows, width = best_tile(target, _BAND_PATCHES.start, vectors, widest=4)
    fitting = target.l2_bytes // 3 // (cut.points * cut.depth * F32.itemsize)
    band = min(max(fitting, _BAND_PATCHES.start), _BAND_PATCHES.stop - 1)
    whole = lcm(rows, cut.dilation)
    unit = whole // cut.dilation if whole <= 2 * band else 1
    return [LineTiling(rows, width, round_up(ceil_div(band, cut.dilation), unit), unit)]


def run_lines(
    planner: KernelPlanner, layer: DenseLayer, plan: LineTiling, image: Expression, output: View
) -> None:
    (batch, length, _, outputs), threads, cut = output.shape, planner.threads, _Cut.of(layer)
    bands = ceil_div(length, cut.block * plan.blocks)
    bands += least(1, bands // threads) * (round_up(bands, threads) - bands)
    panels = ceil_div(outputs, plan.vectors * planner.target.lanes)
    parts = ceil_div(threads, greatest(1, batch * bands))
    parts = least(parts, layer.groups if layer.groups > 1 else panels)
    weights = _transformed_weights(layer, cut, planner.target.lanes)
    # A band reads past the last input, so its rows are always checked.
    window = replace(layer.geometry.window, pad_after=(layer.geometry.window.span[0], 0))
    overhanging = replace(layer, geometry=replace(layer.geometry, window=window))
    planner.launch(
        "winograd",
        (batch, bands, parts),
        _convolve,
        *(image, overhanging, plan, weights, bands, parts, output),
        multiply_adds=layer.multiply_adds,
    )


@cache
def _transforms(taps: int) -> tuple[Array, Array, Array]:
    """The matrices for the inputs, the weights and the outputs. The last point is infinity."""
    points = OUTPUTS + taps - 1

    def powers(count: int) -> Array:
        finite = np.vander(np.array(_FINITE_POINTS[: points - 1], F64), count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    inputs = np.linalg.inv(powers(points)).T
    # With each row ending in 1, the others are exact in binary.
    ends = np.array([[row[abs(row) > 1e-9][-1]] for row in inputs])
    return (inputs / ends).round(9), powers(taps) * ends, powers(OUTPUTS).T


def _transformed_weights(layer: DenseLayer, cut: _Cut, lanes: int) -> View:
    """`[group, vector, point, piece, input, lane]`."""
    plain = layer.packed.plain
    assert plain is not None
    groups, outputs, length, _ = plain.shape

    def transformed() -> Array:
        missing = cut.pieces * cut.taps * cut.stride - length
        taps = np.pad(plain.read(), [(0, 0), (0, 0), (0, missing), (0, 0)])
        taps = taps.reshape(groups, outputs, cut.pieces, cut.taps, cut.depth)
        by_point = (_transforms(cut.taps)[1] @ taps).astype(F32).swapaxes(2, 3)
        return packing.columns(by_point, 1, lanes)

    shape = (groups, ceil_div(outputs, lanes), cut.points, cut.pieces, cut.depth, lanes)
    return View.deferred(shape, F32, f"{plain.buffer.name}.winograd", transformed)


def _combined(matrix: Array, values: Sequence[Element]) -> list[Element]:
    def combination(row: Array) -> Element:
        terms = sorted(zip(map(float, row), values, strict=True), key=lambda term: term[0] != 1)
        return reduce(Element.__add__, (x * factor for factor, x in terms if factor))

    return [*map(combination, matrix)]


def _convolve(
    k: KernelBuilder,
    image: Expression,
    layer: DenseLayer,
    plan: LineTiling,
    weights: View,
    bands: int,
    parts: int,
    output: View,
) -> None:
    k.contract = True
    (n, number, part), panel = k.task, plan.vectors * k.target.lanes
    blocks = k.share(number, bands, ceil_div(output.shape[1], _Cut.of(layer).block), plan.unit)
    band, channels = _Band(k, layer, plan, image, n, blocks), output.shape[3] // layer.groups
    groups, span = Span(0, 1), k.share(part, parts, channels, panel)
    if layer.groups > 1:
        groups, span = k.share(part, parts, layer.groups), None
    for group in k.loop(groups.start, groups.stop):
        band.transform_inputs(group)
        for channel, count in k.tiles(channels, panel, span):
            vectors = ceil_div(count, k.target.lanes)
            band.multiply(weights[group].narrowed(0, channel // k.target.lanes, vectors))
            for patch in k.loop(band.patches):
                band.write_outputs(patch, group, channel, count, output)


class _Band:
    def __init__(
        self,
        k: KernelBuilder,
        layer: DenseLayer,
        plan: LineTiling,
        image: Expression,
        n: Position,
        blocks: Span,
    ) -> None:
        self.k, self.layer, self.plan, self.n, self.cut = k, layer, plan, n, (cut := _Cut.of(layer))
        self.lanes, self.first = k.target.lanes, blocks.start * cut.block
        self.blocks = k.settled(blocks.stop - blocks.start)
        self.patches = self.blocks * cut.dilation
        # The rows that the last patches read, as outputs of the plain window.
        beyond = cut.pieces * cut.block
        rows = Span(self.first, self.first + self.blocks * cut.block + beyond)
        self.source = staged_band(k, layer, image, n, rows, plan.blocks * cut.block + beyond)
        most = round_up(plan.blocks * cut.dilation, plan.rows)
        # A spare vector in each row spreads the rows of a tile over the cache's sets.
        width, panel = round_up(cut.depth, self.lanes) + self.lanes, plan.vectors * self.lanes
        self.inputs = k.scratch([cut.points, most + (cut.pieces - 1) * cut.dilation, width], F32)
        self.products = k.scratch([most, cut.points, panel], F32)
        self.outputs = k.scratch([OUTPUTS, panel], F32)

    def _first_output(self, patch: Position) -> Position:
        dilation = self.cut.dilation
        return self.k.settled(self.first + patch // dilation * self.cut.block + patch % dilation)

    def transform_inputs(self, group: Position) -> None:
        k, cut = self.k, self.cut
        for patch in k.loop(self.patches + (cut.pieces - 1) * cut.dilation):
            top = self._first_output(patch) * cut.stride
            for phase in k.loop(cut.stride):
                steps = (n * cut.stride * cut.dilation for n in range(cut.points))
                rows = [self.source(top + phase + step)[0] for step in steps]
                for at, lanes in k.tiles(cut.channels, self.lanes):
                    read = [k.load(row, group * cut.channels + at, lanes=lanes) for row in rows]
                    for point, x in enumerate(_combined(_transforms(cut.taps)[0], read)):
                        k.store(x, self.inputs, point, patch, phase * cut.channels + at)

    def multiply(self, weights: View) -> None:
        k, cut, rows, vectors = self.k, self.cut, self.plan.rows, weights.shape[0]
        for point in k.loop(cut.points):
            for top in k.loop(0, self.patches, rows):
                totals = Accumulators(k, [[k.splat(0, F32, self.lanes)] * vectors] * rows)
                for piece in k.loop(cut.pieces):
                    inputs = self.inputs[point].narrowed(0, top + piece * cut.dilation, rows)
                    for step in k.unrolled(cut.depth, _UNROLLED):
                        loaded = [
                            k.load(weights, v, point, piece, step, 0, lanes=self.lanes)
                            for v in range(vectors)
                        ]
                        for row in range(rows):
                            totals.multiply_add(row, k.load(inputs, row, step), loaded)
                totals.store(self.products.permuted((1, 0, 2))[point].narrowed(0, top, rows))

    def write_outputs(
        self, patch: Position, group: Position, channel: Position, count: int, output: View
    ) -> None:
        k, cut, first, bias = self.k, self.cut, self._first_output(patch), self.layer.packed.initial
        widths, left = vector_widths(count, self.lanes), output.shape[1] - first + cut.dilation - 1
        real = k.least(OUTPUTS, left // cut.dilation)
        is_inexact = self._transform_products(patch, [at for at, _ in widths], real)
        for number in k.loop(real):
            y = first + number * cut.dilation
            with k.when(is_inexact):
                self._sum_directly(y, group, channel, len(widths), self.outputs[number])
            vectors = [k.load(self.outputs, number, at, lanes=lanes) for at, lanes in widths]
            for v, (at, lanes) in enumerate(widths if bias else ()):
                vectors[v] += k.load(bias, 0, group, channel + at, lanes=lanes)  # pyright: ignore[reportArgumentType]
            place = (self.n, y, 0, group * (output.shape[3] // self.layer.groups) + channel)
            self.layer.epilogue.finish(k, vectors, place, output[place[:3]])

    def _transform_products(self, patch: Position, starts: list[int], real: Position) -> Element:
        """Tells whether a NaN or a huge input has reached an output that should not see it."""
        k, energies = self.k, [self.k.splat(0, F32, self.lanes)] * (OUTPUTS + 1)
        for at in starts:
            points = range(self.cut.points)
            products = [k.load(self.products, patch, n, at, lanes=self.lanes) for n in points]
            results = _combined(_transforms(self.cut.taps)[2], products)
            for number, result in enumerate(results):
                k.store(result, self.outputs, number, at)
            pairs = zip([products[1], *results], energies, strict=True)
            energies = [k.fma(x, x, energy) for x, energy in pairs]
            # The first point sees nothing of a filter whose taps sum to zero.
            energies[0] = k.fma(products[2], products[2], energies[0])
        mixed, first, *later = energies
        existing = (k.select(k.number(real) > n, x, first) for n, x in enumerate(later, 1))
        weakest = reduce(lambda a, b: k.select(a < b, a, b), existing, first)
        margin = k.fma(first + later[-1], 0, weakest * _MOST_LOST_ENERGY - mixed)
        return (k.across_lanes(margin, Element.__add__) >= 0) ^ 1

    def _sum_directly(
        self, y: Position, group: Position, channel: Position, vectors: int, row: View
    ) -> None:
        k, cut, words = self.k, self.cut, self.layer.packed.words[0, group]
        totals = Accumulators(k, [[k.splat(0, F32, self.lanes)] * vectors])
        for tap in k.loop(words.shape[1]):
            inputs = self.source(self.layer.geometry.input_row(y, tap))[0]
            for step in k.loop(cut.channels):
                loaded = [
                    k.load(words, channel // self.lanes + v, tap, step, 0, lanes=self.lanes)
                    for v in range(vectors)
                ]
                totals.multiply_add(0, k.load(inputs, group * cut.channels + step), loaded)
        totals.store(row.in_shape(1, row.size))
