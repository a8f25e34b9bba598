"""Folds a file's shape arithmetic into sizes, and makes sizes agree where a node needs that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from math import inf
from typing import Any

import numpy as np
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import BOOL, FLOATS, I64, Array, Shape, dtype_of, shape_of
from itc_mlir.importers.graph.control import conformed, counted
from itc_mlir.importers.graph.data_sizes import upper_bound
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.onnx.registry import StartAgain
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import (
    Dim,
    NeedsFixedSize,
    greatest,
    highest,
    is_fixed,
    is_from_data,
    least,
    lowest,
    substitute,
    symbol,
    symbols_in,
)

Ints = Value | Sequence[int] | int
"""Later opsets take as an input what earlier ones take as an attribute."""

_MOST_SIZES = 256
_SIMPLE = 4096
"""The largest denominator of a scale that is taken for a fraction."""
_FINEST_FRACTION = 256
"""The product of a size and such a fraction is exact in float32."""


class SizeIsSettled(StartAgain):
    """An axis that the file leaves open can only have this size. The import starts again."""

    def __init__(self, name: str, size: Dim) -> None:
        self.name, self.size = name, size


def ints(given: Ints, role: str) -> list[Dim]:
    if not isinstance(given, Value):
        return [given] if isinstance(given, int) else [*given]
    if (sizes := sizes_in(given)) is None:
        raise UnsupportedError(f"its {role} must be known at compile time")
    return sizes


def extents(given: Ints, bound: Dim | None = None) -> list[Dim]:
    """Like `ints`, for numbers that cannot be negative. A run finds what the data decides."""
    if not isinstance(given, Value):
        return ints(given, "")
    known, sizes = given.builder.symbols.data.known, known_sizes(given)
    for number in (n for n, size in enumerate(sizes) if size is None):
        if (key := (given.ssa, number)) not in known:
            element = given.flatten().narrow(0, number, 1)
            known[key] = counted(element, upper_bound(given.ssa) if bound is None else bound)
        sizes[number] = known[key]
    return sizes


def floats(given: Value | Sequence[float] | float, role: str) -> list[float]:
    array = given.builder.computed(given) if isinstance(given, Value) else np.asarray(given)
    if array is None:
        raise UnsupportedError(f"its {role} must be known at compile time")
    return array.reshape(-1).tolist()


def axis_within(rank: int, axis: int) -> int:
    refuse_if(not -rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_within(rank: int, given: Ints) -> list[int]:
    return [axis_within(rank, axis) for axis in ints(given, "axes")]


def sizes_in(value: Value) -> list[Dim] | None:
    """Its elements in order, if they follow from the weights and the shapes alone."""
    is_small = is_fixed(value.size) and value.size <= _MOST_SIZES
    if not is_small and not value.builder.is_constant(value):
        return None
    sizes = known_sizes(value)
    return None if any(size is None for size in sizes) else sizes


def known_sizes(value: Value) -> list[Any]:
    """Its elements in order, with None for each that depends on the data."""
    builder = value.builder
    if (array := builder.computed(value)) is not None:
        return [int(number) for number in array.flat]

    @cache
    def elements(ssa: Any) -> Array | None:
        shape = shape_of(ssa)
        if not is_fixed(*shape) or np.prod(shape) > _MOST_SIZES:
            return None
        if (array := builder.computed(Value(builder, ssa))) is not None:
            return array
        if isinstance(op := ssa.owner, itc.ItcOp) and len(op.results) == 1:
            operands: list[Any] = [*map(elements, op.operands)]
            if (
                all(x is not None for x in operands)
                and (array := _folded(builder, op, operands)) is not None
            ):
                return array
        return np.full(shape, None)

    refuse_if(not is_fixed(value.size) or value.size > _MOST_SIZES, "it is given too many sizes")
    array: Any = elements(value.ssa)
    return [x if x is None else _Ratio.of(x).truncated(builder) for x in array.flat]


@dataclass(frozen=True)
class _Ratio:
    """Exporters compute some sizes in floats, such as `floor(height * 0.5)`."""

    top: Dim
    bottom: int = 1

    @staticmethod
    def of(element: Any) -> _Ratio:
        if isinstance(element, _Ratio):
            return element
        top, bottom = np.asarray(element).item().as_integer_ratio()
        return _Ratio(top, bottom)

    def __post_init__(self) -> None:
        if self.bottom > _FINEST_FRACTION and not is_fixed(self.top):
            raise NeedsFixedSize(symbols_in(self.top))

    def __add__(self, other: _Ratio) -> _Ratio:
        return _Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __neg__(self) -> _Ratio:
        return _Ratio(-self.top, self.bottom)

    def __mul__(self, other: _Ratio) -> _Ratio:
        return _Ratio(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: _Ratio) -> _Ratio:
        if not is_fixed(other.top):
            raise NeedsFixedSize(symbols_in(other.top))
        sign = 1 if other.top > 0 else -1
        return _Ratio(sign * self.top * other.bottom, sign * self.bottom * other.top)

    def floor(self) -> _Ratio:
        return _Ratio(self.top // self.bottom)

    def truncated(self, builder: GraphBuilder) -> Dim:
        if self.bottom == 1 or builder.symbols.assume(self.top):
            return self.top // self.bottom
        return -(-self.top // self.bottom)


def _folded(builder: GraphBuilder, op: Any, operands: list[Array]) -> Array | None:
    match op:
        case itc.ArangeOp() if not shape_of(op.result):
            return np.array(_Ratio(op.first), object)
        case itc.ReduceOp() if (
            op.kind.data == "prod"
            and operands[0].ndim == 1
            and all(x is not None for x in operands[0])
        ):
            return np.array([reduce(operator.mul, map(_Ratio.of, operands[0]), _Ratio(1))], object)
        case itc.GatherOp() if operands[1].dtype == object:
            return None
        case itc.WhereOp() if operands[0].dtype == object:
            return np.asarray(
                np.frompyfunc(lambda c, a, b: c if c is None else a if c else b, 3, 1)(*operands),
                object,
            )
        case _ if isinstance(op, ViewOp | itc.ConcatOp | itc.GatherOp | itc.WhereOp):
            return evaluate(op, operands)[0]
        case _ if all(array.dtype != object for array in operands) and operands:
            return evaluate(op, operands)[0]
    if (function := _elementwise(builder, op)) is None:
        return None

    def element(*given: Any) -> Any:
        try:
            return None if any(x is None for x in given) else function(*map(_Ratio.of, given))
        except NeedsFixedSize as error:
            if any(map(is_from_data, error.symbols)):
                return None
            raise

    array = np.asarray(np.frompyfunc(element, len(operands), 1)(*operands), object)
    is_bool = dtype_of(op.result) == BOOL and all(x is not None for x in array.flat)
    return array.astype(BOOL) if is_bool else array


def _elementwise(builder: GraphBuilder, op: Operation) -> Callable[..., Any] | None:
    assume, dtype = builder.symbols.assume, dtype_of(op.results[0])

    def rounded(x: _Ratio) -> _Ratio:
        return x if dtype in FLOATS else _Ratio(x.truncated(builder))

    def compared(predicate: str, gap: _Ratio) -> bool:
        sign = -1 if not assume(gap.top) else int(assume(gap.top - 1))
        return getattr(operator, predicate)(sign, 0)

    def extreme(choose: Callable[[Dim, Dim], Dim]) -> Callable[..., _Ratio]:
        return lambda a, b: _Ratio(choose(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)

    def quotient(a: _Ratio, b: _Ratio) -> _Ratio:
        is_whole = a.bottom == b.bottom == 1 and lowest(b.top) > 0
        if is_whole and (dtype not in FLOATS or a.top % b.top == 0):
            return _Ratio(a.top // b.top if assume(a.top) else -(-a.top // b.top))
        return rounded(a / b)

    if isinstance(op, itc.CompareOp):
        return lambda a, b: compared(op.predicate.data, a + -b)
    return {
        itc.AddOp: operator.add,
        itc.SubOp: lambda a, b: a + -b,
        itc.MulOp: operator.mul,
        itc.NegOp: operator.neg,
        itc.DivOp: quotient,
        itc.RemOp: lambda a, b: a + -(b * _Ratio(quotient(a, b).truncated(builder))),
        itc.FloorOp: _Ratio.floor,
        itc.CeilOp: lambda a: -(-a).floor(),
        itc.AbsOp: lambda a: a if assume(a.top) else -a,
        itc.MinimumOp: extreme(least),
        itc.MaximumOp: extreme(greatest),
        itc.CastOp: (lambda a: compared("ne", a)) if dtype == BOOL else rounded,
    }.get(type(op))


def as_tensor(builder: GraphBuilder, sizes: Sequence[Dim]) -> Value:
    if is_fixed(*sizes):
        return builder.constant(sizes, I64)
    return builder.add(itc.ConcatOp, [builder.value(n, I64).reshape([1]).ssa for n in sizes], 0)


def with_shape(x: Value, shape: Shape) -> Value:
    """The same tensor. Each call checks that extents which are spelled differently are equal."""
    refuse_if(x.rank != len(shape), f"a tensor of rank {x.rank} must have rank {len(shape)}")
    gaps = [ours - wanted for ours, wanted in zip(x.shape, shape, strict=True) if ours != wanted]
    symbols = x.builder.symbols
    if symbols.needs_proof(*gaps) or (symbols.data.is_in_branch and not is_fixed(*gaps)):
        return conformed(x, shape)
    for gap in gaps:
        refuse_if(lowest(gap) > 0 or highest(gap) < 0, f"the shape {[*x.shape]} must be {[*shape]}")
        _settle_an_axis(x.builder, gap)
        symbols.margins += gap, -gap
    return x.apply(itc.SliceOp, (0,) * x.rank, shape) if gaps else x


def _settle_an_axis(builder: GraphBuilder, gap: Dim) -> None:
    """Solves `gap = 0` for the last symbol in which it is linear, as a sum if there is a choice."""
    solutions = list[SizeIsSettled]()
    for name in reversed(builder.symbols.example):
        with suppress(ZeroDivisionError):
            rest = substitute(gap, {name: 0})
            step = (gap - rest) // symbol(name)
            if is_fixed(step) and step and substitute(gap, {name: -rest // step}) == 0:
                solutions.append(SizeIsSettled(name, -rest // step))
    if solutions:
        raise min(solutions, key=lambda one: lowest(one.size) == -inf)


def broadcast_together(*values: Value, skipped: int = 0) -> list[Value]:
    """With one spelling of each extent that they share, but for the last `skipped` axes.

    An axis that varies is never taken to be 1, so a call that needs that is refused.
    """
    common, results = dict[int, Dim](), list[Value]()
    for x in values:
        shape = [
            n if n == 1 or axis >= -skipped else common.setdefault(axis, n)
            for axis, n in enumerate(x.shape, -x.rank)
        ]
        results.append(with_shape(x, tuple(shape)))
    return results


def scaled_size(extent: Dim, factor: float) -> Dim:
    """`floor(extent * factor)`, in float32."""
    if is_fixed(extent):
        return int(np.float32(extent) * np.float32(factor))
    # A float that is below its fraction may give one less for an exact multiple.
    if (fraction := intended_fraction(factor)) > factor or fraction.denominator > _SIMPLE:
        raise NeedsFixedSize(symbols_in(extent))
    return extent * fraction.numerator // fraction.denominator


def intended_fraction(factor: float) -> Fraction:
    """The simple fraction that rounds to this float32, such as 1/3, or else its exact value."""
    simple = Fraction(factor).limit_denominator(_SIMPLE)
    return simple if np.float32(float(simple)) == np.float32(factor) else Fraction(factor)
