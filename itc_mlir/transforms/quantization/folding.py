"""Shortens the way from one integer layer's sums to the next one's input.

    quantize(relu(cast(sums) * m + b + dequantize(residual)) * gain, scale, zero_point)
    quantize(cast(sums) * m' + b' + cast(residual) * r, 1, 0)

These ops run for every element of a result, and are what limits a small convolution's speed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import (
    F32,
    F64,
    I4,
    U4,
    Array,
    DType,
    Shape,
    dtype_of,
    integer_range,
    shape_of,
)
from itc_mlir.support.sizes import NeedsFixedSize
from itc_mlir.transforms.driver import Declined, apply_rules
from itc_mlir.transforms.values import (
    either_order,
    made_by,
    size_of,
    uniform_value,
    with_operands,
    with_rank,
    without_repeats,
)

_MOST_TERMS = 4
_MOST_MOVES = 8


@dataclass(frozen=True)
class FoldRequantization(ModulePass):
    """Fold the scale and zero point of each quantize into the constants before it.

    Drops a ReLU or clamp that saturation makes needless. Quantizes before max pooling, padding,
    concatenation, reshapes and transposes rather than after, so that those move integers.
    """

    name = "fold-requantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [fold_quantize])


@dataclass(frozen=True)
class _Affine:
    """`value * gain + offset`"""

    value: SSAValue
    gain: Array
    offset: Array

    def then(self, gain: Array, offset: Array) -> "_Affine":
        return _Affine(self.value, self.gain * gain, self.offset * gain + offset)

    def rearranged(self, value: SSAValue, move: Callable[[Array], Array]) -> "_Affine":
        rank = len(shape_of(self.value))
        gain, offset = (move(a.reshape(with_rank(a.shape, rank))) for a in (self.gain, self.offset))
        return _Affine(value, gain, offset)


def fold_quantize(op: itc.QuantizeOp) -> SSAValue | None:
    scale, zero_point = map(itc.constant_value, (op.scale, op.zero_point))
    if scale is None or zero_point is None:
        raise Declined("is not folded: its scale or zero point is not known at compile time")
    if op.group or not (scale > 0).all():
        raise Declined("is not folded: its scales are for groups, or are not positive")
    if (uniform_value(op.scale), uniform_value(op.zero_point)) == (1, 0) or not size_of(op.input):
        return None
    steps = _Affine(op.input, 1 / scale.astype(F64), zero_point.astype(F64))
    name = next((origin.module for origin in origins(op) if origin.module), "input")
    return _Requantizer(zero_point.dtype, name).quantized(steps, _MOST_MOVES)


@dataclass(frozen=True)
class _Requantizer:
    dtype: DType
    name: str

    def quantized(self, steps: _Affine, moves: int) -> SSAValue:
        """`steps`, rounded and saturated."""
        steps = _peeled(steps)
        while self._saturates_like(steps):
            steps = _peeled(replace(steps, value=steps.value.owner.operands[0]))  # pyright: ignore[reportAttributeAccessIssue]
        if moves and steps.value.has_one_use() and (moved := self._before_moving(steps, moves - 1)):
            return moved
        one, zero = (itc.ConstantOp(a).result for a in (np.ones((), F32), np.zeros((), self.dtype)))
        return itc.QuantizeOp(self._sum(_terms(steps)), one, zero).result

    def _saturates_like(self, steps: _Affine) -> bool:
        if not isinstance(steps.value.owner, itc.ReluOp | itc.ClampOp):
            return False
        if not steps.value.has_one_use() or not (steps.gain > 0).all():
            return False
        least, most = integer_range(self.dtype)
        bottom, top = (
            np.rint(bound * steps.gain + steps.offset) for bound in limits_of(steps.value)
        )
        return bool((bottom <= least).all() and (top >= most).all())

    def _before_moving(self, steps: _Affine, moves: int) -> SSAValue | None:
        """Quantize the operands of an op that only moves or picks elements."""
        op = steps.value.owner
        if self.dtype in (I4, U4) or not isinstance(op, itc.ItcOp):
            return None
        try:
            if not (parts := _carried_back(op, steps)):
                return None
        except NeedsFixedSize:
            return None
        fill = self._fill(op, steps) if isinstance(op, itc.PadOp) else []
        if fill is None:
            return None
        moved = with_operands(op, [*(self.quantized(part, moves) for part in parts), *fill])
        moved.owner.location = op.location  # pyright: ignore[reportAttributeAccessIssue]
        return moved

    def _fill(self, op: itc.PadOp, steps: _Affine) -> list[SSAValue] | None:
        if (fill := uniform_value(op.fill)) is None:
            return None
        codes = np.unique(
            np.rint(fill * steps.gain + steps.offset).clip(*integer_range(self.dtype))
        )
        if len(codes) > 1:
            return None
        return [itc.ConstantOp(np.full(shape_of(op.fill), int(codes[0]), self.dtype)).result]

    def _sum(self, terms: list[_Affine]) -> SSAValue:
        first, *others = (self._scaled(term) for term in terms)
        offset = reduce(np.add, (term.offset for term in terms))
        if offset.any():
            first = itc.AddOp(first, self._constant(offset, "offset")).result
        for other in others:
            first = itc.AddOp(first, other).result
        return first

    def _scaled(self, term: _Affine) -> SSAValue:
        value = term.value if dtype_of(term.value) == F32 else itc.CastOp(term.value, F32).result
        if (term.gain == 1).all():
            return value
        return itc.MulOp(value, self._constant(term.gain, "multiplier")).result

    def _constant(self, array: Array, role: str) -> SSAValue:
        return itc.constant_op(without_repeats(np.array(array, F32)), f"{self.name}:{role}").result


def limits_of(value: SSAValue) -> tuple[float, float]:
    """What the op that gives `value` clamps it to."""
    match value.owner:
        case itc.ReluOp():
            return 0.0, np.inf
        case itc.ClampOp(low=low, high=high):
            return (
                -np.inf if low is None else low.value.data,
                np.inf if high is None else high.value.data,
            )
        case _:
            return -np.inf, np.inf


def _step_back(value: SSAValue) -> _Affine | None:
    """`value` as a constant gain and offset of another value of its shape."""
    op, one, zero = value.owner, np.ones(()), np.zeros(())
    if isinstance(op, itc.DequantizeOp) and op.group is None:
        scale, zero_point = map(_finite_constant, (op.scale, op.zero_point))
        if scale is not None and zero_point is not None:
            return _Affine(op.input, scale, -zero_point * scale)
    if isinstance(op, itc.MulOp | itc.AddOp) and dtype_of(value) == F32:
        for source, other in either_order(op):
            constant = _finite_constant(other)
            if constant is not None and shape_of(source) == shape_of(value):
                is_gain = isinstance(op, itc.MulOp)
                return (
                    _Affine(source, constant, zero) if is_gain else _Affine(source, one, constant)
                )
    return None


def _finite_constant(value: SSAValue) -> Array | None:
    array = itc.constant_value(value)
    return None if array is None or not np.isfinite(wide := array.astype(F64)).all() else wide


def _peeled(steps: _Affine) -> _Affine:
    """Absorb the gains and offsets that nothing else reads."""
    while steps.value.has_one_use() and (inner := _step_back(steps.value)):
        steps = inner.then(steps.gain, steps.offset)
    return steps


def _terms(steps: _Affine) -> list[_Affine]:
    """Split sums whose sides have gains of their own to merge with. A layer's own sums go first."""
    terms, pending = list[_Affine](), [steps]
    while pending:
        term = pending.pop()
        add = made_by(term.value, itc.AddOp) if term.value.has_one_use() else None
        if (
            add is None
            or len(terms) + len(pending) + 2 > _MOST_TERMS
            or not _is_worth_splitting(add)
        ):
            terms.append(term)
            continue
        pending.append(_peeled(_Affine(add.rhs, term.gain, np.zeros(()))))
        pending.append(_peeled(replace(term, value=add.lhs)))
    return sorted(terms, key=lambda term: made_by(term.value, itc.CastOp) is None)


