"""Exact 8-bit products on targets without VNNI, whose dot products sum only two elements.

The 8-bit instruction saturates at 16 bits, which other runtimes tolerate. It is used here if the
weights or the inputs are too small for that. The 16-bit one never does, but does half the work.
"""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from itc_mlir.dialects.types import I4, I8, I16, I32, U8, U16, Array, DType
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, fixed
from itc_mlir.lowering.kernels.products.arithmetic import (
    ByteProduct,
    Factors,
    Prefetch,
    Product,
    channel_sums,
    words_of,
)
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.targets import Target
from itc_mlir.transforms.quantization.headroom import BLOCK_STEPS, STEP_INPUTS, has_headroom

_CENTRE = 128
_LARGEST_SAFE_PAIR = 256
_HIGHEST_PROMISING_ZERO = 64
"""Inputs gather around their zero point, so above this their pairs are often too large."""


def paired_product(target: Target, dtype: DType, zero_point: int, weights: View) -> Product:
    nibbles = weights.dtype == I4
    if (dtype, weights.dtype) == (U8, I8) and has_headroom(weights.read()):
        return BlockProduct(target, dtype, nibbles)
    if dtype != U8:
        return HalvedProduct(target, dtype, nibbles)
    if zero_point > _HIGHEST_PROMISING_ZERO:
        return WidenedProduct(4 if nibbles else 8)
    return CheckedProduct(target, dtype, nibbles)


