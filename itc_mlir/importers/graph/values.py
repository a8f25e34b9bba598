"""Tensors under construction, with NumPy-like methods that append `itc` ops to a block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import BOOL, I64, Array, DType, Shape, dtype_of, shape_of
from itc_mlir.dialects.varying import sizes_in
from itc_mlir.importers.graph.assumptions import Assumptions
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, Expr, is_fixed

_END = 1 << 62
"""PyTorch writes an open end as a very large number."""


class GraphBuilder:
    """Appends ops to a block, each located at `origin`."""

    def __init__(self, symbols: Assumptions | None = None) -> None:
        self.symbols = symbols or Assumptions()
        self.block = Block()
        self.origin = Origin("")
        self._from_weights_alone: set[SSAValue] = set()
        self._name_counts = Counter[str]()

    def argument(self, type_: Any) -> Value:
        return Value(self, self.block.insert_arg(type_, len(self.block.args)))

    def add(self, build: Callable[..., Operation], *args: Any, **kwargs: Any) -> Value:
        """Append `build(*args, **kwargs)`, and give its first result."""
        op = build(*(arg.ssa if isinstance(arg, Value) else arg for arg in args), **kwargs)
        self.append(op)
        if all(x in self._from_weights_alone for x in op.operands) and not sizes_in(op):
            self._from_weights_alone.update(op.results)
        return Value(self, op.results[0])

    def append(self, op: Operation) -> Operation:
        op.location = self.origin.location()
        self.block.add_op(op)
        return op

    def adopt(self, value: SSAValue) -> Value:
        """Append the ops that compute it and have no place yet, as rewrite rules leave them."""
        if isinstance(op := value.owner, Operation) and op.parent is None:
            for operand in op.operands:
                self.adopt(operand)
            self.append(op)
        return Value(self, value)

    def parameter(self, name: str, array: Array) -> Value:
        self._name_counts[name] += 1
        return self.add(itc.ParameterOp, name, array)

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Value:
        array = np.asarray(data)
        if array.dtype.kind == "c":
            raise UnsupportedError("complex numbers are not supported")
        with np.errstate(over="ignore", invalid="ignore"):
            array = array.astype(dtype or array.dtype, order="C")
        stem = f"{self.origin.module}.constant".lstrip(".")
        self._name_counts[stem] += 1
        return self.add(itc.constant_op, array, f"{stem}.{self._name_counts[stem]}")

    def value(self, operand: Operand, dtype: DType) -> Value:
        """A tensor, number, size or array as a tensor of `dtype`."""
        operand = self.add(itc.ArangeOp, (), operand) if isinstance(operand, Expr) else operand
        return operand.cast(dtype) if isinstance(operand, Value) else self.constant(operand, dtype)

    def arange(self, count: Dim) -> Value:
        return (
            self.constant(np.arange(count), I64)
            if is_fixed(count)
            else self.add(itc.ArangeOp, (count,))
        )

    def is_constant(self, value: Value) -> bool:
        """Whether constant folding will turn the value into a weight."""
        return value.ssa in self._from_weights_alone

    def computed(self, value: Value) -> Array | None:
        """Its elements, if they follow from the weights alone."""

        @cache
        def array(ssa: Any) -> Array:
            return evaluate(ssa.op, [*map(array, ssa.op.operands)])[ssa.index]

        return array(value.ssa) if self.is_constant(value) else None


def _binary(op: type[itc.BinaryOp], flipped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operands = self, self.like(other)
        return self.builder.add(op, *(reversed(operands) if flipped else operands))

    return method


def _comparison(predicate: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.compare(predicate, other)


@dataclass(frozen=True, eq=False)
class Value:
    """An operator's other operand takes this one's dtype. A method that changes nothing adds no op.

    Axes may be negative, as in PyTorch.
    """

    builder: GraphBuilder
    ssa: SSAValue

    __add__ = __radd__ = _binary(itc.AddOp)
    __mul__ = __rmul__ = _binary(itc.MulOp)
    __sub__, __rsub__ = _binary(itc.SubOp), _binary(itc.SubOp, flipped=True)
    __truediv__, __rtruediv__ = _binary(itc.DivOp), _binary(itc.DivOp, flipped=True)
    __and__, __or__, __xor__ = _binary(itc.AndOp), _binary(itc.OrOp), _binary(itc.XorOp)
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    eq, ne = _comparison("eq"), _comparison("ne")
    fmod, pow, atan2 = _binary(itc.RemOp), _binary(itc.PowOp), _binary(itc.Atan2Op)
    maximum, minimum = _binary(itc.MaximumOp), _binary(itc.MinimumOp)

    @property
    def shape(self) -> Shape:
        return shape_of(self.ssa)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ssa)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def apply(self, op: Callable[..., Operation], *args: Any, **kwargs: Any) -> Value:
        return self.builder.add(op, self, *args, **kwargs)

    def like(self, operand: Operand) -> Value:
        return self.builder.value(operand, self.dtype)

    def __neg__(self) -> Value:
        return self.apply(itc.NegOp)

    def __abs__(self) -> Value:
        return self.apply(itc.AbsOp)

    def __invert__(self) -> Value:
        return self ^ -1

    def compare(self, predicate: str, other: Operand) -> Value:
        return self.builder.add(itc.CompareOp, predicate, self, self.like(other))

    def is_nan(self) -> Value:
        return self.ne(self)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This tensor where the condition holds, and `otherwise` elsewhere."""
        return condition.cast(BOOL).apply(itc.WhereOp, self, self.like(otherwise))

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.apply(itc.CastOp, dtype)

    def reshape(self, shape: Iterable[int]) -> Value:
        shape, producer = tuple(shape), self.ssa.owner
        source = (
            Value(self.builder, producer.input) if isinstance(producer, itc.ReshapeOp) else self
        )
        if shape == self.shape:
            return self
        return source if shape == source.shape else source.apply(itc.ReshapeOp, shape)

    def flatten(self) -> Value:
        return self.reshape([self.size])

    def with_rank(self, rank: int) -> Value:
        """Add leading axes of extent 1, until there are at least `rank` axes."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def along(self, axis: int, rank: int) -> Value:
        """Shape a vector so that it broadcasts along one axis of a tensor of `rank`."""
        return self.reshape((self.size,) + (1,) * (rank - axis - 1))

    def positions(self, axis: int) -> Value:
        """Each element's index along an axis, in a shape that broadcasts to this tensor's."""
        return self.builder.arange(self.shape[axis]).along(self.axis(axis), self.rank)

    def broadcast(self, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else self.apply(itc.BroadcastOp, shape)

    def transpose(self, order: Iterable[int]) -> Value:
        source, order, producer = self, [self.axis(dim) for dim in order], self.ssa.owner
        if isinstance(producer, itc.TransposeOp):
            source = Value(self.builder, producer.input)
            order = [producer.permutation.get_values()[axis] for axis in order]
        return source if order == sorted(order) else source.apply(itc.TransposeOp, order)

    def move_axis(self, source: int, destination: int) -> Value:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """Python's `[start:stop:step]` along one axis."""
        first, end = (
            self.clipped(dim, start or 0),
            self.clipped(dim, _END if stop is None else stop),
        )
        count = (end - first + step - 1) // step
        if self.builder.symbols.needs_proof(count):
            return self.narrow(dim, first, self.builder.symbols.data.greatest(count, 0), step)
        return self.narrow(dim, first, count if self.builder.symbols.assume(count - 1) else 0, step)

    def clipped(self, dim: int, position: Dim) -> Dim:
        """The bound of a slice, counted from the start and within the axis."""
        extent, assume = self.shape[self.axis(dim)], self.builder.symbols.assume
        if is_fixed(position) and abs(position) >= _END:
            return extent if position > 0 else 0
        if self.builder.symbols.needs_proof(position, extent):
            sizes = self.builder.symbols.data
            if assume(position):
                return sizes.least(position, extent)
            return sizes.greatest(position + extent, 0)
        if not assume(position):
            return position + extent if assume(position + extent) else 0
        return position if assume(extent - position) else extent

    def narrow(self, dim: int, start: Dim, count: Dim, step: int = 1) -> Value:
        axis, rank = self.axis(dim), self.rank
        if count == self.shape[axis] and start == 0:
            return self
        starts = with_extent((0,) * rank, axis, start)
        steps = with_extent((1,) * rank, axis, 1 if count in (0, 1) else step)
        return self.apply(itc.SliceOp, starts, with_extent(self.shape, axis, count), steps)

    def pad(self, dim: int, before: int, after: int, fill: Operand = 0) -> Value:
        widths = (with_extent((0,) * self.rank, self.axis(dim), n) for n in (before, after))
        return self.apply(itc.PadOp, self.like(fill), *widths) if before or after else self

    def gather(self, indices: Operand, dim: int) -> Value:
        if not isinstance(indices, Value):
            indices = self.builder.constant(indices, I64)
        return self.apply(itc.GatherOp, indices, self.axis(dim))

    def reduce(self, kind: str, dims: Iterable[int]) -> Value:
        """Reduce over `dims`, which keep extent 1."""
        axes = [self.axis(dim) for dim in dims if self.rank]
        return self.builder.add(itc.ReduceOp, kind, self, axes) if axes else self

    def scan(self, kind: str, dim: int) -> Value:
        return self.builder.add(itc.ScanOp, kind, self, self.axis(dim)) if self.rank else self


Operand = Value | bool | int | float | Array


def concat(parts: Sequence[Value], dim: int) -> Value:
    axis = parts[0].axis(dim)
    filled = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    return filled[0].builder.add(itc.ConcatOp, [part.ssa for part in filled], axis)
