"""Folds attention's scale into the query projection.

softmax(linear(x, w) @ k * c)   becomes   softmax(linear(x, w * c) @ k)
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import FloatAttr, ModuleOp, f64
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import FLOATS, Array, dtype_of, shape_of
from itc_mlir.transforms.driver import function_blocks, insert_before, remove_dead_ops, replace
from itc_mlir.transforms.handover.form import simplify_unless_quantized
from itc_mlir.transforms.recognize.scaling import split_scale
from itc_mlir.transforms.values import (
    derived,
    made_by,
    readers,
    with_operands,
    without_repeats,
)

_FOLLOWS_FIRST_OPERAND = ViewOp | itc.NegOp | itc.RotaryOp | itc.MatmulOp
_FOLLOWS_ALL_OPERANDS = itc.AddOp | itc.SubOp | itc.ConcatOp
_BEFORE_SOFTMAX = itc.ScaledOp | itc.AddOp | itc.WhereOp

_Followed = dict[Operation, list[SSAValue]]
"""The operands of each op that would be scaled."""


@dataclass(frozen=True)
class FoldAttentionScale(ModulePass):
    """Fold each attention's scale into its query projection, leaving a scale of 1.

    The ranges of the quantized tensors between the two are rescaled, so no integer changes. If the
    query has other users or is normalized, the attention is left unchanged, with a warning.
    """

    name = "fold-attention-scale"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        simplify_unless_quantized(op)
        for member in [one for block in function_blocks(op) for one in block.ops]:
            if isinstance(member, itc.AttentionOp) and member.scale.value.data != 1:
                if _fold(member.query, member.scale.value.data, member):
                    member.scale = FloatAttr(1.0, f64)
            elif (scaled := _scaled_scores(member)) and _fold(*scaled, member):
                replace(member, scaled[0])
        remove_dead_ops(op)


def _scaled_scores(op: Operation) -> tuple[SSAValue, float] | None:
    """The scores and their factor, in an attention that is spelt as two products."""
    if not isinstance(op, itc.MulOp | itc.DivOp) or not (scaled := split_scale(op.result)):
        return None
    source, reader = scaled[0].owner, next(readers(op.result), None)
    while isinstance(source, itc.ScaledOp):
        source = source.input.owner
    while isinstance(reader, _BEFORE_SOFTMAX):
        reader = next(readers(reader.results[0]), None)
    return (
        scaled if isinstance(source, itc.MatmulOp) and isinstance(reader, itc.SoftmaxOp) else None
    )


def _fold(value: SSAValue, factor: float, reader: Operation) -> bool:
    """Multiply `value` by `factor` at its source, if nothing but `reader` would notice."""
    ops = _proportional_ops(value) if 0 < factor < np.inf else {}
    linears, followed = [op for op in ops if isinstance(op, itc.LinearOp)], ops | {reader: [value]}
    between = (op.results[0] for op in ops if op not in linears)
    is_private = all(_is_followed(one, user, followed) for one in between for user in readers(one))
    if len(linears) != 1 or not is_private or (rows := _rows_read(linears[0], followed)) is None:
        warnings.warn(
            f"{describe(reader)} keeps its scale: no projection gives its query alone",
            stacklevel=3,
        )
        return False
    (linear,) = linears
    factors = without_repeats(np.where(rows, factor, 1.0))
    _multiply(linear, 1, factors[:, None])
    if linear.bias is not None:
        _multiply(linear, 2, factors)
    for op in ops:
        if isinstance(op, itc.ScaledOp):
            _multiply(op, 1, np.array(factor))
    return True


def _proportional_ops(value: SSAValue) -> _Followed:
    """The ops from the linears to `value`, if all their results grow as the linears' do."""
    found, pending = _Followed(), [value]
    while pending:
        op = pending.pop().owner
        if not isinstance(op, Operation) or (sources := _sources(op)) is None:
            return {}
        if op not in found:
            found[op] = [*sources]
            pending += sources
    return found


def _sources(op: Operation) -> Sequence[SSAValue] | None:
    if isinstance(op, itc.LinearOp):
        return () if all(map(_is_weight, op.operands[1:])) else None
    if isinstance(op, itc.ScaledOp):
        return None if itc.constant_value(op.scale) is None else [op.input]
    if isinstance(op, itc.MulOp):
        # Of a rotary embedding's factors, the query is the one that has all the heads.
        whole = [one for one in op.operands if shape_of(one) == shape_of(op.result)]
        return [one for one in whole if not _is_weight(one)][:1] or None
    if isinstance(op, _FOLLOWS_FIRST_OPERAND):
        return op.operands[:1]
    return op.operands if isinstance(op, _FOLLOWS_ALL_OPERANDS) else None


def _is_weight(value: SSAValue) -> bool:
    restored = made_by(value, itc.DequantizeOp)
    parts = restored.operands if restored else [value]
    return dtype_of(value) in FLOATS and all(itc.constant_value(one) is not None for one in parts)


def _is_followed(value: SSAValue, user: Operation, followed: _Followed) -> bool:
    return followed.get(user, []).count(value) == [*user.operands].count(value)


def _rows_read(linear: itc.LinearOp, followed: _Followed) -> Array | None:
    """Which rows of the weight give the query, unless another reader shares them."""
    inside, outside = np.zeros((2, shape_of(linear.weight)[0]), bool)
    for user in readers(linear.result):
        rows = slice(None)
        if isinstance(user, itc.SliceOp):
            start, step = user.start.get_values()[-1], user.steps[-1]
            rows = slice(start, start + shape_of(user.result)[-1] * step, step)
        (inside if _is_followed(linear.result, user, followed) else outside)[rows] = True
    return None if (inside & outside).any() or not inside.any() else inside


def _multiply(op: Operation, position: int, factors: Array) -> None:
    """Of a quantized weight only the scales change."""
    value = op.operands[position]
    restored = made_by(value, itc.DequantizeOp)
    source = restored.scale if restored else value
    array = np.asarray(itc.constant_value(source))
    factors = factors.reshape(()) if factors.size == 1 else factors
    scaled = derived(np.asarray(array * factors, array.dtype), source, "scaled")
    if restored:
        scaled = with_operands(restored, [restored.input, scaled, restored.zero_point])
    insert_before(op, scaled)
    op.operands[position] = scaled
