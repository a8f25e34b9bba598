"""The Winograd kernel: transform, multiply at each of 36 points, and transform back.

Weights are transformed as they are needed, a block at a time in the L1 cache. Stored, they would
take four times the memory, and reading that is no faster than computing it.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from itc_mlir.dialects.types import F32, FLOATS, I16, I32, Array
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, unravel
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.layer import Geometry
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products import packing
from itc_mlir.lowering.kernels.products.dense import DenseLayer
from itc_mlir.lowering.kernels.products.tiles import Accumulators, vector_widths
from itc_mlir.lowering.kernels.products.winograd.arithmetic import (
    OUTPUTS,
    POINTS,
    TAPS,
    Arithmetic,
    along_both_axes,
)
from itc_mlir.lowering.kernels.products.winograd.plan import (
    WinogradTiling,
    arithmetic_for,
    for_each_call,
    patch_grid,
)
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed, lowest


@dataclass(frozen=True)
class _Layer:
    geometry: Geometry
    arithmetic: Arithmetic
    filters: View
    """`[group, vector, word, row, column, lane]`. Far apart, the taps would share cache sets."""
    points: View
    bias: View | None
    epilogue: Expression


def run_winograd(
    planner: KernelPlanner, dense: DenseLayer, plan: WinogradTiling, image: Expression, output: View
) -> None:
    arithmetic, integer = arithmetic_for(planner.target, dense), dense.dtype not in FLOATS
    plan = for_each_call(plan, dense, planner.target, planner.threads)
    layer = _Layer(
        dense.geometry.of_group(dense.groups),
        arithmetic,
        _filters(dense, arithmetic.depth, planner.target.lanes),
        View.constant(arithmetic.paired_points, "winograd.points"),
        # For integers it would take the zero point away a second time.
        None if integer else dense.packed.initial,
        dense.epilogue,
    )
    planner.launch(
        "winograd",
        (dense.groups, plan.bands, plan.parts),
        _convolve,
        *(image, layer, plan, output),
        multiply_adds=dense.multiply_adds,
        integer=integer,
    )


def _filters(layer: DenseLayer, depth: int, lanes: int) -> View:
    plain, geometry = layer.packed.plain, layer.geometry.of_group(groups := layer.groups)
    assert plain is not None
    word, inputs, outputs = (
        plain.dtype if depth == 1 else I16,
        geometry.input[3],
        geometry.output[3],
    )

    def by_word() -> Array:
        words = np.ascontiguousarray(plain.read()).view(word)
        taps = words.reshape(groups, outputs, TAPS, TAPS, -1)
        return packing.columns(taps.transpose(0, 1, 4, 2, 3), 1, lanes)

    shape = (groups, ceil_div(outputs, lanes), inputs // depth, TAPS, TAPS, lanes)
    return View.deferred(shape, word, plain.buffer.name, by_word)


def _convolve(
    k: KernelBuilder, image: Expression, layer: _Layer, plan: WinogradTiling, output: View
) -> None:
    k.contract = True
    group, band, part = k.task

    def own(count: int, view: View) -> View:
        return view.narrowed(3, group * count, count)

    inputs, outputs = (partial(own, x[3]) for x in (layer.geometry.input, layer.geometry.output))
    image, output, bias = image.mapped(inputs), outputs(output), layer.bias
    epilogue, bias = layer.epilogue.mapped(outputs), bias and bias.narrowed(1, group, 1)
    layer = replace(layer, filters=layer.filters[group], bias=bias, epilogue=epilogue)
    task = _Task(k, layer, plan, image, band)
    for patch in k.loop(task.count):
        task.transform_inputs(patch)
    channels, panel = output.shape[3], plan.vectors * k.target.lanes
    for channel, count in k.tiles(channels, panel, k.share(part, plan.parts, channels, panel)):
        task.multiply(channel, count)
        for patch in k.loop(k.least(task.count, task.total - task.first)):
            task.write_outputs(patch, channel, count, output)


class _Task:
    def __init__(
        self,
        k: KernelBuilder,
        layer: _Layer,
        plan: WinogradTiling,
        image: Expression,
        band: Position,
    ) -> None:
        self.k, self.layer, self.plan, self.image = k, layer, plan, image
        self.arithmetic = arithmetic = layer.arithmetic
        self.lanes, self.channels = k.target.lanes, layer.geometry.input[3]
        self.blocks = self.channels // arithmetic.depth // plan.block
        self.grid = patch_grid(layer.geometry.output)
        self.first, self.total = band * plan.patches, prod(self.grid)
        self.count: Position = plan.patches
        if not is_fixed(self.total):
            share = k.share(band, plan.bands, self.total)
            self.first, self.count = share.start, share.stop - share.start
        panel = plan.vectors * self.lanes
        self.inputs = self._planes(self.blocks, plan.block)
        self.products = self._planes(1, panel)[0]
        self.weights = k.scratch([POINTS, plan.block + 1, panel], arithmetic.dtype)
        self.outputs = k.scratch([OUTPUTS, OUTPUTS, panel], arithmetic.dtype)

    def _planes(self, count: int, width: int) -> View:
        """`[count, point, point, patch, width]`. A spare line spreads the points over sets."""
        plane = self.plan.patches * width
        spare = self.lanes * (plane // self.lanes % 2 == 0)
        padded = self.k.scratch([count, POINTS, POINTS, plane + spare], self.arithmetic.dtype)
        return padded.narrowed(3, 0, plane).in_shape(
            count, POINTS, POINTS, self.plan.patches, width
        )

    def _corner(self, patch: Position) -> tuple[Position, Position, Position]:
        """The image, and the first output, of a patch. A short band repeats its last one."""
        n, row, column = unravel(self.k.least(self.first + patch, self.total - 1), self.grid)
        return n, row * OUTPUTS, column * OUTPUTS

    def transform_inputs(self, patch: Position) -> None:
        k, arithmetic, (n, *corner) = self.k, self.arithmetic, self._corner(patch)
        rows, columns = (
            [self._tap(axis, corner[axis], at) for at in range(POINTS)] for axis in (0, 1)
        )
        lanes = self.lanes * arithmetic.depth
        for block in k.loop(self.blocks):
            for within in k.loop(0, self.plan.block, self.lanes):
                channel = (block * self.plan.block + within) * arithmetic.depth

                def element(y: int, x: int, channel: Position = channel) -> Element:
                    read = self.image.evaluate(
                        k, n, rows[y][0], columns[x][0], channel, lanes=lanes
                    )
                    value = arithmetic.input(read)
                    for mask in (rows[y][1], columns[x][1]):
                        if mask is not None:
                            value = k.reinterpret(k.reinterpret(value, I32) & mask, value.dtype)
                    return value

                for j, column in enumerate(along_both_axes(arithmetic.of_inputs, element)):
                    for i, value in enumerate(column):
                        word = k.reinterpret(value, arithmetic.dtype)
                        k.store(word, self.inputs, block, i, j, patch, within)

    def _tap(self, axis: int, corner: Position, offset: int) -> tuple[Position, Element | None]:
        """Where to read along an axis, and a mask that is zero if that stands in for padding."""
        k, geometry = self.k, self.layer.geometry
        extent, offset = geometry.input[1 + axis], offset - geometry.window.pad_before[axis]
        if offset >= 0 and lowest(extent - (self.grid[1 + axis] - 1) * OUTPUTS - offset) > 0:
            return corner + offset, None
        wanted = k.number(corner + offset)
        inside = k.within(corner + offset, extent)
        return k.position(k.select(inside, wanted, 0)), k.broadcast(-inside.to(I32), self.lanes)

    def multiply(self, channel: Position, count: int) -> None:
        k, plan, vectors = self.k, self.plan, ceil_div(count, self.lanes)
        filters = self.layer.filters.narrowed(0, channel // self.lanes, vectors)
        blocks = self.blocks
        for block in k.loop(blocks):
            following = filters.narrowed(0, (block + 1) // blocks * plan.vectors, vectors)
            following = following.narrowed(1, (block + 1) % blocks * plan.block, plan.block)
            # Each point prefetches an equal share of the next block.
            lines = following.in_shape(
                vectors, POINTS, POINTS, plan.block * TAPS**2 // POINTS**2, self.lanes
            )
            for i in k.loop(POINTS):
                self._transform_weights(filters.narrowed(1, block * plan.block, plan.block), i)
                for j in k.loop(POINTS):
                    for patch, rows in k.tiles(self.count, plan.rows):
                        ahead = lines.permuted((1, 2, 0, 3, 4))[i, j]
                        self._multiply_tile(
                            block, (i, j), Span(patch, patch + rows), vectors, ahead
                        )

    def _transform_weights(self, filters: View, i: Position) -> None:
        """One row of points. The first and last are a row of taps; the others mix all three."""
        k, arithmetic, number = self.k, self.arithmetic, self.k.number(i)

        def tap(*index: Position) -> Element:
            return arithmetic.weight(k, k.load(filters, *index, 0, lanes=self.lanes))

        at_end = k.compare("eq", number, 0) | k.compare("eq", number, POINTS - 1)
        for is_end in (True, False):
            with k.when(at_end if is_end else at_end ^ 1):
                point = None if is_end else k.load(self.layer.points, i - 1)
                rows = [i // (POINTS - 1) * (TAPS - 1)] if is_end else range(TAPS)
                for word in k.loop(self.plan.block):
                    for v in range(filters.shape[0]):
                        taps = [[tap(v, word, y, x) for y in rows] for x in range(TAPS)]
                        row = [
                            g[0] if point is None else arithmetic.weights_at(g, point) for g in taps
                        ]
                        for j, value in enumerate(arithmetic.of_weights(row)):
                            stored = k.reinterpret(value, arithmetic.dtype)
                            k.store(stored, self.weights, j, word, v * self.lanes)

    def _multiply_tile(
        self,
        block: Position,
        point: tuple[Position, Position],
        patches: Span,
        vectors: int,
        ahead: View,
    ) -> None:
        k, lanes, rows = self.k, self.lanes, patches.stop - patches.start
        assert isinstance(rows, int)
        inputs = self.inputs[block][point].narrowed(0, patches.start, rows)
        sums = self.products[point].narrowed(0, patches.start, rows)
        totals = Accumulators(k, [[k.splat(0, sums.dtype, lanes)] * vectors] * rows)
        with k.when(k.number(block) > 0):
            totals.load(sums)
        steps = self.plan.block // ahead.shape[1]
        for line in k.loop(ahead.shape[1]):
            for v in range(vectors):
                k.prefetch(ahead, v, line, level=2)
            for channel in (line * steps + step for step in range(steps)):
                weights = [
                    k.load(self.weights, point[1], channel, v * lanes, lanes=lanes)
                    for v in range(vectors)
                ]
                for row in range(rows):
                    x = k.load(inputs, row, channel)
                    totals.multiply_add(row, x, weights, self.arithmetic.multiply_add)
        totals.store(sums)

    def write_outputs(self, patch: Position, channel: Position, count: int, output: View) -> None:
        k, lanes, (n, top, left) = self.k, self.lanes, self._corner(patch)
        floats = self.arithmetic.dtype == F32
        for at in k.loop(0, count, lanes):

            def element(i: int, j: int, at: Position = at) -> Element:
                return k.load(self.products, i, j, patch, at, lanes=lanes)

            columns = along_both_axes(self.arithmetic.of_products, element)
            for x, column in enumerate(columns):
                for y, value in enumerate(column):
                    k.store(self.arithmetic.output(value), self.outputs, y, x, at)
            if floats:
                # The corners depend on every input between them.
                corners = columns[0][0] + columns[0][-1] + (columns[-1][0] + columns[-1][-1])
                with k.when(k.across_lanes(k.compare("ne", corners - corners, 0), Element.__or__)):
                    self._sum_directly(n, top, left, channel + at, at)
        bias = self.layer.bias
        for y in k.loop(top, k.least(top + OUTPUTS, output.shape[1])):
            for x in k.loop(left, k.least(left + OUTPUTS, output.shape[2])):
                vectors = []
                for at, width in vector_widths(count, lanes):
                    total = k.load(self.outputs, y - top, x - left, at, lanes=width)
                    vectors.append(
                        total + k.load(bias, 0, 0, channel + at, lanes=width) if bias else total
                    )
                self.layer.epilogue.finish(k, vectors, (n, y, x, channel), output[n, y, x])

    def _sum_directly(
        self, n: Position, top: Position, left: Position, channel: Position, at: Position
    ) -> None:
        """The transforms spread a NaN or infinity over the whole patch; the plain sum does not."""
        k, geometry, filters = (
            self.k,
            self.layer.geometry,
            self.layer.filters[channel // self.lanes],
        )
        for pixel in k.loop(OUTPUTS**2):
            dy, dx = unravel(pixel, (OUTPUTS, OUTPUTS))
            total = k.variable(k.splat(0, F32, self.lanes))
            for tap in k.loop(TAPS**2):
                row, column = unravel(tap, (TAPS, TAPS))
                y, x = (
                    top + dy + row - geometry.window.pad_before[0],
                    left + dx + column - geometry.window.pad_before[1],
                )
                with k.when(k.within(y, geometry.input[1]) & k.within(x, geometry.input[2])):
                    for c in k.loop(self.channels):
                        weight = k.load(filters, c, row, column, 0, lanes=self.lanes)
                        pixel = self.image.evaluate(k, n, y, x, c).to(F32)
                        total.value = k.fma(pixel, weight.to(F32), total.value)
            k.store(total.value, self.outputs, dy, dx, at)
