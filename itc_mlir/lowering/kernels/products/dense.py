"""Convolution and matrix products, as register tiles of pixels by output channels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

from itc_mlir.dialects.types import DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.layer import RowLayer, Rows
from itc_mlir.lowering.kernels.products.arithmetic import Factors, Product, accumulator_dtype
from itc_mlir.lowering.kernels.products.cost_model import row_tiling
from itc_mlir.lowering.kernels.products.packing import Packed
from itc_mlir.lowering.kernels.products.tiles import Accumulators, vector_widths
from itc_mlir.lowering.kernels.products.tiling import Problem, Tiling
from itc_mlir.lowering.scalar import Element
from itc_mlir.targets import CACHE_LINE


@dataclass(frozen=True)
class Tile:
    n: Position
    y: Position
    x: Position
    height: int
    width: int
    group: Position
    channel: Position
    """Within the group."""
    channels: int

    def pixels(self) -> list[tuple[Position, Position]]:
        return [(self.y + dy, self.x + dx) for dy in range(self.height) for dx in range(self.width)]


@dataclass(frozen=True)
class DenseLayer(RowLayer):
    product: Product
    packed: Packed

    @property
    def staged_dtype(self) -> DType:
        return self.product.staged_dtype or self.dtype

    @property
    def groups(self) -> int:
        return self.packed.words.shape[1]

    @property
    def runs_per_row(self) -> int:
        """1 where a row of the window is contiguous in the input."""
        return self.packed.words.shape[3] // self.geometry.window.size[0]

    @property
    def steps(self) -> int:
        """In each run."""
        return self.packed.words.shape[4] * self.product.steps_per_word

    @property
    def multiply_adds(self) -> int:
        geometry = self.geometry
        return prod(geometry.output) * prod(geometry.window.size) * geometry.input[3] // self.groups

    @property
    def problem(self) -> Problem:
        return Problem(
            self.geometry,
            self.groups,
            steps=self.packed.words.shape[3] * self.steps,
            column_bytes=self.packed.words[0, 0, 0].size * 4,
            element_bytes=self.staged_dtype.itemsize,
            planes=self.product.planes,
            spare_registers=self.product.spare_registers,
            cost=self.product.cost,
        )

    def can_read(self, image: View) -> bool:
        """The steps must also end where the channels do, or the last would read past the image."""
        merged = self.geometry.window.size[1] // self.runs_per_row
        exact = self.steps * self.product.depth * self.groups == merged * image.shape[3]
        return exact and image.is_dense(2 if merged > 1 else 3)

    def pixel_stride(self, lanes: int) -> int:
        return self.geometry.input[3]

    def compute_row(
        self, k: KernelBuilder, source: Rows, row: View, n: Position, y: Position
    ) -> None:
        tiling = row_tiling(k.target, self.problem)
        for tile in self.tiles(k, tiling, n, Span(y, y + 1), 0):
            self.compute_tile(k, tile, source, lambda _: row)

    def tiles(
        self, k: KernelBuilder, tiling: Tiling, n: Position, rows: Span, part: Position
    ) -> Iterator[Tile]:
        """One task's tiles. A panel of weights serves all its pixels before the next is read."""
        _, height, width, channels = self.geometry.output
        channels, panel = channels // self.groups, tiling.vectors * k.target.lanes
        groups, span = Span(0, 1), None
        if self.groups > 1:
            groups = k.share(part, tiling.parts, self.groups)
        else:
            span = k.share(part, tiling.parts, channels, panel)
        for group in k.loop(groups.start, groups.stop):
            for channel, count in k.tiles(channels, panel, span):
                for y, tile_height in k.tiles(height, tiling.height, rows):
                    for x, tile_width in k.tiles(width, tiling.width):
                        yield Tile(n, y, x, tile_height, tile_width, group, channel, count)

    def compute_tile(
        self, k: KernelBuilder, tile: Tile, source: Rows, sink: Rows, ahead: Span | None = None
    ) -> None:
        """`ahead` is a stretch of the weights to prefetch meanwhile."""
        totals, planes = self._multiply(k, tile, source, ahead), self.product.planes
        channel = tile.group * (self.geometry.output[3] // self.groups) + tile.channel
        widths = vector_widths(tile.channels, k.target.lanes)
        for number, (y, x) in enumerate(tile.pixels()):
            columns = zip(
                *(totals[number * planes + plane] for plane in range(planes)), strict=True
            )
            vectors = [
                self.product.finish([k.take(plane, lanes) for plane in column])
                for column, (_, lanes) in zip(columns, widths, strict=True)
            ]
            self.epilogue.finish(k, vectors, (tile.n, y, x, channel), sink(y)[x])

    def panel(self, k: KernelBuilder, tile: Tile) -> View:
        """The tile's columns of weights, as `[vector, run, word, lane]`."""
        first, count = tile.channel // k.target.lanes, ceil_div(tile.channels, k.target.lanes)
        shared = self.packed.words.shape[0] == 1
        return self.packed.words[0 if shared else tile.n, tile.group].narrowed(0, first, count)

    def _multiply(
        self, k: KernelBuilder, tile: Tile, source: Rows, ahead: Span | None
    ) -> Accumulators:
        geometry, product, panel = self.geometry, self.product, self.panel(k, tile)
        pixels, vectors = tile.pixels(), panel.shape[0]
        first_channel = tile.group * (geometry.input[3] // self.groups)
        totals = Accumulators(k, self._initial(k, tile, vectors) * len(pixels))
        for tap_row in k.loop(geometry.window.size[0]):
            for tap in k.loop(self.runs_per_row):
                run = tap_row * self.runs_per_row + tap
                inputs = [
                    source(geometry.input_row(y, tap_row))[geometry.input_column(x, tap)]
                    for y, x in pixels
                ]
                runs = [x.narrowed(0, first_channel, self.steps * product.depth) for x in inputs]
                factors = Factors(runs, [panel[v, run] for v in range(vectors)], totals)
                product.add_run(k, factors, partial(self._prefetch, k, ahead, run))
        return totals

    def _initial(self, k: KernelBuilder, tile: Tile, vectors: int) -> list[list[Element]]:
        initial, lanes = self.packed.initial, k.target.lanes
        if initial is None:
            return [
                [k.splat(0, accumulator_dtype(self.product), lanes)] * vectors
            ] * self.product.planes
        return [
            [
                k.load(initial, plane, tile.group, tile.channel + v * lanes, lanes=lanes)
                for v in range(vectors)
            ]
            for plane in range(self.product.planes)
        ]

    def _prefetch(
        self,
        k: KernelBuilder,
        ahead: Span | None,
        run: Position,
        step: Position,
        phase: int,
        unroll: int,
    ) -> None:
        """Spread the prefetches evenly over the tile's steps."""
        if ahead is None:
            return
        step += run * self.steps
        words, length = self.packed.words, ahead.stop - ahead.start
        assert isinstance(length, int)
        pace, line = ceil_div(length, self.problem.steps), CACHE_LINE // 4
        flat = View((words.buffer.size,), (1,), words.buffer, words.dtype)
        for offset in range(round_up(phase * pace, line), (phase + 1) * pace, line):
            k.prefetch(flat, ahead.start + (step - phase) * pace + offset, level=2)
