"""Spells out the scalar ops that kernels lack, and folds those of constants.

Arithmetic on halves is done in `f32`, and rounded after each op.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce

import numpy as np
from xdsl.dialects import affine, arith, math
from xdsl.dialects.builtin import IndexType, ShapedType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, F32, HALVES, I64, dtype_of
from itc_mlir.dialects.upstream import IndexCastUIOp, is_scalar_math
from itc_mlir.importers.linalg.legalizing.editing import before, replace
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.ir.interpreter.linalg.routine import function_of
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.errors import ExecutionError, UnsupportedError
from itc_mlir.support.sizes import Dim


def _floor_divide(x: Element, y: Element) -> Element:
    rest = x % y
    is_rounded_up = x.builder.compare("ne", rest, 0) & ((rest ^ y) < 0)
    return x / y - is_rounded_up.to(x.dtype)


def _unsigned(x: Element) -> Element:
    return x if x.dtype == BOOL else x.read_as(np.dtype(f"u{x.dtype.itemsize}"))


def _ceil_divide(x: Element, y: Element) -> Element:
    rest = x % y
    is_rounded_down = x.builder.compare("ne", rest, 0) & ((rest ^ y) >= 0)
    return x / y + is_rounded_down.to(x.dtype)


def _leading_zeros(x: Element) -> Element:
    bits = 1 if x.dtype == BOOL else 8 * x.dtype.itemsize
    for level in range((bits - 1).bit_length()):
        x = x | x >> (1 << level)
    return (x ^ -1).apply(math.CtPopOp)


def _integer_power(x: Element, exponent: Element) -> Element:
    if exponent.known in (1, 2, 3):
        return reduce(Element.__mul__, [x] * int(exponent.known))
    # A float cannot tell whether a large exponent is odd.
    power = x.apply(math.AbsFOp).apply(math.PowFOp, exponent.to(x.dtype))
    return x.builder.select((exponent & 1).to(BOOL), power.apply(math.CopySignOp, x), power)


_FORMULAS: dict[type[Operation], Callable[..., Element]] = {
    arith.CeilDivSIOp: _ceil_divide,
    arith.CeilDivUIOp: lambda x, y: _ceil_divide(_unsigned(x), _unsigned(y)),
    IndexCastUIOp: _unsigned,
    math.CountLeadingZerosOp: _leading_zeros,
    math.CountTrailingZerosOp: lambda x: ((x - 1) & (x ^ -1)).apply(math.CtPopOp),
    arith.FloorDivSIOp: _floor_divide,
    math.AbsIOp: lambda x: x.builder.maximum(x, -x),
    math.AtanOp: lambda x: x.apply(math.Atan2Op, x.builder.constant(1, x.dtype)),
    math.Exp2Op: lambda x: x.builder.constant(2, x.dtype).apply(math.PowFOp, x),
    math.FPowIOp: _integer_power,
    math.RsqrtOp: lambda x: 1 / x.apply(math.SqrtOp),
    math.TanOp: lambda x: x.apply(math.SinOp) / x.apply(math.CosOp),
}
_MOVES_HALVES = (arith.BitcastOp, arith.ExtFOp, arith.SelectOp, arith.TruncFOp)
_AFFINE: dict[AffineBinaryOpKind, Callable[[Element, Element], Element]] = {
    AffineBinaryOpKind.Add: Element.__add__,
    AffineBinaryOpKind.Mul: Element.__mul__,
    AffineBinaryOpKind.FloorDiv: _floor_divide,
    AffineBinaryOpKind.CeilDiv: _FORMULAS[arith.CeilDivSIOp],
    AffineBinaryOpKind.Mod: lambda x, y: x - _floor_divide(x, y) * y,
}


def expand_scalar_ops(function: FuncOp) -> None:
    for op in [*function.walk()]:
        if is_scalar_math(op) or op.dialect_name() == "affine":
            with before(op) as code:
                value = _folded(op, code) or _expanded(op, code)
            if value is not None:
                replace(op, value)
            elif type(op) not in function_of.registry:
                raise UnsupportedError(f"{describe(op)} is not supported")


def number_in(value: SSAValue) -> np.ndarray | None:
    """The value of a scalar constant."""
    is_number = isinstance(value.owner, arith.ConstantOp) and not isinstance(value.type, ShapedType)
    return evaluate(value.owner, [])[0] if is_number else None  # pyright: ignore[reportArgumentType]


def _folded(op: Operation, code: Code) -> SSAValue | None:
    numbers = [number for x in op.operands if (number := number_in(x)) is not None]
    if len(numbers) == len(op.operands):
        # What fails may stand in a branch that is never taken.
        with suppress(ExecutionError, UnsupportedError):
            number = evaluate(op, numbers)[0].item()
            return _as_result(op, code, code.constant(number, dtype_of(op.results[0])))
    return None


def _expanded(op: Operation, code: Code) -> SSAValue | None:
    dtypes = [*map(dtype_of, (*op.operands, *op.results))]
    computes_in_halves = {*dtypes} & {*HALVES} and not isinstance(op, _MOVES_HALVES)
    if type(op) not in _FORMULAS and not isinstance(op, affine.ApplyOp) and not computes_in_halves:
        return None
    operands = [as_element(code, value) for value in op.operands]
    operands = [x.to(F32) if x.dtype in HALVES else x for x in operands]
    if isinstance(op, affine.ApplyOp):
        result = _affine(code, op.map.data.results[0], operands, op.map.data.num_dims)
    elif type(op) in _FORMULAS:
        result = _FORMULAS[type(op)](*operands)
    else:
        dtype = F32 if dtypes[-1] in HALVES else dtypes[-1]
        result = code.emit(type(op), operands, dtype, **op.properties)
    return _as_result(op, code, result.to(dtypes[-1]))


def _as_result(op: Operation, code: Code, x: Element) -> SSAValue:
    if op.results[0].type != IndexType():
        return x.ssa
    return code.as_index(x if x.known is None else int(x.known))


def as_element(code: Code, size: SSAValue | Dim) -> Element:
    """An `index` becomes an `i64`."""
    if not isinstance(size, SSAValue):
        return code.constant(size, I64)
    if (number := number_in(size)) is not None:
        return code.constant(number.item(), dtype_of(size))
    element = code.wrap(size)
    return code.emit(arith.IndexCastOp, [element], I64) if size.type == IndexType() else element


def _affine(code: Code, expression: AffineExpr, operands: list[Element], dims: int) -> Element:
    match expression:
        case AffineDimExpr():
            return operands[expression.position]
        case AffineSymExpr():
            return operands[dims + expression.position]
        case AffineConstantExpr():
            return code.constant(expression.value, I64)
    assert isinstance(expression, AffineBinaryOpExpr)
    sides = (_affine(code, side, operands, dims) for side in (expression.lhs, expression.rhs))
    return _AFFINE[expression.kind](*sides)