class BlockProduct(ByteProduct):
    """For weights with headroom: a block of steps is summed in 16 bits, and widened once.

    A word before each block holds what centres its inputs on 128, so that the sums fit `i16`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spare_registers, self.cost, self.rereads_weights = 2, 1.9, True

    def words(self, steps: int) -> int:
        return steps + ceil_div(steps, BLOCK_STEPS)

    def pack(self, weights: Array) -> Array:
        words, starts = (
            words_of(weights, False),
            range(0, weights.shape[-1] // STEP_INPUTS, BLOCK_STEPS),
        )
        pairs = weights[..., 0::2].astype(I16) + weights[..., 1::2]
        halves = np.add.reduceat(pairs.reshape(*words.shape, 2), starts, -2, I16) * -_CENTRE
        return np.insert(words, starts, np.ascontiguousarray(halves).view(I32)[..., 0], -1)

    def initial(self, weights: View, bias: Array | None, zero_point: int) -> Array | None:
        return (_CENTRE - zero_point) * channel_sums(weights)[None]

    def add_run(self, k: KernelBuilder, factors: Factors, prefetch: Prefetch) -> None:
        blocks, rest = divmod(factors.runs[0].size // self.depth, BLOCK_STEPS)
        for block in k.loop(blocks):
            self._add_block(k, factors, prefetch, block, BLOCK_STEPS)
        if rest:
            self._add_block(k, factors, prefetch, blocks, rest)

    def _add_block(
        self, k: KernelBuilder, factors: Factors, prefetch: Prefetch, block: Position, steps: int
    ) -> None:
        first, start = block * BLOCK_STEPS, block * (BLOCK_STEPS + 1)
        for step in range(steps):
            prefetch(first + step, step, steps)
        ones = k.constant(0x00010001, I32)
        for pixel, run in enumerate(factors.runs):
            sums = [self.weight(k, column, start) for column in factors.columns]
            for step in range(steps):
                (x,) = self.inputs(k, run, first + step)
                sums = [
                    k.pin(k.dot("u8-halves", total, x, self.weight(k, column, start + 1 + step)))
                    for total, column in zip(sums, factors.columns, strict=True)
                ]
            factors.totals.multiply_add(pixel, ones, sums, partial(_dot, "i16"))


@dataclass
class WidenedProduct(Product):
    """Widens inputs to 16 bits during staging. Each half of a word packs several steps' weights."""

    bits: int

    def __post_init__(self) -> None:
        self.depth, self.steps_per_word, self.staged_dtype = 2, 16 // self.bits, I16
        self.spare_registers, self.cost = 1, 1.5

    def pack(self, weights: Array) -> Array:
        return words_of_halves(weights, self.bits)

    def initial(self, weights: View, bias: Array | None, zero_point: int) -> Array | None:
        return -zero_point * channel_sums(weights)[None]

    def weight(self, k: KernelBuilder, words: View, step: Position) -> Element:
        number = fixed(step % self.steps_per_word)
        return field_of_halves(
            k, super().weight(k, words, step // self.steps_per_word), number, self.bits
        )

    def inputs(self, k: KernelBuilder, run: View, step: Position) -> list[Element]:
        return [k.lane(k.reinterpret(k.load(run, step * 2, lanes=2), I32), 0)]

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        return _dot("i16", x, weight, total)


class HalvedProduct(ByteProduct):
    """Both operands are widened in registers: their even bytes, and then their odd ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spare_registers, self.cost = 1 + self.planes + self.nibbles, 3.5

    def add_step(self, k: KernelBuilder, factors: Factors, step: Position) -> None:
        # Loading twice is cheaper than the registers to hold both halves.
        for odd in range(2):
            weights = [field_of_halves(k, self.weight(k, c, step), odd, 8) for c in factors.columns]
            for pixel, run in enumerate(factors.runs):
                for plane, x in enumerate(self.inputs(k, run, step)):
                    half, row = field_of_halves(k, x, odd, 8, U16), pixel * self.planes + plane
                    factors.totals.multiply_add(row, half, weights, partial(_dot, "i16"))


class CheckedProduct(HalvedProduct):
    """Uses the 8-bit dot product on inputs too small to saturate, as most are after a ReLU.

    The kernel checks each vector of inputs first, and widens only those that have a large pair.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cost = 2.3

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        return _dot("u8-small", x, weight, total)

    def add_run(self, k: KernelBuilder, factors: Factors, prefetch: Prefetch) -> None:
        for first, count in k.tiles(factors.runs[0].size // self.depth, k.target.lanes):
            # Spelled as a multiple, so that each step's place in its word is a constant.
            first = first // self.steps_per_word * self.steps_per_word
            for step in range(count):
                prefetch(first + step, step, count)
            large = self._has_large_pair(k, factors, first, count)
            with k.when(large ^ 1):
                for step in k.unrolled(count, 2):
                    ByteProduct.add_step(self, k, factors, first + step)
            with k.when(large):
                for step in k.unrolled(count, self.steps_per_word):
                    self.add_step(k, factors, first + step)

    def _has_large_pair(
        self, k: KernelBuilder, factors: Factors, first: Position, steps: int
    ) -> Element:
        """Whether a pair may saturate.

        This is conservative: it uses each channel's tile maximum.
        """
        loads = (k.load(run, first * self.depth, lanes=steps * self.depth) for run in factors.runs)
        pairs = k.reinterpret(reduce(k.maximum, loads), U16)
        sums = ((pairs & 255) + (pairs >> 8)).read_as(I16)
        return k.across_lanes(sums > _LARGEST_SAFE_PAIR, Element.__or__)


def _dot(kind: str, x: Element, weight: Element, total: Element) -> Element:
    assert isinstance(total.builder, KernelBuilder)
    return total.builder.dot(kind, total, x, weight)


def words_of_halves(weights: Array, bits: int) -> Array:
    """The last axis as `i32`, so that `field_of_halves` gives one pair of weights after another."""
    fields = weights.reshape(*weights.shape[:-1], -1, 16 // bits, 2).astype(I16)
    shifts = np.arange(0, 16, bits, dtype=I16)[:, None]
    halves = np.bitwise_or.reduce((fields & (1 << bits) - 1) << shifts, -2)
    return np.ascontiguousarray(halves).view(I32)[..., 0]


def field_of_halves(
    k: KernelBuilder, word: Element, number: int, bits: int, dtype: DType = I16
) -> Element:
    """One field of each half of a word, widened to fill that half."""
    halves = k.reinterpret(k.broadcast(word, k.target.lanes), dtype)
    return k.reinterpret(halves << 16 - bits * (number + 1) >> 16 - bits, I32)
