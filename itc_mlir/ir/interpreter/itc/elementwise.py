"""Elementwise ops."""

import math
from collections.abc import Callable

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import FLOATS, Array, dtype_of
from itc_mlir.ir.interpreter.execution import check, semantics
from itc_mlir.ir.interpreter.numerics import convert, divide_toward_zero, erf

_FUNCTIONS: dict[type[itc.ElementwiseOp], Callable[..., Array]] = {
    itc.AbsOp: np.abs,
    itc.AddOp: np.add,
    itc.AndOp: np.bitwise_and,
    itc.Atan2Op: np.arctan2,
    itc.CeilOp: np.ceil,
    itc.CosOp: np.cos,
    itc.ErfOp: erf,
    itc.ExpOp: np.exp,
    itc.Expm1Op: np.expm1,
    itc.FloorOp: np.floor,
    itc.Log1pOp: np.log1p,
    itc.LogOp: np.log,
    itc.MaximumOp: np.maximum,
    itc.MinimumOp: np.minimum,
    itc.MishOp: lambda x: x * np.tanh(np.log1p(np.exp(x))),
    itc.MulOp: np.multiply,
    itc.NegOp: np.negative,
    itc.OrOp: np.bitwise_or,
    itc.PowOp: np.power,
    itc.ReluOp: lambda x: np.maximum(x, 0),
    itc.RoundOp: np.rint,
    itc.RsqrtOp: lambda x: 1 / np.sqrt(x),
    itc.SigmoidOp: lambda x: 1 / (1 + np.exp(-x)),
    itc.SiluOp: lambda x: x / (1 + np.exp(-x)),
    itc.SinOp: np.sin,
    itc.SqrtOp: np.sqrt,
    itc.SubOp: np.subtract,
    itc.TanhOp: np.tanh,
    itc.TruncOp: np.trunc,
    itc.WhereOp: np.where,
    itc.XorOp: np.bitwise_xor,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _apply_function(op: itc.ElementwiseOp, *operands: Array) -> Array:
    return _FUNCTIONS[type(op)](*operands)


for _op_type in _FUNCTIONS:
    semantics.register(_op_type, _apply_function)


@semantics.register
def _div(op: itc.DivOp, lhs: Array, rhs: Array) -> Array:
    if lhs.dtype in FLOATS:
        return lhs / rhs
    return divide_toward_zero(lhs, _integer_divisor(op, lhs, rhs))


@semantics.register
def _rem(op: itc.RemOp, lhs: Array, rhs: Array) -> Array:
    return np.fmod(lhs, rhs if lhs.dtype in FLOATS else _integer_divisor(op, lhs, rhs))


def _integer_divisor(op: itc.BinaryOp, lhs: Array, rhs: Array) -> Array:
    if lhs.size:
        check(rhs != 0, op, "integer division by zero")
    return rhs


@semantics.register
def _gelu(op: itc.GeluOp, x: Array) -> Array:
    if op.tanh is None:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@semantics.register
def _clamp(op: itc.ClampOp, x: Array) -> Array:
    if op.low is not None:
        x = np.maximum(x, op.low.value.data)
    return x if op.high is None else np.minimum(x, op.high.value.data)


@semantics.register
def _compare(op: itc.CompareOp, lhs: Array, rhs: Array) -> Array:
    return _COMPARISONS[op.predicate.data](lhs, rhs)


@semantics.register
def _cast(op: itc.CastOp, x: Array) -> Array:
    return convert(x, dtype_of(op.result))


@semantics.register
def _bitcast(op: itc.BitcastOp, x: Array) -> Array:
    return x.view(dtype_of(op.result))
