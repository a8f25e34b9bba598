"""The Winograd kernel: transform, multiply at each of 36 points, and transform back.

Weights are transformed as they are needed, a block at a time in the L1 cache. Stored, they would
take four times the memory, and reading that is no faster than computing it.
"""

from math import prod

import numpy as np

from itc_mlir.dialects.types import F32, I32
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, unravel
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.image.dense import DenseLayer
from itc_mlir.lowering.kernels.image.winograd import transforms
from itc_mlir.lowering.kernels.image.winograd.plan import Plan, patch_grid
from itc_mlir.lowering.kernels.image.winograd.transforms import OUTPUTS, POINTS
from itc_mlir.lowering.kernels.program import ProgramBuilder
from itc_mlir.lowering.kernels.tiles import Accumulators, vector_widths
from itc_mlir.lowering.scalar import Value

_TAPS = 3


def run_winograd(
    program: ProgramBuilder, layer: DenseLayer, plan: Plan, image: Expression, output: View
) -> None:
    with program.kernel("winograd", (plan.bands, plan.parts), layer.multiply_adds) as k:
        k.contract = True
        band, part = k.task
        task = _Task(k, layer, plan, image, band)
        for patch in k.loop(plan.patches):
            task.transform_inputs(patch)
        channels, panel = output.shape[3], plan.vectors * k.target.lanes
        for channel, count in k.tiles(channels, panel, k.share(part, plan.parts, channels, panel)):
            task.multiply(channel, count)
            for patch in k.loop(k.least(plan.patches, task.total - task.first)):
                task.write_outputs(patch, channel, count, output)


