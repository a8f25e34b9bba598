"""Identities of elementwise ops. Each holds for NaN and the infinities too."""

import math

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.elementwise import ORDERED
from itc_mlir.dialects.types import BOOL, FLOATS, INTEGERS, DType, dtype_of, integer_range, shape_of
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import broadcast, either_order, made_by, readers, uniform_value

_SUMS = itc.WeightedOp | itc.MatmulOp | itc.AttentionOp | itc.RowNormOp | itc.SoftmaxOp
"""The sign of a zero that these give already depends on the order in which they add."""


def drop_unit_factor(op: itc.MulOp | itc.DivOp) -> SSAValue | None:
    for value, factor in either_order(op)[: 2 if isinstance(op, itc.MulOp) else 1]:
        if uniform_value(factor) == 1:
            return broadcast(value, shape_of(op.result))
    return None


def drop_zero_term(op: itc.AddOp | itc.SubOp) -> SSAValue | None:
    """`x + 0` turns `-0.0` into `0.0`, so it stays where a later `1 / x` could tell."""
    is_sum = isinstance(op, itc.AddOp)
    for value, term in either_order(op)[: 2 if is_sum else 1]:
        zeros = itc.constant_value(term)
        if zeros is None or uniform_value(term) != 0:
            continue
        exact = dtype_of(value) not in FLOATS or (np.signbit(zeros) == is_sum).all()
        unseen = all(isinstance(user, _SUMS | itc.CompareOp) for user in readers(op.result))
        if exact or unseen or isinstance(value.owner, _SUMS):
            return broadcast(value, shape_of(op.result))
    return None


def drop_neutral_truth(op: itc.AndOp | itc.OrOp) -> SSAValue | None:
    for value, other in either_order(op):
        if dtype_of(value) == BOOL and uniform_value(other) == isinstance(op, itc.AndOp):
            return broadcast(value, shape_of(op.result))
    return None


def select_known_branch(op: itc.WhereOp) -> SSAValue | None:
    if (holds := uniform_value(op.condition)) is None:
        return None
    return broadcast(op.if_true if holds else op.if_false, shape_of(op.result))


def simplify_clamp(op: itc.ClampOp) -> SSAValue | None:
    if op.high is not None and op.high.value.data != math.inf:
        return None
    if op.low is None or op.low.value.data == -math.inf:
        return op.input
    return itc.ReluOp(op.input).result if op.low.value.data == 0 else None


def power_to_products(op: itc.PowOp) -> SSAValue | None:
    exponent = uniform_value(op.rhs)
    if exponent not in (1, 2, 3):
        return None
    product = op.lhs
    for _ in range(int(exponent) - 1):
        product = itc.MulOp(product, op.lhs).result
    return broadcast(product, shape_of(op.result))


def product_to_silu(op: itc.MulOp) -> SSAValue | None:
    for value, gate in either_order(op):
        if (sigmoid := made_by(gate, itc.SigmoidOp)) and sigmoid.input is value:
            return itc.SiluOp(value).result
    return None


def merge_casts(op: itc.CastOp) -> SSAValue | None:
    """Skip a cast that loses nothing."""
    inner = made_by(op.input, itc.CastOp)
    if inner is None or not _holds_all(dtype_of(inner.result), dtype_of(inner.input)):
        return None
    source, target = dtype_of(inner.input), dtype_of(op.result)
    if source == target:
        return inner.input
    is_direct = source in ORDERED and target in ORDERED
    return itc.CastOp(inner.input, target).result if is_direct else None


def _holds_all(wide: DType, narrow: DType) -> bool:
    if wide in INTEGERS and narrow in INTEGERS:
        (low, high), (least, most) = integer_range(wide), integer_range(narrow)
        return low <= least and most <= high
    both_floats = wide in FLOATS and narrow in FLOATS
    return narrow == BOOL or (both_floats and wide.itemsize > narrow.itemsize)


RULES: list[Rule] = [
    drop_unit_factor,
    drop_zero_term,
    drop_neutral_truth,
    select_known_branch,
    simplify_clamp,
    power_to_products,
    product_to_silu,
    merge_casts,
]
