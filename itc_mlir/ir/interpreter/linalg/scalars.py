"""The arith and math ops, on scalars or on whole arrays of them."""

import operator
from typing import Any

import numpy as np
from xdsl.dialects import affine, arith, cf, math
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    UnrealizedConversionCastOp,
)
from xdsl.ir import Operation

from itc_mlir.dialects.itc.constants import dense_array
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, F64, I8, I64, Array, dtype_of
from itc_mlir.dialects.upstream import DIVISIONS, RemfOp
from itc_mlir.ir.interpreter.execution import check
from itc_mlir.ir.interpreter.linalg.routine import Function, prepares
from itc_mlir.ir.interpreter.numerics import convert, divide_toward_zero, erf
from itc_mlir.support.errors import ExecutionError, UnsupportedError


def _as_signed(x: Array) -> Array:
    return -x.astype(I8) if x.dtype == BOOL else x


def _as_unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Dekker's method: the products of the factors' halves are exact, and so give the error."""

    def halves(x: Array) -> tuple[Array, Array]:
        high = (x.astype(F64).view(I64) & -(1 << 27)).view(F64).astype(np.longdouble)
        return high, x - high

    if a.dtype != F64:
        return (a.astype(F64) * b + c).astype(a.dtype)
    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a.astype(np.longdouble) * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return (product + c + np.where(np.isfinite(error), error, 0)).astype(F64)


_PLAIN: dict[type[Operation], Function] = {
    arith.AddfOp: operator.add,
    arith.AndIOp: operator.and_,
    arith.DivfOp: operator.truediv,
    RemfOp: np.fmod,
    arith.MaximumfOp: np.maximum,
    arith.MaxnumfOp: np.fmax,
    arith.MinimumfOp: np.minimum,
    arith.MinnumfOp: np.fmin,
    arith.MulfOp: operator.mul,
    arith.NegfOp: operator.neg,
    arith.OrIOp: operator.or_,
    arith.SelectOp: np.where,
    arith.SubfOp: operator.sub,
    arith.XOrIOp: operator.xor,
    math.AbsFOp: np.abs,
    math.AbsIOp: np.abs,
    math.AcosOp: np.arccos,
    math.AcoshOp: np.arccosh,
    math.AsinOp: np.arcsin,
    math.AsinhOp: np.arcsinh,
    math.AtanOp: np.arctan,
    math.AtanhOp: np.arctanh,
    math.CbrtOp: np.cbrt,
    math.CoshOp: np.cosh,
    math.SinhOp: np.sinh,
    math.Atan2Op: np.arctan2,
    math.CeilOp: np.ceil,
    math.CopySignOp: np.copysign,
    math.CosOp: np.cos,
    math.ErfOp: erf,
    math.ExpM1Op: np.expm1,
    math.ExpOp: np.exp,
    math.Exp2Op: np.exp2,
    math.FloorOp: np.floor,
    math.FPowIOp: lambda x, n: np.power(x, n.astype(x.dtype)),
    math.Log2Op: np.log2,
    math.Log10Op: np.log10,
    math.FmaOp: _fused_multiply_add,
    math.Log1pOp: np.log1p,
    math.LogOp: np.log,
    math.PowFOp: np.power,
    math.RoundEvenOp: np.rint,
    math.RoundOp: lambda x: np.trunc(x) + np.trunc(np.modf(x)[0] * 2),
    math.RsqrtOp: lambda x: np.reciprocal(np.sqrt(x)),
    math.SinOp: np.sin,
    math.TanOp: np.tan,
    math.SqrtOp: np.sqrt,
    math.TanhOp: np.tanh,
    math.TruncOp: np.trunc,
}
# How each op reads its signless operands, and what it does with them.
_INTEGER: dict[type[Operation], tuple[Function, Function]] = {
    arith.AddiOp: (_as_signed, operator.add),
    arith.CeilDivSIOp: (_as_signed, lambda x, y: -(-x // y)),
    arith.FloorDivSIOp: (_as_signed, operator.floordiv),
    arith.DivSIOp: (_as_signed, divide_toward_zero),
    arith.DivUIOp: (_as_unsigned, operator.floordiv),
    arith.ExtSIOp: (_as_signed, operator.pos),
    arith.ExtUIOp: (_as_unsigned, operator.pos),
    arith.IndexCastOp: (_as_signed, operator.pos),
    arith.MaxSIOp: (_as_signed, np.maximum),
    arith.MaxUIOp: (_as_unsigned, np.maximum),
    arith.MinSIOp: (_as_signed, np.minimum),
    arith.MinUIOp: (_as_unsigned, np.minimum),
    arith.MuliOp: (_as_signed, operator.mul),
    arith.RemSIOp: (_as_signed, np.fmod),
    arith.RemUIOp: (_as_unsigned, operator.mod),
    arith.ShLIOp: (_as_signed, operator.lshift),
    arith.ShRSIOp: (_as_signed, operator.rshift),
    arith.ShRUIOp: (_as_unsigned, operator.rshift),
    arith.SIToFPOp: (_as_signed, operator.pos),
    arith.SubiOp: (_as_signed, operator.sub),
    arith.TruncIOp: (_as_signed, operator.pos),
    arith.UIToFPOp: (_as_unsigned, operator.pos),
    math.CtPopOp: (_as_unsigned, np.bitwise_count),
}


@prepares(*_PLAIN)
def _plain(op: Operation) -> Function:
    return _PLAIN[type(op)]


@prepares(*_INTEGER)
def _integer(op: Operation) -> Function:
    (read, function), dtype = _INTEGER[type(op)], dtype_of(op.results[0])
    divides = isinstance(op, DIVISIONS)

    def compute(*operands: Array) -> Array:
        if divides:
            check(operands[1] != 0, op, "an integer is divided by zero")
        result = function(*map(read, operands))
        return (result & 1 if dtype == BOOL else result).astype(dtype, copy=False)

    return compute


@prepares(arith.ExtFOp, arith.TruncFOp, arith.FPToSIOp, UnrealizedConversionCastOp)
def _conversion(op: Operation) -> Function:
    dtype = dtype_of(op.results[0])
    return lambda x: convert(x, dtype)


@prepares(arith.FPToUIOp)
def _to_unsigned(op: arith.FPToUIOp) -> Function:
    dtype = dtype_of(op.result)
    return lambda x: x.astype(np.uint64).astype(dtype)


@prepares(affine.ApplyOp)
def _affine(op: affine.ApplyOp) -> Function:
    count, (expression,) = op.map.data.num_dims, op.map.data.results
    return lambda *operands: np.asarray(expression.eval(operands[:count], operands[count:]), I64)


@prepares(arith.BitcastOp)
def _bitcast(op: arith.BitcastOp) -> Function:
    dtype = dtype_of(op.result)
    return lambda x: x.view(dtype)


@prepares(arith.CmpiOp)
def _compare_integers(op: arith.CmpiOp) -> Function:
    name = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
    read, holds = _as_unsigned if name[0] == "u" else _as_signed, getattr(operator, name[-2:])
    return lambda lhs, rhs: holds(read(lhs), read(rhs))


@prepares(arith.CmpfOp)
def _compare_floats(op: arith.CmpfOp) -> Function:
    name = arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data]
    ordered = {"false": False, "uno": False, "true": True, "ord": True}.get(name)
    unordered = name == "true" or name[0] == "u"

    def compare(lhs: Array, rhs: Array) -> Array:
        holds = getattr(operator, name[1:])(lhs, rhs) if ordered is None else ordered
        return np.where(np.isnan(lhs) | np.isnan(rhs), unordered, holds)

    return compare


@prepares(arith.ConstantOp)
def _constant(op: arith.ConstantOp) -> Function:
    value: Any = op.value
    if isinstance(value, DenseIntOrFPElementsAttr):
        array = dense_array(value)
    elif isinstance(value, IntegerAttr | FloatAttr):
        array = np.asarray(value.value.data).astype(dtype_of(op.result))[()]
    else:
        raise UnsupportedError(f"the interpreter cannot read the value of {describe(op)}")
    return lambda: array


@prepares(cf.AssertOp)
def _assert(op: cf.AssertOp) -> Function:
    def require(condition: Array) -> tuple[()]:
        if not condition.all():
            raise ExecutionError(op.msg.data)
        return ()

    return require
