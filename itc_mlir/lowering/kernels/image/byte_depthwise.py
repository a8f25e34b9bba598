"""Depthwise convolution of bytes on the four-way dot product.

The input is staged so that a word holds one channel of four neighbouring pixels. A row of the
window lies across those words in one of four ways, and its weights are shifted to match.
"""

from dataclasses import dataclass
from functools import cache, reduce
from math import prod

import numpy as np

from itc_mlir.dialects.itc import Window
from itc_mlir.dialects.types import I8, I32, U8, U32, Array, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Piece
from itc_mlir.lowering.kernels.layer import WORD_PIXELS, RowLayer, Rows
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed
from itc_mlir.support.targets import Target

_WIDEST_WINDOW = 8
_MOST_UNROLLED_ROWS = 3


def suits_byte_dot(target: Target, dtype: DType, window: Window) -> bool:
    is_narrow = 1 < window.size[1] <= _WIDEST_WINDOW and window.dilation[1] == 1
    return target.byte_dot is not None and dtype == U8 and is_narrow


def byte_filters(target: Target, taps: Array, zero_point: int, name: str) -> tuple[View, View]:
    """The `words` and `initial` of a layer, from weights as `[rows, columns, channels]`."""
    padded = np.pad(taps.astype(I8), [(0, 0), (0, -taps.shape[1] % WORD_PIXELS), (0, 0)])
    by_word = padded.reshape(len(taps), -1, WORD_PIXELS, taps.shape[2]).swapaxes(2, 3)
    staged_zero = zero_point - (128 if target.byte_dot == "i8" else 0)
    return (
        View.constant(np.ascontiguousarray(by_word).view(U32)[..., 0], name),
        View.constant(-staged_zero * padded.sum((0, 1), I32), f"{name}.start"),
    )


@dataclass(frozen=True)
class ByteDepthwiseLayer(RowLayer):
    words: View
    """`[row, word, channel]`, with four neighbouring taps in a word."""
    initial: View

    reads_words = True

    @property
    def multiply_adds(self) -> int:
        return prod(self.geometry.output) * prod(self.geometry.window.size)

    def can_read(self, image: View) -> bool:
        return False

    def pixel_stride(self, lanes: int) -> int:
        return self.geometry.input[3]

    def compute_row(
        self, k: KernelBuilder, source: Rows, row: View, n: Position, y: Position
    ) -> None:
        (_, _, width, channels), usual = self.geometry.output, self.usual.output[2]
        size = round_up(ceil_div(usual, ceil_div(usual, k.target.registers // 2)), WORD_PIXELS)
        if (height := self.geometry.window.size[0]) <= _MOST_UNROLLED_ROWS:
            # Emitted here, the rows' addresses stay out of the loops.
            for tap in range(height):
                k.index_value(source(self.geometry.input_row(y, tap)).offset)
        starts_a_word = True
        for x, count in k.tiles(width, size):
            # Where the width varies, a short tile can follow another.
            starts_a_word &= is_fixed(width) or count % WORD_PIXELS == 0
            for channel, lanes in k.tiles(channels, k.target.lanes):
                totals = self._sum_tile(k, source, y, x, count, starts_a_word, channel, lanes)
                pieces = [
                    Piece(total, (n, y, x + pixel, channel), row[x + pixel])
                    for pixel, total in enumerate(totals)
                ]
                self.epilogue.finish_all(k, pieces)

    def _sum_tile(
        self,
        k: KernelBuilder,
        source: Rows,
        y: Position,
        x: Position,
        count: int,
        starts_a_word: bool,
        channel: Position,
        lanes: int,
    ) -> list[Element]:
        geometry, (height, taps) = self.geometry, self.geometry.window.size
        start = k.broadcast(k.load(self.initial, channel, lanes=lanes), lanes)
        totals, left = [k.variable(start) for _ in range(count)], geometry.input_column(x, 0)
        for tap_row in range(height) if height <= _MOST_UNROLLED_ROWS else k.loop(height):
            line = source(geometry.input_row(y, tap_row))
            words = [
                k.load(self.words, tap_row, word, channel, lanes=lanes)
                for word in range(self.words.shape[1])
            ]

            @cache
            def inputs(word: Position, line: View = line) -> Element:
                return k.load(line, left // WORD_PIXELS + word, channel, lanes=lanes)

            for pixel, total in enumerate(totals):
                column = geometry.input_column(pixel, 0) + (0 if starts_a_word else left % 4)
                for word, weight in enumerate(_shifted(k, words, taps, column % WORD_PIXELS)):
                    x_word = inputs(column // WORD_PIXELS + word)
                    total.value = k.dot(k.target.byte_dot or "u8", total.value, x_word, weight)
        return [total.value for total in totals]


def _shifted(k: KernelBuilder, words: list[Element], taps: int, lead: Position) -> list[Element]:
    """The words of a row of taps, with `lead` zero bytes before the first."""
    if isinstance(lead, int) and lead == 0:
        return [word.read_as(I32) for word in words]
    bits, most = k.number(lead * 8).to(U32), lead if isinstance(lead, int) else WORD_PIXELS - 1
    # In two steps, since a shift by all 32 bits is undefined.
    carried = [[], *([word >> 8 >> 24 - bits] for word in words)]
    kept = [*([word << bits] for word in words), []]
    parts = [own + carry for own, carry in zip(kept, carried, strict=True)]
    used = parts[: ceil_div(most + taps, WORD_PIXELS)]
    return [reduce(Element.__or__, part).read_as(I32) for part in used]