def _is_worth_splitting(add: itc.AddOp) -> bool:
    if dtype_of(add.result) != F32 or shape_of(add.lhs) != shape_of(add.rhs):
        return False
    return any(side.has_one_use() and _step_back(side) for side in add.operands)


def _carried_back(op: Operation, steps: _Affine) -> list[_Affine] | None:
    """The same gain and offset for each operand that `op` moves, if they can be arranged so."""
    rank = len(shape_of(steps.value))
    extents = with_rank(np.broadcast_shapes(steps.gain.shape, steps.offset.shape), rank)
    match op:
        case itc.MaxPoolOp() if prod(extents[2:]) == 1 and (steps.gain > 0).all():
            return [replace(steps, value=op.input)] if op.input.has_one_use() else None
        case itc.PadOp():
            padded = np.add(op.before, op.after) != 0
            return None if padded[np.array(extents) > 1].any() else [replace(steps, value=op.input)]
        case itc.TransposeOp():
            inverse = np.argsort(op.permutation.get_values())
            return [steps.rearranged(op.input, lambda array: array.transpose(inverse))]
        case itc.ReshapeOp():
            return _through_reshape(op, steps, extents)
        case itc.ConcatOp():
            return _through_concat(op, steps)
        case _:
            return None


def _through_reshape(op: itc.ReshapeOp, steps: _Affine, extents: Shape) -> list[_Affine] | None:
    before, after = shape_of(op.input), shape_of(op.result)
    varying = next((axis for axis, extent in enumerate(extents) if extent > 1), len(after))
    tails = (before[axis:] for axis in range(len(before), -1, -1))
    tail = next((tail for tail in tails if prod(tail) == prod(after[varying:])), None)
    if tail is None:
        return None
    spread = with_rank(after[varying:], len(after))

    def move(array: Array) -> Array:
        return without_repeats(np.broadcast_to(array, spread).copy().reshape(tail))

    return [steps.rearranged(op.input, move)]


def _through_concat(op: itc.ConcatOp, steps: _Affine) -> list[_Affine]:
    axis, start, parts = op.axis.value.data, 0, list[_Affine]()
    for part in op.inputs:
        own = np.arange(start, start := start + shape_of(part)[axis])
        parts.append(
            steps.rearranged(part, lambda a, own=own: a.take(own, axis) if a.shape[axis] > 1 else a)
        )
    return parts
