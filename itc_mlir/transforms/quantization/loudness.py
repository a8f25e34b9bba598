"""Tells the values that get louder with the model's inputs from those that a norm pins."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc

_PINNING = itc.RowNormOp | itc.L2NormOp | itc.SoftmaxOp | itc.CompareOp | itc.ArgReduceOp


def unpinned_values(module: ModuleOp) -> set[SSAValue]:
    """Those that an input reaches by some path without a norm. Integers may be pixels, so count."""
    found = set[SSAValue]()
    for function in (op for op in module.walk() if isinstance(op, FuncOp)):
        for block in function.body.blocks:
            found.update(block.args)
            for op in block.ops:
                if not found.isdisjoint(_scaling_operands(op)):
                    found.update(op.results)
    return found


def _scaling_operands(op: Operation) -> Sequence[SSAValue]:
    """Indices, conditions and attention's scores only choose among other values."""
    match op:
        case itc.GatherOp():
            return [op.input]
        case itc.WhereOp():
            return op.operands[1:]
        case itc.AttentionOp() | itc.CachedAttentionOp() | itc.PagedAttentionOp():
            return [op.value]
        case itc.UpdateCacheOp():
            # The cache holds what earlier calls wrote in the same way.
            return [op.rows]
        case _:
            return [] if isinstance(op, _PINNING) else itc.inputs_of(op)