def _by_input_channel(words: View) -> View:
    """`[vector, input channel, row, column, lane]`. Far apart, the taps would share cache sets."""
    vectors, rows, run, lanes = words.shape[2:]
    taps = np.asarray(words.array)[0, 0].reshape(vectors, rows, _TAPS, run // _TAPS, lanes)
    return View.constant(taps.transpose(0, 3, 1, 2, 4), words.buffer.name)


class _Task:
    def __init__(
        self, k: KernelBuilder, layer: DenseLayer, plan: Plan, image: Expression, band: Position
    ) -> None:
        self.k, self.layer, self.plan, self.image = k, layer, plan, image
        self.lanes, self.channels = k.target.lanes, layer.geometry.input[3]
        self.grid = patch_grid(layer.geometry.output)
        self.first, self.total = band * plan.patches, prod(self.grid)
        panel = plan.vectors * self.lanes
        self.inputs = self._planes(self.channels // plan.block, plan.block)
        self.products = self._planes(1, panel)[0]
        self.weights = k.scratch([POINTS, plan.block + 1, panel], F32)
        self.filters = _by_input_channel(layer.packed.words)
        self.points = View.constant(np.array(transforms.PAIRED_POINTS, F32), "winograd.points")
        self.outputs = k.scratch([OUTPUTS, OUTPUTS, panel], F32)

    def _planes(self, count: int, width: int) -> View:
        """`[count, point, point, patch, width]`. A spare line spreads the points over sets."""
        plane = self.plan.patches * width
        spare = self.lanes * (plane // self.lanes % 2 == 0)
        padded = self.k.scratch([count, POINTS, POINTS, plane + spare], F32)
        return padded.narrowed(3, 0, plane).in_shape(
            count, POINTS, POINTS, self.plan.patches, width
        )

    def _corner(self, patch: Position) -> tuple[Position, Position, Position]:
        """The image, and the first output, of a patch. A short band repeats its last one."""
        n, row, column = unravel(self.k.least(self.first + patch, self.total - 1), self.grid)
        return n, row * OUTPUTS, column * OUTPUTS

    def transform_inputs(self, patch: Position) -> None:
        k, (n, *corner) = self.k, self._corner(patch)
        rows, columns = (
            [self._tap(axis, corner[axis], at) for at in range(POINTS)] for axis in (0, 1)
        )
        for block in k.loop(self.channels // self.plan.block):
            for within in k.loop(0, self.plan.block, self.lanes):
                channel = block * self.plan.block + within

                def element(y: int, x: int, channel: Position = channel) -> Value:
                    value = self.image.evaluate(
                        k, n, rows[y][0], columns[x][0], channel, lanes=self.lanes
                    )
                    for mask in (rows[y][1], columns[x][1]):
                        value = value if mask is None else (value.read_as(I32) & mask).read_as(F32)
                    return value

                for j, column in enumerate(
                    transforms.along_both_axes(transforms.of_inputs, element)
                ):
                    for i, value in enumerate(column):
                        k.store(value, self.inputs, block, i, j, patch, within)

    def _tap(self, axis: int, corner: Position, offset: int) -> tuple[Position, Value | None]:
        """Where to read along an axis, and a mask that is zero if that stands in for padding."""
        k, geometry = self.k, self.layer.geometry
        extent, offset = geometry.input[1 + axis], offset - geometry.window.pad_before[axis]
        if offset >= 0 and (self.grid[1 + axis] - 1) * OUTPUTS + offset < extent:
            return corner + offset, None
        wanted = k.number(corner + offset)
        inside = k.within(corner + offset, extent)
        return k.position(k.select(inside, wanted, 0)), k.broadcast(-inside.to(I32), self.lanes)

    def multiply(self, channel: Position, count: int) -> None:
        k, plan, vectors = self.k, self.plan, ceil_div(count, self.lanes)
        filters = self.filters.narrowed(0, channel // self.lanes, vectors)
        blocks = self.channels // plan.block
        for block in k.loop(blocks):
            following = filters.narrowed(0, (block + 1) // blocks * plan.vectors, vectors)
            following = following.narrowed(1, (block + 1) % blocks * plan.block, plan.block)
            # Each point prefetches an equal share of the next block.
            lines = following.in_shape(
                vectors, POINTS, POINTS, plan.block * _TAPS**2 // POINTS**2, self.lanes
            )
            for i in k.loop(POINTS):
                self._transform_weights(filters.narrowed(1, block * plan.block, plan.block), i)
                for j in k.loop(POINTS):
                    for patch, rows in k.tiles(plan.patches, plan.rows):
                        ahead = lines.permuted((1, 2, 0, 3, 4))[i, j]
                        self._multiply_tile(
                            block, (i, j), Span(patch, patch + rows), vectors, ahead
                        )

    def _transform_weights(self, filters: View, i: Position) -> None:
        """One row of points. The first and last are a row of taps; the others mix all three."""
        k, number = self.k, self.k.number(i)
        at_end = k.compare("eq", number, 0) | k.compare("eq", number, POINTS - 1)
        for is_end in (True, False):
            with k.when(at_end if is_end else at_end ^ 1):
                point = None if is_end else k.load(self.points, i - 1)
                rows = [i // (POINTS - 1) * (_TAPS - 1)] if is_end else range(_TAPS)
                for channel in k.loop(self.plan.block):
                    for v in range(filters.shape[0]):
                        taps = [
                            [k.load(filters, v, channel, y, x, 0, lanes=self.lanes) for y in rows]
                            for x in range(_TAPS)
                        ]
                        row = [
                            g[0] if point is None else transforms.weights_at(g, point) for g in taps
                        ]
                        for j, value in enumerate(transforms.of_weights(row)):
                            k.store(value, self.weights, j, channel, v * self.lanes)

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
        totals = Accumulators(k, [[k.splat(0, F32, lanes)] * vectors] * rows)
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
                    totals.multiply_add(row, k.load(inputs, row, channel), weights)
        totals.store(sums)

    def write_outputs(self, patch: Position, channel: Position, count: int, output: View) -> None:
        k, lanes, (n, top, left) = self.k, self.lanes, self._corner(patch)
        for at in k.loop(0, count, lanes):

            def element(i: int, j: int, at: Position = at) -> Value:
                return k.load(self.products, i, j, patch, at, lanes=lanes)

            columns = transforms.along_both_axes(transforms.of_products, element)
            for x, column in enumerate(columns):
                for y, value in enumerate(column):
                    k.store(value, self.outputs, y, x, at)
            # The corners depend on every input between them.
            corners = columns[0][0] + columns[0][-1] + (columns[-1][0] + columns[-1][-1])
            with k.when(k.across_lanes(k.compare("ne", corners - corners, 0), Value.__or__)):
                self._sum_directly(n, top, left, channel + at, at)
        bias = self.layer.packed.initial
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
        k, geometry, filters = self.k, self.layer.geometry, self.filters[channel // self.lanes]
        for pixel in k.loop(OUTPUTS**2):
            dy, dx = unravel(pixel, (OUTPUTS, OUTPUTS))
            total = k.variable(k.splat(0, F32, self.lanes))
            for tap in k.loop(_TAPS**2):
                row, column = unravel(tap, (_TAPS, _TAPS))
                y, x = (
                    top + dy + row - geometry.window.pad_before[0],
                    left + dx + column - geometry.window.pad_before[1],
                )
                with k.when(k.within(y, geometry.input[1]) & k.within(x, geometry.input[2])):
                    for c in k.loop(self.channels):
                        weight = k.load(filters, c, row, column, 0, lanes=self.lanes)
                        total.value = k.fma(self.image.evaluate(k, n, y, x, c), weight, total.value)
            k.store(total.value, self.outputs, dy, dx, at)
