"""Computes at compile time what depends on constants alone."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects.itc import (
    BatchNormOp,
    BroadcastOp,
    DequantizeOp,
    ItcOp,
    WeightedOp,
    constant_value,
)
from itc_mlir.dialects.types import Array, shape_of
from itc_mlir.dialects.varying import sizes_in
from itc_mlir.support.errors import ExecutionError
from itc_mlir.support.sizes import is_fixed
from itc_mlir.transforms.driver import apply_rules
from itc_mlir.transforms.values import derived, made_by, parameter_name, size_of

_MOST_NEW_ELEMENTS = 1 << 20
"""How much one fold may grow the weights: enough for the mask of 1,024 tokens."""


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replace ops on constants by their results.

    Broadcasts, dequantized weights and results far larger than their operands stay as ops.
    """

    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [fold_constant])


def fold_constant(op: ItcOp) -> SSAValue | None:
    if not op.operands or len(op.results) != 1 or isinstance(op, DequantizeOp):
        return None
    if sizes_in(op) or not all(is_fixed(*shape_of(operand)) for operand in op.operands):
        return None
    sources = [_unbroadcast(operand) for operand in op.operands]
    arrays = [array for source in sources if (array := constant_value(source)) is not None]
    if len(arrays) < len(sources) or not _is_worth_storing(op, sum(map(size_of, sources))):
        return None
    shapes = map(shape_of, op.operands)
    result = _evaluated(op, [*map(np.broadcast_to, arrays, shapes)])
    if result is None:
        return None
    main = max(filter(parameter_name, sources), key=size_of, default=None)
    return derived(result, main, op.name.removeprefix("itc."))


def _unbroadcast(value: SSAValue) -> SSAValue:
    return source.input if (source := made_by(value, BroadcastOp)) else value


def _is_worth_storing(op: ItcOp, stored_now: int) -> bool:
    (result,) = op.results
    if isinstance(op, BroadcastOp) and size_of(result) > stored_now:
        # Kernels pack their weights at compile time, so those have to be arrays.
        weighted = WeightedOp | BatchNormOp
        return any(isinstance(use.operation, weighted) and use.index for use in result.uses)
    return max(map(size_of, (result, *op.operands))) <= stored_now + _MOST_NEW_ELEMENTS


def _evaluated(op: ItcOp, operands: list[Array]) -> Array | None:
    # The interpreter is slow to import, and most runs of itc-opt do without it.
    from itc_mlir.ir.interpreter import evaluate

    try:
        (result,) = evaluate(op, operands)
    except ExecutionError:
        # The op stays, and reports its failure when the model runs.
        return None
    return np.asarray(result)
