"""`x * (1 + erf(x / sqrt(2))) / 2`, and its approximation by `tanh`."""

import math

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import AddOp, DivOp, ErfOp, GeluOp, MulOp, TanhOp
from itc_mlir.dialects.types import F32, Array, dtype_of
from itc_mlir.transforms.recognize.scaling import is_close, split_scale
from itc_mlir.transforms.values import either_order, made_by, uniform_value

_ARGUMENTS = {
    ErfOp: (0, math.sqrt(0.5)),
    TanhOp: (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)),
}
"""The polynomial in `x` that each function is applied to, lowest power first."""
_DEEPEST_POLYNOMIAL = 6


def recognize_gelu(op: MulOp | DivOp) -> SSAValue | None:
    # In f64, constants that were rounded for f32 would make a visibly different function.
    if dtype_of(op.result) != F32:
        return None
    halved = [(x, _one_plus_curve(gate)) for x, gate in _halved_products(op.result)]
    plain = [(x, _half_plus_half_curve(gate)) for x, gate in either_order(op)]
    for x, curve in halved + (plain if isinstance(op, MulOp) else []):
        if curve is None or x.type != op.result.type:
            continue
        found = _polynomial(curve.input, x, _DEEPEST_POLYNOMIAL)
        expected = _ARGUMENTS[type(curve)]
        if found is None or len(found) != len(expected):
            continue
        if all(map(is_close, found, expected)):
            return GeluOp(x, tanh=isinstance(curve, TanhOp)).result
    return None


def _halved_products(value: SSAValue) -> list[tuple[SSAValue, SSAValue]]:
    """Each pair whose product, halved, is `value`."""
    if whole := _doubled(value):
        product = made_by(whole, MulOp)
        return either_order(product) if product else []
    product = made_by(value, MulOp)
    sides = either_order(product) if product else []
    pairs = [(whole, other) for side, other in sides if (whole := _doubled(side))]
    return pairs + [(second, first) for first, second in pairs]


def _doubled(value: SSAValue) -> SSAValue | None:
    scaled = split_scale(value)
    return scaled[0] if scaled and scaled[1] == 0.5 else None


def _one_plus_curve(value: SSAValue) -> ErfOp | TanhOp | None:
    total = made_by(value, AddOp)
    for curve, one in either_order(total) if total else []:
        if isinstance(curve.owner, ErfOp | TanhOp) and uniform_value(one) == 1:
            return curve.owner
    return None


def _half_plus_half_curve(value: SSAValue) -> ErfOp | TanhOp | None:
    total = made_by(value, AddOp)
    for term, half in either_order(total) if total else []:
        curve = _doubled(term)
        if curve and isinstance(curve.owner, ErfOp | TanhOp) and uniform_value(half) == 0.5:
            return curve.owner
    return None


def _polynomial(value: SSAValue, x: SSAValue, depth: int) -> Array | None:
    """`value` as a polynomial in `x`. With positive constants only, no infinities can cancel."""
    if value is x:
        return np.array([0.0, 1.0])
    if (number := uniform_value(value)) is not None:
        return np.array([number]) if number > 0 else None
    op = value.owner
    if not depth or not isinstance(op, AddOp | MulOp | DivOp):
        return None
    left, right = (_polynomial(side, x, depth - 1) for side in op.operands)
    if left is None or right is None:
        return None
    if isinstance(op, DivOp):
        return left / right if len(right) == 1 else None
    if isinstance(op, MulOp):
        return np.convolve(left, right)
    return np.polyadd(left[::-1], right[::-1])[::-1]
