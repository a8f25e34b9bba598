"""Shrinks attention masks: the less a mask says, the less the kernel reads."""

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import AndOp, AttentionOp, BroadcastOp, constant_value
from itc_mlir.dialects.types import BOOL, dtype_of, shape_of
from itc_mlir.transforms.canonicalize.broadcasts import essence
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import either_order, made_by, uniform_value, with_operands


def shrink_mask(op: AttentionOp) -> SSAValue | None:
    if op.mask is None:
        return None
    if uniform_value(op.mask) == (1 if dtype_of(op.mask) == BOOL else 0):
        return with_operands(op, op.operands[:3])
    smaller = essence(op.mask)
    return None if smaller is op.mask else with_operands(op, [*op.operands[:3], smaller])


def mask_to_causal(op: AttentionOp) -> SSAValue | None:
    """A boolean mask that is, or is and-ed with, the lower triangle becomes `causal`."""
    if op.mask is None or dtype_of(op.mask) != BOOL or made_by(op.mask, BroadcastOp):
        return None
    both = made_by(op.mask, AndOp)
    queries, keys = shape_of(op.query)[2], shape_of(op.key)[2]
    for candidate, rest in either_order(both) if both else [(op.mask, None)]:
        array = constant_value(candidate)
        if array is None or array.shape[-2:] != (queries, keys):
            continue
        if (array == np.tri(queries, keys, dtype=bool)).all():
            return AttentionOp(
                op.query,
                op.key,
                op.value,
                rest,
                scale=op.scale.value.data,
                causal=True,
                nan_if_blind=op.nan_if_blind is not None,
            ).result
    return None


RULES: list[Rule] = [shrink_mask, mask_to_causal]
