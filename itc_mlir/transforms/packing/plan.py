"""Finds the ops whose results nothing needs at the padded positions."""

from dataclasses import dataclass, field
from math import prod

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue, Use

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F32, FLOATS, dtype_of, shape_of
from itc_mlir.support.sizes import Dim, is_fixed, symbol, symbols_in
from itc_mlir.transforms.driver import Declined
from itc_mlir.transforms.independence import Run, Runs, runs_after

BATCH, LENGTH = 0, 1
"""The keys of a value's runs."""


@dataclass
class Plan:
    batch: Dim
    length: Dim
    ops: list[Operation] = field(default_factory=list)
    """Those to pack, in order."""
    exits: list[Use] = field(default_factory=list)
    """Where other ops read their results."""

    def runs_of(self, value: SSAValue) -> Runs | None:
        """Where the batch and the length lie in it, or None if its shape leaves that in doubt."""
        shape, runs = shape_of(value), list[tuple[int, Run]]()
        for axis, extent in enumerate(shape):
            before, both = prod(shape[:axis]), self.batch * self.length
            if extent in (self.batch, self.length):
                runs.append((BATCH if extent == self.batch else LENGTH, Run(before, extent)))
            elif is_fixed(extent // both) and extent // both * both == extent:
                runs.append((BATCH, Run(before, self.batch)))
                runs.append((LENGTH, Run(before * self.batch, self.length)))
            elif not is_fixed(extent):
                return None
        return dict(runs) if len(dict(runs)) == len(runs) else None

    def begins_with_tokens(self, value: SSAValue) -> bool:
        """Whether it reshapes to `[batch * length, ...]` or to `[length, ...]`."""
        both = {BATCH: Run(1, self.batch), LENGTH: Run(self.batch, self.length)}
        return self.runs_of(value) in (both, {LENGTH: Run(1, self.length)})


def padded_attention(block: Block) -> itc.AttentionOp | None:
    """The last one with a mask, in a function that only computes, and only from integers.

    A NaN in a float input must reach the results, even from behind a mask.
    """
    *ops, _ = block.ops
    if not isinstance(block.parent_op(), FuncOp) or not all(isinstance(x, itc.ItcOp) for x in ops):
        return None
    if any(dtype_of(argument) in FLOATS for argument in block.args):
        return None
    for op in reversed(ops):
        if isinstance(op, itc.AttentionOp) and op.mask:
            batch, _, length, _ = shape_of(op.query)
            names = symbols_in(batch, length)
            return op if len(names) == 2 and {*map(symbol, names)} == {batch, length} else None
    return None


def plan_for(block: Block, attention: itc.AttentionOp) -> Plan:
    batch, _, length, _ = shape_of(attention.query)
    plan, packed, hidden = Plan(batch, length), set[Operation](), _after_attention(block)
    obstacles = dict[Operation, Operation]()
    for op in reversed(block.ops):
        if not _keeps_tokens_apart(plan, op, hidden):
            continue
        uses = [use for result in op.results for use in result.uses]
        exits = [use for use in uses if use.operation not in packed or _stays_padded(use)]
        if whole := [use for use in exits if not _reads_some_tokens(plan, use, hidden)]:
            obstacles[op] = obstacles.get(whole[0].operation, whole[0].operation)
        else:
            packed.add(op)
            plan.exits += exits
    plan.ops = [op for op in block.ops if op in packed]
    if not any(isinstance(op, itc.AttentionOp) for op in plan.ops):
        obstacle = obstacles.get(attention)
        cause = f"{describe(obstacle)} reads it" if obstacle else "its mask or its keys do not fit"
        raise Declined(f"computes the padding too: {cause}")
    for op in plan.ops:
        for value in token_operands(op):
            if value.owner not in packed and not plan.begins_with_tokens(value):
                raise Declined(f"computes the padding too: {describe(op)} reads it out of order")
    return plan


def token_operands(op: Operation) -> list[SSAValue]:
    """Those that are packed with it."""
    operands = op.operands[:3] if isinstance(op, itc.AttentionOp) else op.operands
    return [value for value in operands if not is_fixed(*shape_of(value))]


def _after_attention(block: Block) -> set[SSAValue]:
    """All others can be computed first, and so can decide which tokens are kept."""
    found = set[SSAValue]()
    for op in block.ops:
        if isinstance(op, itc.AttentionOp) or not found.isdisjoint(itc.inputs_of(op)):
            found.update(op.results)
    return found


def _keeps_tokens_apart(plan: Plan, op: Operation, hidden: set[SSAValue]) -> bool:
    """Attention counts, since a token that no query sees has no effect on the others."""
    if isinstance(op, itc.AttentionOp):
        tokens = {shape_of(x)[::2] for x in op.operands[:3]}
        if op.mask is None or op.mask in hidden or tokens != {(plan.batch, plan.length)}:
            return False
        mask = shape_of(op.mask)
        return len(mask) == 4 and mask[::3] in tokens and dtype_of(op.query) == F32
    has_sizes = any(isinstance(held, itc.DimsAttr) for held in op.properties.values())
    if has_sizes or not op.results or _can_fail(op):
        return False
    for result in op.results:
        after, inherited = plan.runs_of(result) or {}, set[int]()
        for operand in token_operands(op):
            before = plan.runs_of(operand) or {}
            expected = {key: after.get(key) for key in before}
            if LENGTH not in before or runs_after(op, operand, result, before) != expected:
                return False
            inherited.update(before)
        # An op that makes one of the axes itself, as a slice can, would make another one.
        known = after if isinstance(op, itc.BroadcastOp) else inherited
        if len(known) < 2 or 0 in shape_of(result):
            return False
    return True


def _can_fail(op: Operation) -> bool:
    """An error is one in the padding too."""
    divides = isinstance(op, itc.DivOp | itc.RemOp) and dtype_of(op.result) not in FLOATS
    return divides or isinstance(op, itc.CheckIndexOp)


def _stays_padded(use: Use) -> bool:
    """A mask decides what is packed, and all indices are checked."""
    op = use.operation
    return (type(op), use.index) in ((itc.AttentionOp, 3), (itc.GatherOp, 1))


def _reads_some_tokens(plan: Plan, use: Use, hidden: set[SSAValue]) -> bool:
    op, tokens = use.operation, (plan.batch, plan.length)
    if (value := op.operands[use.index]) not in hidden or shape_of(value)[:2] != tokens:
        return False
    if isinstance(op, itc.SliceOp):
        return is_fixed(shape_of(op.result)[1], op.start.get_values()[1])
    if (gate := gate_of(use)) is None or gate in hidden or 0 in shape_of(gate):
        return False
    return shape_of(gate)[:2] == tokens and len(shape_of(gate)) == len(shape_of(value))


def gate_of(use: Use) -> SSAValue | None:
    """The factor or the condition that decides where the operand counts."""
    match op := use.operation:
        case itc.MulOp():
            return op.operands[1 - use.index]
        case itc.WhereOp() if use.index:
            return op.operands[0]
        case _:
            return None
