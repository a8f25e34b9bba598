"""The weights of a grouped linear, packed so that a row of inputs reads them as one stream.

Each vector of output channels has a column of 32-bit words: tables of scales and zero points, and
then the integers. A core reads one stream from memory much faster than it reads several.
"""

from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import (
    F16,
    I4,
    I8,
    I16,
    I32,
    U4,
    U8,
    U16,
    Array,
    DType,
    dtype_of,
    integer_range,
)
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import fixed
from itc_mlir.lowering.kernels.products.arithmetic import words_of
from itc_mlir.lowering.kernels.products.packing import columns
from itc_mlir.lowering.kernels.products.paired import field_of_halves, words_of_halves
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.targets import Target

_LOW_NIBBLES = 0x0F0F0F0F
_VECTORS_AT_ONCE = 16


@dataclass(frozen=True)
class Table:
    """A part of every column, whose entries have one number for each lane."""

    start: int
    entries: int
    dtype: DType


@dataclass(frozen=True)
class GroupedWeights:
    columns: View
    """`[vector, word]`."""
    integers: Table
    nibbles: bool
    dot: str
    """The kind of `kernel.dot` that multiplies them."""
    scales: Table
    """With a single entry if they are per channel."""
    zero_points: Table | int
    sums: Table | None
    """What the input's zero point takes from each group, if it has one."""

    def load(self, k: KernelBuilder, table: Table, vector: Position, entry: Position) -> Element:
        words = k.target.lanes * table.dtype.itemsize // I32.itemsize
        loaded = k.load(self.columns, vector, table.start + entry * words, lanes=words)
        return loaded if table.dtype == I32 else k.reinterpret(loaded, table.dtype)

    @property
    def input_dtype(self) -> DType:
        return I16 if self.dot == "i16" else I8

    def factor(self, k: KernelBuilder, vector: Position, step: Position) -> Element:
        """The weights of the neighbouring features that one dot takes, in each lane."""
        if not self.nibbles and self.dot != "i16":
            return self.load(k, self.integers, vector, step)
        word, second = self.load(k, self.integers, vector, step // 2), fixed(step % 2)
        if self.nibbles:
            return (word >> 4 if second else word) & _LOW_NIBBLES
        return field_of_halves(k, word, second, 8, U16)


def input_zero(op: itc.GroupedLinearOp) -> int:
    """The input's zero point once it is signed."""
    return op.zero_point.value.data - (128 if dtype_of(op.input) == U8 else 0)


def pack(target: Target, op: itc.GroupedLinearOp, name: str) -> GroupedWeights:
    weight, scale, zero = (np.asarray(itc.constant_value(operand)) for operand in op.operands[2:])
    (channels, depth), size, nibbles = weight.shape, op.group.value.data, weight.dtype in (I4, U4)
    shift = integer_range(weight.dtype)[0] + (128 if target.byte_dot == "i8" and not nibbles else 0)
    parts = list[Array]()

    def words_by_lane(array: Array) -> Array:
        by_lane = columns(array, 0, target.lanes)
        words = np.ascontiguousarray(by_lane).reshape(len(by_lane), -1).view(I32)
        return np.pad(words, [(0, 0), (0, -words.shape[1] % target.lanes)])

    def table(array: Array) -> Table:
        """Each starts on a whole vector, so that no load spans two cache lines."""
        start = sum(part.shape[1] for part in parts)
        parts.append(words_by_lane(np.broadcast_to(array, (channels, array.shape[1]))))
        return Table(start, array.shape[1], array.dtype)

    with np.errstate(over="ignore"):
        # Scales are a sixth of the bytes at 4 bits, so halve them where that loses nothing.
        scales = table(
            np.atleast_2d(scale.astype(F16) if (scale.astype(F16) == scale).all() else scale)
        )
    zeros = np.broadcast_to(zero.astype(I16) - shift, (channels, depth // size))
    low, high = int(zeros.min()), int(zeros.max())
    zero_points = low if low == high else table(zeros.astype(U8 if low >= 0 else I8))
    sums = None
    if input_zero(op):
        totals = weight.astype(I16).reshape(channels, -1, size).sum(2, I32) - shift * size
        sums = table(totals * -input_zero(op))
    # A saturating dot of bytes is safe for nibbles. Whole bytes must be widened instead.
    dot = ("u8-small" if nibbles else "i16") if target.pair_dot else target.byte_dot or "u8"
    tables = np.concatenate(parts, 1)
    integers = Table(tables.shape[1], depth // (8 if nibbles else 4), I32)
    shape = len(tables), integers.start + integers.entries * target.lanes

    def contents() -> Array:
        """A few vectors at a time, so that no temporary is as large as the weight."""
        words = np.empty(shape, I32)
        words[:, : integers.start] = tables
        for first in range(0, len(words), _VECTORS_AT_ONCE):
            rows = weight[first * target.lanes :][: _VECTORS_AT_ONCE * target.lanes]
            bytes_ = rows.astype(I8).view(U8) - U8.type(shift % 256)
            packed = words_of_halves(bytes_, 8) if dot == "i16" else words_of(bytes_, nibbles)
            words[first:][:_VECTORS_AT_ONCE, integers.start :] = words_by_lane(packed)
        return words

    packed = View.deferred(shape, I32, name, contents)
    return GroupedWeights(packed, integers, nibbles, dot, scales, zero_points, sums)
