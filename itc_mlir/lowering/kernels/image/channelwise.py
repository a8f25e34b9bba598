"""Depthwise convolution and pooling, in which each channel is computed independently."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod

import numpy as np

from itc_mlir.dialects.types import F32, I32, I64, U8, U16, Array, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Piece
from itc_mlir.lowering.kernels.layer import RowLayer, Rows
from itc_mlir.lowering.scalar import Element

_MOST_UNROLLED_TAPS = 7
_MOST_UNROLLED_ROWS = 3
_LONGEST_FLOAT_SUM = 2**24 // (255 * 128)


class Reduction(ABC):
    """How the elements of one window are combined."""

    def lanes(self, k: KernelBuilder) -> int:
        return k.target.lanes

    @abstractmethod
    def start(self, k: KernelBuilder, channel: Position, lanes: int) -> Element: ...

    def weight(self, k: KernelBuilder, *tap_and_channel: Position, lanes: int) -> Element | None:
        return None

    @abstractmethod
    def step(
        self, k: KernelBuilder, total: Element, x: Element, weight: Element | None
    ) -> Element: ...

    def finish(self, k: KernelBuilder, total: Element, y: Position, x: Position) -> Element:
        return total


@dataclass(frozen=True)
class Maximum(Reduction):
    dtype: DType
    lowest: float

    def lanes(self, k: KernelBuilder) -> int:
        return k.target.vector_bytes // self.dtype.itemsize

    def start(self, k: KernelBuilder, channel: Position, lanes: int) -> Element:
        return k.splat(self.lowest, self.dtype, lanes)

    def step(self, k: KernelBuilder, total: Element, x: Element, weight: Element | None) -> Element:
        return x if total.known is not None else k.maximum(total, x)


@dataclass(frozen=True)
class Average(Reduction):
    divisors: View

    def start(self, k: KernelBuilder, channel: Position, lanes: int) -> Element:
        return k.splat(0, F32, lanes)

    def step(self, k: KernelBuilder, total: Element, x: Element, weight: Element | None) -> Element:
        return total + x

    def finish(self, k: KernelBuilder, total: Element, y: Position, x: Position) -> Element:
        return total / k.load(self.divisors, y, x)


@dataclass(frozen=True)
class WeightedSum(Reduction):
    """A depthwise convolution's sum. For integers it starts from the zero-point correction."""

    dtype: DType
    weights: View
    """`[rows, columns, channels]`."""
    initial: View

    @staticmethod
    def of(
        dtype: DType, weights: Array, bias: Array | None, zero_point: int, name: str
    ) -> "WeightedSum":
        if dtype == F32:
            initial = np.zeros(weights.shape[-1], F32) if bias is None else bias
        else:
            initial, weights = -zero_point * weights.sum((0, 1), I32), weights.astype(np.int8)
        # Floats give the same sums, and multiply and add in one instruction.
        if dtype == U8 and weights[..., 0].size <= _LONGEST_FLOAT_SUM:
            dtype, initial, weights = F32, initial.astype(F32), weights.astype(F32)
        return WeightedSum(
            dtype, View.constant(weights, name), View.constant(initial, f"{name}.start")
        )

    def start(self, k: KernelBuilder, channel: Position, lanes: int) -> Element:
        return k.broadcast(k.load(self.initial, channel, lanes=lanes), lanes)

    def weight(self, k: KernelBuilder, *tap_and_channel: Position, lanes: int) -> Element:
        weight = k.load(self.weights, *tap_and_channel, lanes=lanes)
        return weight if self.dtype == F32 else weight.to(I32)

    def step(self, k: KernelBuilder, total: Element, x: Element, weight: Element | None) -> Element:
        assert weight is not None
        return k.fma(x, weight, total) if self.dtype == F32 else total + x.to(I32) * weight

    def finish(self, k: KernelBuilder, total: Element, y: Position, x: Position) -> Element:
        return total.to(I64) if self.dtype == U16 else total


@dataclass(frozen=True)
class ChannelwiseLayer(RowLayer):
    reduction: Reduction

    @property
    def staged_dtype(self) -> DType:
        return self.reduction.dtype if isinstance(self.reduction, WeightedSum) else self.dtype

    @property
    def multiply_adds(self) -> int:
        multiplies = isinstance(self.reduction, WeightedSum)
        return prod(self.geometry.output) * prod(self.geometry.window.size) if multiplies else 0

    def can_read(self, image: View) -> bool:
        return image.is_dense(3)

    def pixel_stride(self, lanes: int) -> int:
        channels = self.geometry.input[3]
        if channels < lanes:
            return channels
        # A tile reads one cache line per pixel, and an even stride would cause set conflicts.
        stride = round_up(channels, lanes)
        return stride + lanes if stride * self.staged_dtype.itemsize % 512 == 0 else stride

    def compute_row(
        self, k: KernelBuilder, source: Rows, row: View, n: Position, y: Position
    ) -> None:
        _, _, width, channels = self.geometry.output
        height = self.geometry.window.size[0]
        if height <= _MOST_UNROLLED_ROWS:
            # Emitted here, the rows' addresses stay out of the loops.
            for tap in range(height):
                k.index_value(source(self.geometry.input_row(y, tap)).offset)
        most, usual = k.target.registers // 2 - 2, self.usual.output[2]
        for x, count in k.tiles(width, ceil_div(usual, ceil_div(usual, most))):
            for channel, lanes in k.tiles(channels, self.reduction.lanes(k)):
                totals = self._reduce_tile(k, source, y, x, count, channel, lanes)
                pieces = [
                    Piece(self.reduction.finish(k, total, y, at), (n, y, at, channel), row[at])
                    for total, at in zip(totals, (x + pixel for pixel in range(count)), strict=True)
                ]
                self.epilogue.finish_all(k, pieces)

    def _reduce_tile(
        self,
        k: KernelBuilder,
        source: Rows,
        y: Position,
        x: Position,
        count: int,
        channel: Position,
        lanes: int,
    ) -> list[Element]:
        """One vector of channels for neighbouring pixels, which share most of their inputs."""
        geometry, reduction = self.geometry, self.reduction
        height, width = geometry.window.size
        start = reduction.start(k, channel, lanes)
        totals = [k.variable(start) for _ in range(count)]
        for tap_row in range(height) if height <= _MOST_UNROLLED_ROWS else k.loop(height):
            line = source(geometry.input_row(y, tap_row))
            for first, taps in k.tiles(width, _MOST_UNROLLED_TAPS):
                weights = [
                    reduction.weight(k, tap_row, first + t, channel, lanes=lanes)
                    for t in range(taps)
                ]
                readers = sorted(
                    (geometry.input_column(pixel, tap), pixel, tap)
                    for pixel in range(count)
                    for tap in range(taps)
                )
                loaded: dict[Position, Element] = {}
                for offset, pixel, tap in readers:
                    if offset not in loaded:
                        column = geometry.input_column(x, first) + offset
                        loaded[offset] = k.load(line, column, channel, lanes=lanes)
                    total = totals[pixel]
                    total.value = reduction.step(k, total.value, loaded[offset], weights[tap])
        return [total.value for total in totals]
