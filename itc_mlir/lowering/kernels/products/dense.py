"""Convolution and matrix products, as register tiles of pixels by output channels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from itc_mlir.dialects.types import I64, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Piece, pieces_of
from itc_mlir.lowering.kernels.layer import RowLayer, Rows
from itc_mlir.lowering.kernels.products.arithmetic import Factors, Product, accumulator_dtype
from itc_mlir.lowering.kernels.products.cost_model import row_tiling
from itc_mlir.lowering.kernels.products.packing import Packed
from itc_mlir.lowering.kernels.products.tiles import Accumulators, vector_widths
from itc_mlir.lowering.kernels.products.tiling import Pixels, Problem, Tiling
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import Dim, is_fixed
from itc_mlir.support.targets import CACHE_LINE

_WIDE_IMAGE = 64
"""From this width on, the small tiles at the end of each row cost little."""


@dataclass(frozen=True)
class Tile:
    n: Position
    pixels: list[tuple[Position, Position]]
    number: Position
    """Among the tiles of its band that share their channels."""
    group: Position
    channel: Position
    """Within the group."""
    channels: int
    real: Position | None = None
    """In a run of pixels, how many are new. The others repeat the last of the band."""


@dataclass(frozen=True)
class Ahead:
    """A stretch of the weights to prefetch, of `pace` words for each step of a tile."""

    start: Position
    pace: Dim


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
        """The number of reduction steps in each contiguous run of the input."""
        return self.packed.steps

    @property
    def multiply_adds(self) -> int:
        geometry = self.geometry
        return prod(geometry.output) * prod(geometry.window.size) * geometry.input[3] // self.groups

    @property
    def problem(self) -> Problem:
        pixels = Pixels.RUN if self.usual.output[2] < _WIDE_IMAGE else Pixels.ROW
        return Problem(
            self.usual,
            self.groups,
            steps=self.packed.words.shape[3] * self.steps,
            column_bytes=self.packed.words[0, 0, 0].size * 4,
            element_bytes=self.staged_dtype.itemsize,
            planes=self.product.planes,
            spare_registers=self.product.spare_registers,
            cost=self.product.cost,
            rereads_weights=self.product.rereads_weights,
            pixels=Pixels.RECTANGLE if is_fixed(self.geometry.output[2]) else pixels,
            varies=(not is_fixed(self.geometry.output[1]), not is_fixed(self.geometry.output[2])),
        )

    def can_read(self, image: View) -> bool:
        """Whether the image can be read without staging, and without reading past its end."""
        merged = self.geometry.window.size[1] // self.runs_per_row
        exact = self.steps * self.product.depth * self.groups == merged * image.shape[3]
        return exact and image.is_dense(2 if merged > 1 else 3)

    def pixel_stride(self, lanes: int) -> int:
        return self.geometry.input[3]

    def compute_row(
        self, k: KernelBuilder, source: Rows, row: View, n: Position, y: Position
    ) -> None:
        tiling = row_tiling(k.target, replace(self.problem, pixels=Pixels.RECTANGLE))
        for tile in self.tiles(k, tiling, n, Span(y, y + 1), 0):
            self.compute_tile(k, tile, source, lambda _: row)

    def tiles(
        self,
        k: KernelBuilder,
        tiling: Tiling,
        n: Position,
        rows: Span,
        part: Position,
        in_runs: bool = False,
    ) -> Iterator[Tile]:
        """One task's tiles. A panel of weights serves all its pixels before the next is read."""
        channels, panel = self.geometry.output[3] // self.groups, tiling.vectors * k.target.lanes
        groups, span = Span(0, 1), None
        if self.groups > 1:
            groups = k.share(part, tiling.parts, self.groups)
        else:
            span = k.share(part, tiling.parts, channels, panel)
        for group in k.loop(groups.start, groups.stop):
            for channel, count in k.tiles(channels, panel, span):
                places = (self._runs if in_runs else self._rectangles)(k, tiling, rows)
                for pixels, number, real in places:
                    yield Tile(n, pixels, number, group, channel, count, real)

    def _rectangles(self, k: KernelBuilder, tiling: Tiling, rows: Span) -> Iterator[Any]:
        _, height, width, _ = self.geometry.output
        for y, tile_height in k.tiles(height, tiling.height, rows):
            for x, tile_width in k.tiles(width, tiling.width):
                pixels = [(y + dy, x + dx) for dy in range(tile_height) for dx in range(tile_width)]
                above = (y - rows.start) // tiling.height * ceil_div(width, tiling.width)
                yield pixels, above + x // tiling.width, None

    def _runs(self, k: KernelBuilder, tiling: Tiling, rows: Span) -> Iterator[Any]:
        """Yield tiles of consecutive pixels in row-major order, without using division."""
        width = self.geometry.output[2]
        total, usually = (
            (rows.stop - rows.start) * width,
            prod(self.usual.output[1:3]) // tiling.width,
        )
        y, x = (k.variable(k.number(start)) for start in (rows.start, 0))
        for number in k.loop(ceil_div(total, tiling.width), usually=usually):  # pyright: ignore[reportArgumentType]
            pixels, real = [], total - number * tiling.width
            for taken in range(1, tiling.width + 1):
                pixels.append((k.position(y.value), k.position(x.value)))
                following = x.value + (k.number(real) > taken).to(I64)
                wraps = k.compare("eq", following, width)
                y.value, x.value = y.value + wraps.to(I64), k.select(wraps, 0, following)
            yield pixels, number, real

    def compute_tile(
        self, k: KernelBuilder, tile: Tile, source: Rows, sink: Rows, ahead: Ahead | None = None
    ) -> None:
        totals, planes = self._multiply(k, tile, source, ahead), self.product.planes
        channel, widths = self.first_channel(tile), vector_widths(tile.channels, k.target.lanes)
        pieces: list[Piece] = []
        for number, (y, x) in enumerate(tile.pixels):
            columns = zip(
                *(totals[number * planes + plane] for plane in range(planes)), strict=True
            )
            vectors = [
                self.product.finish([k.take(plane, lanes) for plane in column])
                for column, (_, lanes) in zip(columns, widths, strict=True)
            ]
            own = pieces_of(k, vectors, (tile.n, y, x, channel), sink(y)[x])
            if tile.real is None:
                pieces += own
                continue
            # An epilogue may read what it overwrites, so it must not run twice.
            with k.when(number == 0 or k.number(tile.real) > number):
                self.epilogue.finish_all(k, own)
        self.epilogue.finish_all(k, pieces)

    def first_channel(self, tile: Tile) -> Position:
        return tile.group * (self.geometry.output[3] // self.groups) + tile.channel

    def panel(self, k: KernelBuilder, tile: Tile) -> View:
        """The tile's columns of weights, as `[vector, run, word, lane]`."""
        first, count = tile.channel // k.target.lanes, ceil_div(tile.channels, k.target.lanes)
        shared = self.packed.words.shape[0] == 1
        return self.packed.words[0 if shared else tile.n, tile.group].narrowed(0, first, count)

    def _multiply(
        self, k: KernelBuilder, tile: Tile, source: Rows, ahead: Ahead | None
    ) -> Accumulators:
        geometry, product, panel = self.geometry, self.product, self.panel(k, tile)
        pixels, vectors = tile.pixels, panel.shape[0]
        first_channel = tile.group * (geometry.input[3] // self.groups)
        totals = Accumulators(k, self._initial(k, tile, vectors) * len(pixels))

        def under(y: Position, x: Position, tap_row: Position, tap: Position) -> View:
            pixel = source(geometry.input_row(y, tap_row))[geometry.input_column(x, tap)]
            return pixel if tile.real is None else replace(pixel, offset=k.settled(pixel.offset))

        for tap_row in k.loop(geometry.window.size[0]):
            for tap in k.loop(self.runs_per_row):
                run = tap_row * self.runs_per_row + tap
                inputs = [under(y, x, tap_row, tap) for y, x in pixels]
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
        ahead: Ahead | None,
        run: Position,
        step: Position,
        phase: int,
        unroll: int,
    ) -> None:
        """Spread the prefetches evenly over the tile's steps."""
        if ahead is None:
            return
        step += run * self.steps
        words, pace, line = self.packed.words, ahead.pace, CACHE_LINE // 4
        flat = View((words.buffer.size,), (1,), words.buffer, words.dtype)
        if not is_fixed(pace):
            k.prefetch(flat, ahead.start + step * pace, level=2)
            return
        for offset in range(round_up(phase * pace, line), (phase + 1) * pace, line):
            k.prefetch(flat, ahead.start + (step - phase) * pace + offset, level=2)
