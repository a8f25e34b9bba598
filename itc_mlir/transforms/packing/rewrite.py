"""Gathers the tokens that count, runs the layers on them, and spreads the results out again.

A packed tensor has the shape of the padded one, with 1 for the batch and the number of all the
kept tokens for the length. So every op but attention stays as it is.
"""

from functools import reduce
from itertools import takewhile
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue, Use

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, U8, Shape, dtype_of, shape_of, tensor_type
from itc_mlir.support.sizes import Dim, is_fixed, substitute, symbol
from itc_mlir.transforms.driver import erase_if_dead, insert_before
from itc_mlir.transforms.packing.plan import BATCH, Plan, gate_of, token_operands
from itc_mlir.transforms.values import broadcast, reshaped

_KEPT = "u0"
_HIDING_GAP = 1e8
"""A key whose mask lies this far below another's gets a weight of exactly 0."""


def pack(plan: Plan) -> None:
    tokens, packed = _Tokens(plan), dict[SSAValue, SSAValue]()
    for op in plan.ops:
        for value in token_operands(op):
            if isinstance(op, itc.GatherOp) and value is op.indices:
                checked = itc.CheckIndexOp(value, shape_of(op.input)[op.axis.value.data])
                packed[value] = _placed(tokens.gathered(checked.result), op)
            elif value not in packed:
                packed[value] = _placed(tokens.gathered(value), op)
        twin = tokens.twin(op, packed)
        _placed(twin.results[0], op)
        packed.update(zip(op.results, twin.results, strict=True))
    for op, index in [(use.operation, use.index) for use in plan.exits]:
        value = op.operands[index]
        op.operands[index] = _placed(tokens.spread(packed[value], shape_of(value)), op)
    erase_if_dead(plan.ops)


