"""The inner multiply-add of a dense kernel: float FMA, or a dot product of narrower types.

Weights are packed as 32-bit words, one per output channel and reduction step, so the kernel has the
same structure for every dtype.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from itc_mlir.dialects.types import BF16, F32, I16, I32, I64, U8, U16, Array, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, fixed, round_up
from itc_mlir.lowering.kernels.products.tiles import Accumulators
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.targets import Target

_HIGH_NIBBLES = int(np.uint32(0xF0F0F0F0).view(I32))
_UNROLLED_MULTIPLY_ADDS = 48

Prefetch = Callable[[Position, int, int], None]
"""Called with each step, its place in the unrolled loop, and the steps in that loop."""


@dataclass(frozen=True)
class Factors:
    """The operands of a register tile along one contiguous run of the reduction axis."""

    runs: Sequence[View]
    """The inputs of each pixel."""
    columns: Sequence[View]
    """The words of each vector of output channels."""
    totals: Accumulators


class Product(ABC):
    depth = 1
    """The inputs that one step takes in."""
    steps_per_word = 1
    planes = 1
    """The accumulators that each result needs."""
    spare_registers = 0
    staged_dtype: DType | None = None
    """What the inputs must be converted to first, if anything."""
    cost = 1.0
    """The time of `multiply_add`, over that of one instruction."""
    rereads_weights = False
    """Whether each pixel loads the weights for itself."""

    def words(self, steps: int) -> int:
        """The words that `pack` gives for a run."""
        return steps // self.steps_per_word

    @abstractmethod
    def pack(self, weights: Array) -> Array:
        """Turn the last axis, a whole number of words long, into words."""

    @abstractmethod
    def initial(self, weights: View, bias: Array | None, zero_point: int) -> Array | None:
        """The accumulators' initial values, or None for zero. `weights` is as `Packed.plain`."""

    def weight(self, k: KernelBuilder, words: View, step: Position) -> Element:
        return k.load(words, step, 0, lanes=k.target.lanes)

    @abstractmethod
    def inputs(self, k: KernelBuilder, run: View, step: Position) -> list[Element]:
        """One value to broadcast for each plane."""

    @abstractmethod
    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element: ...

    def add_step(self, k: KernelBuilder, factors: Factors, step: Position) -> None:
        weights = [self.weight(k, column, step) for column in factors.columns]
        for pixel, run in enumerate(factors.runs):
            for plane, x in enumerate(self.inputs(k, run, step)):
                row = pixel * self.planes + plane
                factors.totals.multiply_add(row, x, weights, self.multiply_add)

    def add_run(self, k: KernelBuilder, factors: Factors, prefetch: Prefetch) -> None:
        unroll = self.unrolling(factors)
        for number, step in enumerate(k.unrolled(factors.runs[0].size // self.depth, unroll)):
            prefetch(step, number % unroll, unroll)
            self.add_step(k, factors, step)

    def unrolling(self, factors: Factors) -> int:
        in_step = len(factors.runs) * len(factors.columns) * self.planes * ceil(self.cost)
        return round_up(min(ceil_div(_UNROLLED_MULTIPLY_ADDS, in_step), 8), self.steps_per_word)

    def finish(self, planes: Sequence[Element]) -> Element:
        return planes[0]


@dataclass
class FloatProduct(Product):
    def pack(self, weights: Array) -> Array:
        return weights

    def initial(self, weights: View, bias: Array | None, zero_point: int) -> Array | None:
        return None if bias is None else bias[None]

    def inputs(self, k: KernelBuilder, run: View, step: Position) -> list[Element]:
        return [k.load(run, step)]

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        return total.builder.fma(x, weight, total)


@dataclass
class HalfProduct(FloatProduct):
    """Half-precision weights, two to a word, which are widened in registers."""

    dtype: DType
    steps_per_word = 2
    spare_registers = 1
    staged_dtype = F32

    def pack(self, weights: Array) -> Array:
        return np.ascontiguousarray(weights).view(F32)

    def weight(self, k: KernelBuilder, words: View, step: Position) -> Element:
        word, is_second = super().weight(k, words, step // 2).read_as(I32), fixed(step % 2)
        if self.dtype == BF16:
            return (word & -(1 << 16) if is_second else word << 16).read_as(F32)
        return (word >> 16 if is_second else word).to(I16).read_as(self.dtype).to(F32)


@dataclass
class WidenedProduct(FloatProduct):
    """bfloat16 operands as `f32`, for a run of odd length, which would end in half a word."""

    staged_dtype = F32

    def pack(self, weights: Array) -> Array:
        return weights.astype(F32)


@dataclass
class Bfloat16Product(FloatProduct):
    """A two-way dot product of bfloat16, with `f32` sums."""

    is_odd: bool
    """Then a run's last step has one input. What follows it may be NaN, so it is not read."""
    depth = 2

    def add_run(self, k: KernelBuilder, factors: Factors, prefetch: Prefetch) -> None:
        if not self.is_odd:
            return super().add_run(k, factors, prefetch)
        last = factors.runs[0].size - 2
        super().add_run(
            k, replace(factors, runs=[x.narrowed(0, 0, last) for x in factors.runs]), prefetch
        )
        weights = [self.weight(k, column, last // 2) for column in factors.columns]
        for pixel, run in enumerate(factors.runs):
            x = k.load(run, last).read_as(U16).to(I32)
            factors.totals.multiply_add(pixel, x, weights, self.multiply_add)

    def pack(self, weights: Array) -> Array:
        return np.ascontiguousarray(weights).view(F32)

    def inputs(self, k: KernelBuilder, run: View, step: Position) -> list[Element]:
        return [k.lane(k.reinterpret(k.load(run, step * 2, lanes=2).read_as(I16), I32), 0)]

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        assert isinstance(total.builder, KernelBuilder)
        sums = total.builder.dot("bf16", total.read_as(I32), x, weight.read_as(I32))
        return sums.read_as(F32)


def float_product(target: Target, dtype: DType, weight_dtype: DType, run: int) -> Product:
    if weight_dtype == F32:
        return FloatProduct()
    if dtype == BF16 and target.bf16_dot:
        return Bfloat16Product(is_odd=bool(run % 2))
    return WidenedProduct() if run % 2 else HalfProduct(weight_dtype)


@dataclass
class ByteProduct(Product):
    """Integer products by a four-way 8-bit dot product.

    A 16-bit input is split into low and high bytes, called planes, with separate accumulators to
    avoid overflow. 4-bit weights stay packed and are masked into the upper half of a byte, so the
    sums are 16 times too large until `finish`.
    """

    target: Target
    dtype: DType
    nibbles: bool

    def __post_init__(self) -> None:
        self.depth, self.planes = 4, self.dtype.itemsize
        self.steps_per_word = 2 if self.nibbles else 1
        self._kind = self.target.byte_dot or "u8"
        # Without the instruction, both operands are split into halves.
        self.spare_registers = (self.planes - 1) + self.nibbles + (0 if self.target.byte_dot else 4)

    def pack(self, weights: Array) -> Array:
        return words_of(weights, self.nibbles)

    def initial(self, weights: View, bias: Array | None, zero_point: int) -> Array | None:
        zeros = np.array([zero_point >> 8 * plane & 255 for plane in range(self.planes)], I32)
        zeros -= 128 if self._kind == "i8" else 0
        sums = channel_sums(weights) * (16 if self.nibbles else 1)
        return -zeros[:, None] * sums if zeros.any() else None

    def weight(self, k: KernelBuilder, words: View, step: Position) -> Element:
        word = super().weight(k, words, step // self.steps_per_word)
        if not self.nibbles:
            return word
        return (word if fixed(step % 2) else word << 4) & _HIGH_NIBBLES

    def inputs(self, k: KernelBuilder, run: View, step: Position) -> list[Element]:
        quad = k.load(run, step * 4, lanes=4)
        if self.planes == 1:
            words = [k.lane(k.reinterpret(quad, I32), 0)]
        else:
            both = k.reinterpret(
                k.broadcast(k.lane(k.reinterpret(quad, I64), 0), k.target.lanes // 2), U8
            )
            size = k.target.vector_bytes
            picks = [[at // 16 * 16 + at % 4 * 2 + plane for at in range(size)] for plane in (0, 1)]
            words = [k.reinterpret(k.shuffle(both, both, plane), I32) for plane in picks]
        flip = int(np.uint32(0x80808080).view(I32))
        return [word ^ flip for word in words] if self._kind == "i8" else words

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        assert isinstance(total.builder, KernelBuilder)
        return total.builder.dot(self._kind, total, x, weight)

    def finish(self, planes: Sequence[Element]) -> Element:
        low, *high = (plane >> (4 if self.nibbles else 0) for plane in planes)
        return low.to(I64) + (high[0].to(I64) << 8) if high else low


def channel_sums(weights: View) -> Array:
    return weights.read().sum((2, 3), I32).reshape(-1)


def words_of(weights: Array, nibbles: bool) -> Array:
    """The last axis as `i32`. With nibbles, the low ones are one step and the high the next."""
    if nibbles:
        pairs = weights.reshape(*weights.shape[:-1], -1, 2, 4)
        weights = (pairs[..., 0, :] & 15 | pairs[..., 1, :] << 4).reshape(*weights.shape[:-1], -1)
    return np.ascontiguousarray(weights).view(I32)


def accumulator_dtype(product: Product) -> DType:
    return F32 if isinstance(product, FloatProduct) else I32
