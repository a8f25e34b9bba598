"""Shrinks attention masks: the less a mask says, the less the kernel reads."""

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import (
    AndOp,
    AttentionOp,
    BroadcastOp,
    CompareOp,
    ConstantOp,
    constant_value,
)
from itc_mlir.dialects.types import BOOL, dtype_of, shape_of
from itc_mlir.support.sizes import Dim, highest, lowest
from itc_mlir.transforms.canonicalize.broadcasts import essence
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.positions import margin_of
from itc_mlir.transforms.values import (
    broadcast,
    either_order,
    made_by,
    uniform_value,
    with_operands,
)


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
        if _is_lower_triangle(candidate, queries, keys):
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


def _is_lower_triangle(mask: SSAValue, queries: Dim, keys: Dim) -> bool:
    if shape_of(mask)[-2:] != (queries, keys):
        return False
    if (array := constant_value(mask)) is not None:
        return bool((array == np.tri(queries, keys, dtype=bool)).all())
    margin = margin_of(mask)
    return bool(
        margin and margin.first == 0 and margin.steps == (*[0] * (len(margin.steps) - 2), 1, -1)
    )


def decide_comparison(op: CompareOp) -> SSAValue | None:
    """Such as `arange(tokens) >= 0`, with which a mask is given its axis of queries."""
    if (margin := margin_of(op.result)) is None or lowest(margin.low) < 0 <= highest(margin.high):
        return None
    return broadcast(ConstantOp(lowest(margin.low) >= 0).result, margin.shape)


RULES: list[Rule] = [decide_comparison, shrink_mask, mask_to_causal]
