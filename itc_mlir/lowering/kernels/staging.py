"""Staging: copying rows of a layer's input, with their padding, into a thread's scratch memory.

The copy happens just before use, so it stays in the cache. It also converts the input to
channels-last and quantizes it, so those steps need no separate pass over memory.
"""

from collections.abc import Callable

from itc_mlir.dialects.types import I32, I64, U8, U16, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.layer import WORD_PIXELS, RowLayer, Rows
from itc_mlir.lowering.scalar import Element

WriteRow = Callable[[Position, View], None]
"""Writes row `y` of an unpadded image to a `[width, channels]` view."""

_MOST_INTERLEAVED_CHANNELS = 4


class StagedRows:
    """Room for `count` padded rows of a layer's input."""

    def __init__(self, k: KernelBuilder, layer: RowLayer, count: int, write: WriteRow) -> None:
        self._k, self._layer, self._write = k, layer, write
        geometry = layer.geometry
        shape = (count, geometry.padded_width, layer.pixel_stride(k.target.lanes))
        self.rows = k.scratch(shape, layer.staged_dtype)
        self._left = geometry.window.pad_before[1]
        right = self._left + geometry.input[2]
        if geometry.padded_width > geometry.input[2]:
            for slot in k.loop(count):
                self._fill(self.rows[slot].narrowed(0, 0, self._left))
                self._fill(self.rows[slot].narrowed(0, right, geometry.padded_width - right))

    def stage(self, slot: Position, padded_y: Position) -> None:
        k, geometry = self._k, self._layer.geometry
        (_, height, width, channels), top = geometry.input, geometry.window.pad_before[0]
        inside, y = self.rows[slot].narrowed(0, self._left, width), padded_y - top
        exists = k.within(y, height)
        with k.when(exists if geometry.is_padded else True):
            self._write(y, inside.narrowed(1, 0, channels))
        if geometry.is_padded:
            with k.when(exists ^ 1):
                self._fill(inside)

    def _fill(self, pixels: View) -> None:
        k, flat = self._k, pixels.in_shape(pixels.size)
        for start, lanes in k.tiles(flat.size, k.target.vector_bytes // flat.dtype.itemsize):
            k.store(k.constant(self._layer.fill, flat.dtype), flat, start, lanes=lanes)


class StagedWords:
    """Rows of bytes as `[word, channel]`, in which a word holds four neighbouring pixels."""

    def __init__(self, k: KernelBuilder, layer: RowLayer, count: int, write: WriteRow) -> None:
        self._k, self._plain = k, StagedRows(k, layer, 1, write)
        _, width, channels = self._plain.rows.shape
        # A window may read one word more, with weights of zero.
        shape = (count, ceil_div(width, WORD_PIXELS) + 1, round_up(channels, k.target.lanes))
        self.rows = k.scratch(shape, I32)

    def stage(self, slot: Position, padded_y: Position) -> None:
        k, plain, lanes = self._k, self._plain.rows[0], self._k.target.lanes
        (width, channels), size = plain.shape, k.target.vector_bytes
        self._plain.stage(0, padded_y)
        for word in k.loop(ceil_div(width, WORD_PIXELS)):
            pixels = [k.least(word * WORD_PIXELS + at, width - 1) for at in range(WORD_PIXELS)]
            for channel, count in k.tiles(channels, size):
                rows = [k.load(plain, x, channel, lanes=size) for x in pixels]
                if k.target.byte_dot == "i8":
                    rows = [row ^ 128 for row in rows]
                for at, words in zip(range(0, count, lanes), _as_words(k, rows), strict=False):
                    k.store(words, self.rows, slot, word, channel + at)


def _as_words(k: KernelBuilder, rows: list[Element]) -> list[Element]:
    """Interleave four vectors of bytes. Narrow shuffles are cheap only within 16 bytes."""
    lanes = k.target.lanes
    spread = [at % 4 * (lanes // 4) + at // 4 for at in range(lanes)]
    a, b, c, d = (k.shuffle(x := k.reinterpret(row, I32), x, spread) for row in rows)

    def zipped(first: Element, second: Element, dtype: DType) -> list[Element]:
        total, span = k.target.vector_bytes // dtype.itemsize, 16 // dtype.itemsize
        starts = (start + at for start in range(0, total, span) for at in range(span // 2))
        low = [start + side for start in starts for side in (0, total)]
        both = k.reinterpret(first, dtype), k.reinterpret(second, dtype)
        return [k.shuffle(*both, [pick + half for pick in low]) for half in (0, span // 2)]

    pairs = zip(zipped(a, b, U8), zipped(c, d, U8), strict=True)
    return [k.reinterpret(words, I32) for pair in pairs for words in zipped(*pair, U16)]


class SlidingRows:
    """A ring buffer of the rows under a layer's window. Each is produced when first needed."""

    def __init__(self, k: KernelBuilder, layer: RowLayer, write: WriteRow) -> None:
        self._k, self._geometry = k, layer.geometry
        self._count = layer.geometry.input_rows(1)
        self._staged = (StagedWords if layer.reads_words else StagedRows)(
            k, layer, self._count, write
        )
        self._next = k.variable(k.constant(0, I64))

    def advance_to(self, y: Position) -> Rows:
        """Bring in the rows that output row `y` reads."""
        k, first = self._k, self._geometry.input_row(y, 0)
        start = first
        if self._count > self._geometry.window.stride[0]:
            start = k.position(k.maximum(self._next.value, k.number(first)))
            self._next.value = k.number(first + self._count)
        for row in k.loop(start, first + self._count):
            self._staged.stage(row % self._count, row)
        return lambda row: self._staged.rows[row % self._count]


def staged_band(
    k: KernelBuilder, layer: RowLayer, image: Expression, n: Position, rows: Span, most: int
) -> Rows:
    """The input under those rows of the output, of which there are at most `most`."""
    geometry = layer.geometry
    staged = StagedRows(k, layer, geometry.input_rows(most), row_writer(k, image, n))
    top = geometry.input_row(rows.start, 0)
    for row in k.loop(top, geometry.input_row(rows.stop - 1, 0) + geometry.input_rows(1)):
        staged.stage(row - top, row)
    return lambda row: staged.rows[row - top]


def row_writer(k: KernelBuilder, image: Expression, n: Position) -> WriteRow:
    """Copy rows of image `n`, applying the elementwise ops that produce it."""

    def write(y: Position, row: View) -> None:
        source = image.mapped(lambda view: view[n, y])
        planar = any(
            view.strides[0] == 1 and view.strides[1] not in (0, 1) for view in source.views.values()
        )
        if planar and row.shape[1] <= _MOST_INTERLEAVED_CHANNELS and row.is_dense():
            _interleave(k, source, row)
        else:
            _copy(k, source, row)

    return write


def _copy(k: KernelBuilder, source: Expression, row: View) -> None:
    if all(view.reshaped((1, row.size)) for view in (row, *source.views.values())):
        source, row = (
            source.mapped(lambda view: view.in_shape(1, view.size)),
            row.in_shape(1, row.size),
        )
    for x in k.loop(row.shape[0]):
        for channel, lanes in k.tiles(row.shape[1], k.target.vector_bytes // row.dtype.itemsize):
            k.store(source.evaluate(k, x, channel, lanes=lanes).to(row.dtype), row, x, channel)


def _interleave(k: KernelBuilder, source: Expression, row: View) -> None:
    """Convert a channels-first row with few channels, such as RGB, to channels-last."""
    (width, channels), planes = row.shape, source.mapped(lambda view: view.permuted((1, 0)))
    for x, lanes in k.tiles(width, k.target.lanes):
        joined = k.concat([planes.evaluate(k, c, x, lanes=lanes) for c in range(channels)])
        picks = [c * lanes + pixel for pixel in range(lanes) for c in range(channels)]
        k.store(
            k.shuffle(joined, joined, picks).to(row.dtype), row.in_shape(row.size), x * channels
        )


def readable(layer: RowLayer, image: Expression) -> View | None:
    """A view of the input if the layer can read it directly, or None if it must be staged."""
    view = image.plain_view
    as_it_is = not layer.geometry.is_padded and layer.staged_dtype == layer.dtype
    return view if view and as_it_is and layer.can_read(view) else None