class _Tokens:
    """Which tokens a call keeps: a beginning of each sequence, so that its masks still fit."""

    def __init__(self, plan: Plan) -> None:
        self._plan, first, (batch, length) = plan, plan.ops[0], (plan.batch, plan.length)
        self._sizes = {str(batch): 1, str(length): symbol(_KEPT)}
        columns = itc.ArangeOp((length,)).result
        attentions = [op for op in plan.ops if isinstance(op, itc.AttentionOp)]
        masks = [*dict.fromkeys(op.operands[3] for op in attentions)]
        _move_before(first, [*masks, *filter(None, map(gate_of, plan.exits))])
        wanted = [*map(_seen_keys, masks), *(_read(use, columns) for use in plan.exits)]
        strict = dict.fromkeys(op.operands[3] for op in attentions if op.nan_if_blind is not None)
        wanted += map(_blind_queries, strict)
        is_wanted = reduce(_either, wanted)
        lasts = itc.ReduceOp("max", itc.WhereOp(is_wanted, columns, _number(0)).result, [1]).result
        lengths = itc.AddOp(lasts, _number(1)).result
        ends = itc.ScanOp("sum", lengths, 0).result
        starts = itc.SubOp(ends, lengths).result
        self._ends = reshaped(ends, (batch,))
        self._is_kept = _placed(itc.CompareOp("le", columns, lasts).result, first)
        self._places = itc.AddOp(starts, itc.MinimumOp(columns, lasts).result).result
        count = _placed(reshaped(itc.ReduceOp("max", ends, [0]).result, ()), first)
        binding = itc.BindSizeOp(count, _KEPT, batch * length)
        binding.location = first.location
        assert first.parent is not None
        first.parent.insert_op_before(binding, first)
        beyond = broadcast(_number(batch * length), (symbol(_KEPT),))
        flat, rows = reshaped(self._places, (batch * length,)), itc.ArangeOp((batch * length,))
        self._rows = itc.ScatterOp(beyond, flat, rows.result, "min").result
        self._columns: SSAValue | None = None

    def gathered(self, value: SSAValue) -> SSAValue:
        rows, count, shape = self._rows, self._plan.batch * self._plan.length, shape_of(value)
        if BATCH not in (self._plan.runs_of(value) or {}):
            self._columns = self._columns or itc.RemOp(rows, _number(self._plan.length)).result
            rows, count = self._columns, self._plan.length
        taken = itc.GatherOp(reshaped(value, (count, prod(shape) // count)), rows, 0).result
        return reshaped(taken, self._packed(shape))

    def spread(self, value: SSAValue, shape: Shape) -> SSAValue:
        """With zeros at the positions that were left out."""
        rows = itc.GatherOp(reshaped(value, (symbol(_KEPT), *shape[2:])), self._places, 0).result
        is_kept = reshaped(self._is_kept, (*shape[:2], *[1] * len(shape[2:])))
        zero = itc.ConstantOp(np.zeros((), dtype_of(value))).result
        return itc.WhereOp(is_kept, rows, zero).result

    def twin(self, op: Operation, packed: dict[SSAValue, SSAValue]) -> Operation:
        operands, kind = [packed.get(value, value) for value in op.operands], type(op)
        if isinstance(op, itc.AttentionOp):
            operands, kind = [*operands[:3], op.operands[3], self._ends], itc.PackedAttentionOp
        return kind.create(
            operands=operands,
            result_types=[tensor_type(self._packed(shape_of(x)), dtype_of(x)) for x in op.results],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
        )

    def _packed(self, shape: Shape) -> Shape:
        return tuple(substitute(extent, self._sizes) for extent in shape)


def _either(a: SSAValue, b: SSAValue) -> SSAValue:
    return itc.OrOp(a, b).result


def _seen_keys(mask: SSAValue) -> SSAValue:
    """Where a float mask hides all of a query's keys, that query sees them all."""
    if dtype_of(mask) != BOOL:
        gap = itc.SubOp(itc.ReduceOp("max", mask, [3]).result, mask).result
        mask = _not(itc.CompareOp("gt", gap, itc.ConstantOp(np.float32(_HIDING_GAP)).result).result)
    return _anywhere(mask, 3)


def _blind_queries(mask: SSAValue) -> SSAValue:
    """They give NaN, which spoils a result even from behind a mask."""
    if dtype_of(mask) != BOOL:
        mask = itc.CompareOp("ne", mask, itc.ConstantOp(np.float32(-np.inf)).result).result
    sees = itc.ReduceOp("max", itc.CastOp(mask, U8).result, [3]).result
    return _anywhere(_not(itc.CastOp(sees, BOOL).result), 2)


def _read(use: Use, columns: SSAValue) -> SSAValue:
    op, gate = use.operation, gate_of(use)
    if gate is None:
        assert isinstance(op, itc.SliceOp)
        last = op.start.get_values()[1] + (shape_of(op.result)[1] - 1) * op.steps[1]
        return itc.CompareOp("le", columns, _number(last)).result
    counts = gate if dtype_of(gate) == BOOL else itc.CastOp(gate, BOOL).result
    return _anywhere(_not(counts) if use.index == 2 else counts, 1)


def _anywhere(flags: SSAValue, axis: int) -> SSAValue:
    """As `[batch, length]`, where the length is that axis."""
    shape = shape_of(flags)
    if others := [n for n, extent in enumerate(shape) if n not in (0, axis) and extent != 1]:
        most = itc.ReduceOp("max", itc.CastOp(flags, U8).result, others).result
        flags = itc.CastOp(most, BOOL).result
    return reshaped(flags, (shape[0], shape[axis]))


def _not(flags: SSAValue) -> SSAValue:
    return itc.XorOp(flags, itc.ConstantOp(True).result).result


def _number(size: Dim) -> SSAValue:
    op = itc.ConstantOp(I64.type(size)) if is_fixed(size) else itc.ArangeOp((), size)
    return op.result


def _placed(value: SSAValue, anchor: Operation) -> SSAValue:
    for new in insert_before(anchor, value):
        new.location = anchor.location
    return value


def _move_before(anchor: Operation, values: list[SSAValue]) -> None:
    """Move up all that they need from further on, such as a pooling's mask."""
    block, needed, moved = anchor.parent, {*values}, list[Operation]()
    assert block is not None
    for op in takewhile(lambda op: op is not anchor, reversed(block.ops)):
        if not needed.isdisjoint(op.results):
            needed.update(itc.inputs_of(op))
            moved.append(op)
    block.insert_ops_before([block.detach_op(op) for op in reversed(moved)], anchor)
