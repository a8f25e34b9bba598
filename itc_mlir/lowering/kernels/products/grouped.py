"""Matrix products with per-group quantization scales.

With one input row, the kernel is limited by memory bandwidth. The weights are the unsigned operand
of the dot product, so 4-bit weights unpack with a mask. Their zero points are subtracted
afterwards, as `zero_point * sum(inputs)`.
"""

from dataclasses import dataclass
from math import prod

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import (
    F32,
    I8,
    I32,
    I64,
    shape_of,
)
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped, with_dense_rows
from itc_mlir.lowering.kernels.general.reduction import Combiner, reduce_row
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.grouped_weights import (
    GroupedWeights,
    Table,
    input_zero,
    pack,
)
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.kernels.products.varying import usual_rows
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed
from itc_mlir.support.targets import CACHE_LINE

_SUM = Combiner("sum", I32)
_MOST_VECTORS = 4
_MOST_NIBBLE_PRODUCTS = 32
_WORDS_PER_LINE = CACHE_LINE // I32.itemsize
_WORDS_AHEAD = 2048
"""Enough lines on their way to hide the latency of memory."""


def is_grouped_linear(producer: Operation) -> bool:
    return isinstance(producer, itc.GroupedLinearOp) and all(
        itc.constant_value(operand) is not None for operand in producer.operands[2:]
    )


@dataclass(frozen=True)
class _Division:
    height: int
    width: int
    """In vectors."""
    band: int
    """The most rows of a task."""
    grid: tuple[int, int]
    """The shares of the output channels, and of the rows."""


def lower_grouped_linear(planner: KernelPlanner, op: Operation) -> None:
    linear = members_of(op)[0]
    assert isinstance(linear, itc.GroupedLinearOp)
    view, weight = planner.view(linear.input), planner.view(linear.weight)
    (*outer, depth), channels, order = view.shape, weight.shape[0], tuple(range(len(view.shape)))
    rows, groups = prod(outer), depth // linear.group.value.data
    inputs = with_dense_rows(planner, reshaped(planner, view, (rows, depth)))
    scales = planner.view(linear.input_scale).broadcast_to((*outer, groups))
    scales = reshaped(planner, scales, (rows, groups))
    epilogue = Expression.epilogue(planner, op).arranged(planner, order, (rows, channels))
    output = allocate_output(planner, op, order, (rows, channels))
    tiling = _choose_tiling(planner, rows, depth, ceil_div(channels, planner.target.lanes))
    weights = pack(planner.target, linear, weight.buffer.name)
    arguments = linear, tiling, inputs, scales, weights, epilogue, output
    work = rows * depth * channels
    planner.launch(
        "grouped_linear",
        tiling.grid,
        _multiply,
        *arguments,
        multiply_adds=work,
        integer=True,
    )


