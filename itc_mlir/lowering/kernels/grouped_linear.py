"""Matrix products whose scales change every few features.

With one row this streams the weights at the speed of memory. The weights are the unsigned operand
of the dot product, so 4-bit ones unpack with a mask, and their zero points come off afterwards as
`zero_point * sum(inputs)`.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import (
    F16,
    F32,
    I4,
    I8,
    I16,
    I32,
    U4,
    U8,
    Array,
    dtype_of,
    integer_range,
)
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped, with_dense_rows
from itc_mlir.lowering.kernels.general.reduction import Combiner, reduce_row
from itc_mlir.lowering.kernels.image.packing import columns
from itc_mlir.lowering.kernels.image.products import words_of
from itc_mlir.lowering.kernels.program import ProgramBuilder
from itc_mlir.lowering.kernels.reuse import launch_shared
from itc_mlir.lowering.kernels.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.scalar import Value
from itc_mlir.targets import CACHE_LINE, Target

_LOW_NIBBLES = 0x0F0F0F0F
_MOST_VECTORS = 4
_BYTES_AHEAD = 2048
"""Enough lines on their way to hide the latency of memory."""


def is_grouped_linear(producer: Operation) -> bool:
    return isinstance(producer, itc.GroupedLinearOp) and all(
        itc.constant_value(operand) is not None for operand in producer.operands[2:]
    )


@dataclass(frozen=True)
class _Weights:
    """Columns of one vector of output channels each, as `[vector, group, ..., lane]`."""

    words: View
    nibbles: bool
    scales: View
    """With a single group if they are per channel."""
    zero_points: View | int
    sums: View | None
    """Of each group, if the input has a zero point."""


@dataclass(frozen=True)
class _Tiling:
    height: int
    width: int
    """In vectors."""
    band: int
    """The most rows of a task."""
    grid: tuple[int, int]
    """The shares of the output channels, and of the rows."""


def lower_grouped_linear(program: ProgramBuilder, op: Operation) -> None:
    linear = members_of(op)[0]
    assert isinstance(linear, itc.GroupedLinearOp)
    view, weight = program.view(linear.input), program.view(linear.weight)
    (*outer, depth), channels, order = view.shape, weight.shape[0], tuple(range(len(view.shape)))
    rows, groups = prod(outer), depth // linear.group.value.data
    inputs = with_dense_rows(program, reshaped(program, view, (rows, depth)))
    scales = program.view(linear.input_scale).broadcast_to((*outer, groups))
    scales = reshaped(program, scales, (rows, groups))
    epilogue = Expression.epilogue(program, op).arranged(program, order, (rows, channels))
    output = allocate_output(program, op, order, (rows, channels))
    tiling = _choose_tiling(program, rows, depth, ceil_div(channels, program.target.lanes))
    weights = _pack(program.target, linear, weight.buffer.name)
    arguments = linear, tiling, inputs, scales, weights, epilogue, output
    work = rows * depth * channels
    launch_shared(
        program,
        "grouped_linear",
        tiling.grid,
        _multiply,
        *arguments,
        multiply_adds=work,
        integer=True,
    )


def _choose_tiling(program: ProgramBuilder, rows: int, depth: int, vectors: int) -> _Tiling:
    target, threads = program.target, program.threads_for(vectors * depth * max(1, rows / 8))
    if rows == 1:
        # Memory sets the pace, so narrow panels cost nothing, and they divide most evenly.
        width = min(vectors, CACHE_LINE // target.vector_bytes)
        return _Tiling(1, width, 1, (min(ceil_div(vectors, width), threads), 1))
    spare = 3 + (0 if target.byte_dot else 4)
    height, width = best_tile(target, rows, vectors, True, spare, _MOST_VECTORS)
    band = min(rows, max(1, target.l2_bytes // 4 // (depth * height)) * height)
    parts = min(ceil_div(vectors, width), 2 * threads)
    return _Tiling(height, width, band, (parts, ceil_div(rows, band)))


def _multiply(
    k: KernelBuilder,
    op: itc.GroupedLinearOp,
    tiling: _Tiling,
    inputs: View,
    scales: View,
    weights: _Weights,
    epilogue: Expression,
    output: View,
) -> None:
    k.contract = True
    (rows, channels), (parts, bands), panel = (
        output.shape,
        tiling.grid,
        tiling.width * k.target.lanes,
    )
    span = k.share(k.task[1], bands, rows, tiling.height)
    task = _Task(k, op, weights, tiling, span.start)
    for row in k.loop(span.start, span.stop):
        task.stage(inputs[row], scales[row], row)
    for channel, count in k.tiles(channels, panel, k.share(k.task[0], parts, channels, panel)):
        for top, size in k.tiles(rows, tiling.height, span):
            for row, results in enumerate(task.multiply(top, size, channel, count)):
                epilogue.finish(k, results, (top + row, channel), output[top + row])


def _input_zero(op: itc.GroupedLinearOp) -> int:
    """The input's zero point once it is signed."""
    return op.zero_point.value.data - (128 if dtype_of(op.input) == U8 else 0)


def _pack(target: Target, op: itc.GroupedLinearOp, name: str) -> _Weights:
    weight, scale, zero = (np.asarray(itc.constant_value(operand)) for operand in op.operands[2:])
    (channels, depth), size = weight.shape, op.group.value.data
    nibbles = weight.dtype in (I4, U4)
    shift = integer_range(weight.dtype)[0] + (128 if target.byte_dot == "i8" and not nibbles else 0)
    grouped = (weight.astype(I16) - shift).reshape(channels, depth // size, size)

    def constant(array: Array, role: str) -> View:
        return View.constant(columns(array, 0, target.lanes), name + role)

    def per_group(array: Array, groups: int = depth // size) -> Array:
        return np.broadcast_to(array, (channels, groups))

    zeros = per_group(zero.astype(I16) - shift)
    with np.errstate(over="ignore"):
        # Scales are a sixth of the bytes at 4 bits, so halve them where that loses nothing.
        scale = scale.astype(F16) if (scale.astype(F16) == scale).all() else scale
    narrow = zeros.astype(U8 if zeros.min() >= 0 else I8)
    return _Weights(
        words=constant(words_of(grouped.astype(U8), nibbles), ""),
        nibbles=nibbles,
        scales=constant(per_group(scale, np.atleast_1d(scale).shape[-1]), ".scale"),
        zero_points=int(zeros.flat[0]) if zeros.min() == zeros.max() else constant(narrow, ".zero"),
        sums=constant(grouped.sum(2, I32) * -_input_zero(op), ".sum") if _input_zero(op) else None,
    )


class _Task:
    """A band of rows, and some of the output channels."""

    def __init__(
        self,
        k: KernelBuilder,
        op: itc.GroupedLinearOp,
        weights: _Weights,
        tiling: _Tiling,
        first: Position,
    ) -> None:
        self.k, self.op, self.weights, self.tiling, self.first = k, op, weights, tiling, first
        self.size, self.groups = op.group.value.data, weights.words.shape[1]
        self.lanes = k.target.lanes
        self.inputs = k.scratch([tiling.band, self.groups, self.size], I8)
        self.scales = k.scratch([tiling.band, self.groups], F32)
        self.offsets = k.scratch([tiling.band, self.groups], I32)
        self.results = k.scratch([tiling.height, tiling.width * self.lanes], F32)

    def stage(self, row: View, scales: View, number: Position) -> None:
        """Make a row signed, and note what the weights' zero points take from each group."""
        k, zero = self.k, self.weights.zero_points
        for group in k.loop(self.groups):

            def signed(at: Position, lanes: int, group: Position = group) -> Value:
                x = k.load(row, group * self.size + at, lanes=lanes)
                x = x if x.dtype == I8 else (x ^ 128).read_as(I8)
                k.store(x, self.inputs, number - self.first, group, at)
                return x.to(I32)

            total = _input_zero(self.op) * self.size - reduce_row(
                k, Combiner("sum", I32), self.size, signed
            )
            k.store(
                total * (zero if isinstance(zero, int) else 1),
                self.offsets,
                number - self.first,
                group,
            )
            k.store(k.load(scales, group), self.scales, number - self.first, group)

    def multiply(
        self, top: Position, rows: int, channel: Position, count: int
    ) -> list[list[Value]]:
        k, lanes, top = self.k, self.lanes, top - self.first
        widths = vector_widths(count, lanes)
        vectors = [channel // lanes + v for v in range(len(widths))]
        per_channel = self.weights.scales.shape[1] == 1
        # The registers hold the integer sums, so the scaled ones live in the L1 cache.
        Accumulators(k, [[k.splat(0, F32, lanes)] * len(vectors)] * rows).store(self.results)
        for group in k.loop(self.groups):
            self._prefetch(vectors, top, group)
            sums = self._sum_group(top, rows, vectors, group)
            for row in range(rows):
                input_scale = k.load(self.scales, top + row, group)
                for (at, _), vector, total in zip(widths, vectors, sums[row], strict=True):
                    term = (
                        total.to(F32)
                        if per_channel
                        else total.to(F32) * self._lanes(self.weights.scales, vector, group).to(F32)
                    )
                    k.store(
                        k.fma(term, input_scale, k.load(self.results, row, at, lanes=lanes)),
                        self.results,
                        row,
                        at,
                    )
        return [
            [
                k.load(self.results, row, at, lanes=width)
                * (
                    k.load(self.weights.scales, vector, 0, 0, lanes=width).to(F32)
                    if per_channel
                    else 1
                )
                for (at, width), vector in zip(widths, vectors, strict=True)
            ]
            for row in range(rows)
        ]

    def _lanes(self, view: View, *index: Position) -> Value:
        return self.k.load(view, *index, 0, lanes=self.lanes)

    def _sum_group(
        self, top: Position, rows: int, vectors: list[Position], group: Position
    ) -> Accumulators:
        k, weights, kind = self.k, self.weights, self.k.target.byte_dot or "u8"

        def start(row: Position, vector: Position) -> Value:
            total = k.broadcast(k.load(self.offsets, row, group), self.lanes)
            if isinstance(weights.zero_points, View):
                total *= self._lanes(weights.zero_points, vector, group).to(I32)
            return (
                total if weights.sums is None else total + self._lanes(weights.sums, vector, group)
            )

        def weight(vector: Position, step: Position) -> Value:
            if not weights.nibbles:
                return self._lanes(weights.words, vector, group, step)
            word = self._lanes(weights.words, vector, group, step // 2)
            return (word >> 4 if step % 2 == 1 else word) & _LOW_NIBBLES

        sums = Accumulators(
            k, [[start(top + row, vector) for vector in vectors] for row in range(rows)]
        )
        for step in k.unrolled(self.size // 4, 8 if rows == 1 else 2):
            loaded = [weight(vector, step) for vector in vectors]
            for row in range(rows):
                quad = k.reinterpret(k.load(self.inputs, top + row, group, step * 4, lanes=4), I32)
                sums.multiply_add(
                    row, k.lane(quad, 0), loaded, lambda x, w, total: k.dot(kind, total, w, x)
                )
        return sums

    def _prefetch(self, vectors: list[Position], top: Position, group: Position) -> None:
        """Fetch the next panel at the pace at which this one is used, or for one row, sooner."""
        weights, tiling = self.weights, self.tiling
        groups_ahead = ceil_div(_BYTES_AHEAD, weights.words[0, 0].size * I32.itemsize)
        for view in (weights.words, weights.scales, weights.zero_points, weights.sums):
            if not isinstance(view, View) or view.shape[1] != self.groups:
                continue
            tiles, size = ceil_div(tiling.band, tiling.height), view[0, 0].size
            if tiling.band == len(vectors) == 1:
                pace, start = size, (group + groups_ahead) * size - view[0].size
            else:
                pace = ceil_div(len(vectors) * size, tiles)
                start = (top // tiling.height * self.groups + group) * pace
            following = view[vectors[-1] + 1].in_shape(view[0].size)
            for at in range(0, pace, CACHE_LINE // view.dtype.itemsize):
                self.k.prefetch(following, start + at, level=2)