def _choose_tiling(planner: KernelPlanner, rows: int, depth: int, vectors: int) -> _Division:
    target, usual = planner.target, usual_rows(planner.axes, rows)
    threads = planner.threads_for(vectors * depth * max(8, usual) // 8)
    threads = threads if is_fixed(rows) else planner.threads
    if rows == 1:
        # Memory sets the pace, so each thread reads one stream, a column after the other.
        return _Division(1, 1, 1, (min(vectors, threads), 1))
    spare = 2 if target.pair_dot else 3 if target.byte_dot else 7
    height, width = best_tile(target, usual, vectors, True, spare, _MOST_VECTORS)
    band = max(1, target.l2_bytes // 4 // (depth * height)) * height
    band = min(rows if is_fixed(rows) else round_up(2 * usual, height), band)
    parts = min(ceil_div(vectors, width), 2 * threads)
    return _Division(height, width, band, (parts, ceil_div(rows, band)))


def _multiply(
    k: KernelBuilder,
    op: itc.GroupedLinearOp,
    tiling: _Division,
    inputs: View,
    scales: View,
    weights: GroupedWeights,
    epilogue: Expression,
    output: View,
) -> None:
    k.contract = True
    (rows, channels), (parts, bands) = output.shape, tiling.grid
    panel = tiling.width * k.target.lanes
    span, share = (
        k.share(k.task[1], bands, rows, tiling.height),
        k.share(k.task[0], parts, channels, panel),
    )
    task = _Task(k, op, weights, tiling, span)
    if rows == 1:
        for word in k.loop(0, _WORDS_AHEAD, _WORDS_PER_LINE):
            k.prefetch(weights.columns, share.start // k.target.lanes, word)
    for row in k.loop(span.start, span.stop):
        task.stage(inputs[row], scales[row], row)
    for channel, count in k.tiles(channels, panel, share):
        for top, size in k.tiles(rows, tiling.height, span):
            for row, results in enumerate(task.multiply(top, size, channel, count)):
                epilogue.finish(k, results, (top + row, channel), output[top + row])


class _Task:
    """A band of rows, and some of the output channels."""

    def __init__(
        self,
        k: KernelBuilder,
        op: itc.GroupedLinearOp,
        weights: GroupedWeights,
        tiling: _Division,
        span: Span,
    ) -> None:
        self.k, self.op, self.weights, self.tiling, self.first = k, op, weights, tiling, span.start
        self.size, self.lanes = op.group.value.data, k.target.lanes
        self.groups = shape_of(op.input)[-1] // self.size
        self.pace = None
        """The words to fetch for each row and group, where a call may have few rows."""
        if not is_fixed(*shape_of(op.input)):
            length, count = tiling.width * weights.columns.shape[1], span.stop - span.start
            rounds = k.maximum(k.number(count * self.groups), 1).to(F32)
            self.pace = (length / rounds + 0.999).to(I64)
        self.inputs = k.scratch([tiling.band, self.groups, self.size], weights.input_dtype)
        self.scales = k.scratch([tiling.band, self.groups], F32)
        self.offsets = k.scratch([tiling.band, self.groups], I32)
        self.results = k.scratch([tiling.height, tiling.width * self.lanes], F32)

    def stage(self, row: View, scales: View, number: Position) -> None:
        """Convert a row to signed integers, and compute each group's zero-point correction."""
        k, zero, number = self.k, self.weights.zero_points, number - self.first
        for group in k.loop(self.groups):

            def signed(at: Position, lanes: int, group: Position = group) -> Element:
                x = k.load(row, group * self.size + at, lanes=lanes)
                x = x if x.dtype == I8 else (x ^ 128).read_as(I8)
                k.store(x.to(self.inputs.dtype), self.inputs, number, group, at)
                return x.to(I32)

            total = input_zero(self.op) * self.size - reduce_row(k, _SUM, self.size, signed)
            k.store(total * (zero if isinstance(zero, int) else 1), self.offsets, number, group)
            k.store(k.load(scales, group), self.scales, number, group)

    def multiply(
        self, top: Position, rows: int, channel: Position, count: int
    ) -> list[list[Element]]:
        k, lanes, top = self.k, self.lanes, top - self.first
        widths = vector_widths(count, lanes)
        vectors = [channel // lanes + v for v in range(len(widths))]
        per_channel = self.weights.scales.entries == 1
        # The registers hold the integer sums, so the scaled ones live in the L1 cache.
        Accumulators(k, [[k.splat(0, F32, lanes)] * len(vectors)] * rows).store(self.results)
        for group in k.loop(self.groups):
            self._prefetch(vectors, top, rows, group)
            sums = self._sum_group(top, rows, vectors, group)
            scales = [1 if per_channel else self._scale(vector, group) for vector in vectors]
            for row in range(rows):
                input_scale = k.load(self.scales, top + row, group)
                for (at, _), scale, total in zip(widths, scales, sums[row], strict=True):
                    before = k.load(self.results, row, at, lanes=lanes)
                    k.store(
                        k.fma(total.to(F32) * scale, input_scale, before), self.results, row, at
                    )
        scales = [self._scale(vector, 0) if per_channel else 1 for vector in vectors]
        return [
            [
                k.take(k.load(self.results, row, at, lanes=lanes) * scale, width)
                for (at, width), scale in zip(widths, scales, strict=True)
            ]
            for row in range(rows)
        ]

    def _scale(self, vector: Position, group: Position) -> Element:
        return self.weights.load(self.k, self.weights.scales, vector, group).to(F32)

    def _sum_group(
        self, top: Position, rows: int, vectors: list[Position], group: Position
    ) -> Accumulators:
        k, weights = self.k, self.weights

        def start(row: Position, vector: Position) -> Element:
            total = k.broadcast(k.load(self.offsets, row, group), self.lanes)
            if isinstance(weights.zero_points, Table):
                total *= weights.load(k, weights.zero_points, vector, group).to(I32)
            return total + weights.load(k, weights.sums, vector, group) if weights.sums else total

        def starts() -> list[list[Element]]:
            return [[start(top + row, vector) for vector in vectors] for row in range(rows)]

        # A short group of nibbles cannot overflow 16 bits, so its sums are widened only once.
        in_halves = weights.dot == "u8-small" and self.size <= _MOST_NIBBLE_PRODUCTS
        dot, zeros = (
            "u8-halves" if in_halves else weights.dot,
            [k.splat(0, I32, self.lanes)] * len(vectors),
        )
        depth = I32.itemsize // self.inputs.dtype.itemsize
        sums, steps = Accumulators(k, [zeros] * rows if in_halves else starts()), self.size // depth
        for step in k.unrolled(steps, 32 // depth if rows == 1 or in_halves else 8 // depth):
            loaded = [weights.factor(k, vector, group * steps + step) for vector in vectors]
            for row in range(rows):
                x = k.load(self.inputs, top + row, group, step * depth, lanes=depth)
                word = k.lane(k.reinterpret(x, I32), 0)
                sums.multiply_add(row, word, loaded, lambda x, w, total: k.dot(dot, total, w, x))
        ones = k.constant(0x00010001, I32)
        for row, firsts in enumerate(starts() if in_halves else ()):
            sums[row] = [
                k.dot("i16", first, half, ones)
                for first, half in zip(firsts, sums[row], strict=True)
            ]
        return sums

    def _prefetch(self, vectors: list[Position], top: Position, rows: int, group: Position) -> None:
        """Fetch as fast as the panel is used: the next one, or for one row, what is near."""
        k, columns, tiling = self.k, self.weights.columns, self.tiling
        if self.pace is not None:
            start = k.position(self.pace * k.number(top * self.groups + group * rows))
            for word in k.loop(0, k.position(self.pace * rows), _WORDS_PER_LINE):
                k.prefetch(columns, vectors[0] + len(vectors), start + word, level=2)
            return
        rounds, length = (
            ceil_div(tiling.band, tiling.height) * self.groups,
            len(vectors) * columns.shape[1],
        )
        pace = ceil_div(length, rounds)
        ahead, level = (_WORDS_AHEAD, 1) if tiling.band == 1 else (length, 2)
        start = ahead + (top // tiling.height * self.groups + group) * pace
        for word in range(0, pace, _WORDS_PER_LINE):
            self.k.prefetch(columns, vectors[0], start + word, level=level)
