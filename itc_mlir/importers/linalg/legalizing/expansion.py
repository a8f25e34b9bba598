"""Spells out the scalar ops that kernels lack, and folds scalar ops outside of loop nests."""

import math as constants
from collections.abc import Callable
from functools import reduce

import numpy as np
from xdsl.dialects import affine, arith, math, tensor
from xdsl.dialects.builtin import IndexType, ShapedType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)
from xdsl.rewriter import Rewriter

from itc_mlir.dialects.types import I64, dtype_of, shape_of
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.lowering.scalar import Element


def _floor_divide(x: Element, y: Element) -> Element:
    rest = x % y
    is_rounded_up = x.builder.compare("ne", rest, 0) & ((rest ^ y) < 0)
    return x / y - is_rounded_up.to(x.dtype)


def _integer_power(x: Element, exponent: Element) -> Element:
    if exponent.known in (1, 2, 3):
        return reduce(Element.__mul__, [x] * int(exponent.known))
    return x.apply(math.PowFOp, exponent.to(x.dtype))


_FORMULAS: dict[type[Operation], Callable[..., Element]] = {
    arith.CeilDivSIOp: lambda x, y: -_floor_divide(-x, y),
    arith.FloorDivSIOp: _floor_divide,
    math.AbsIOp: lambda x: x.builder.maximum(x, -x),
    math.AtanOp: lambda x: x.apply(math.Atan2Op, x.builder.constant(1, x.dtype)),
    math.Exp2Op: lambda x: x.builder.constant(2, x.dtype).apply(math.PowFOp, x),
    math.FPowIOp: _integer_power,
    math.Log2Op: lambda x: x.apply(math.LogOp) / constants.log(2),
    math.Log10Op: lambda x: x.apply(math.LogOp) / constants.log(10),
    math.RsqrtOp: lambda x: 1 / x.apply(math.SqrtOp),
    math.TanOp: lambda x: x.apply(math.SinOp) / x.apply(math.CosOp),
}
_AFFINE: dict[AffineBinaryOpKind, Callable[[Element, Element], Element]] = {
    AffineBinaryOpKind.Add: Element.__add__,
    AffineBinaryOpKind.Mul: Element.__mul__,
    AffineBinaryOpKind.FloorDiv: _floor_divide,
    AffineBinaryOpKind.CeilDiv: _FORMULAS[arith.CeilDivSIOp],
    AffineBinaryOpKind.Mod: lambda x, y: x - _floor_divide(x, y) * y,
}


def expand_scalar_ops(outer: Operation) -> None:
    for op in [*outer.walk()]:
        is_scalar = len(op.results) == 1 and not isinstance(op.results[0].type, ShapedType)
        if not is_scalar or not op.operands:
            continue
        code = Code(Block())
        if (value := _folded(op, code) or _expanded(op, code)) is not None:
            made = [code.block.detach_op(new) for new in [*code.block.ops]]
            for new in made:
                new.location = op.location
            Rewriter.replace_op(op, made, [value])


def number_in(value: SSAValue) -> np.ndarray | None:
    """The value of a scalar constant."""
    is_number = isinstance(value.owner, arith.ConstantOp) and not isinstance(value.type, ShapedType)
    return evaluate(value.owner, [])[0] if is_number else None  # pyright: ignore[reportArgumentType]


def _folded(op: Operation, code: Code) -> SSAValue | None:
    numbers = [number for x in op.operands if (number := number_in(x)) is not None]
    if isinstance(op, tensor.DimOp) and numbers and 0 <= numbers[0] < len(shape_of(op.source)):
        return code.as_index(shape_of(op.source)[numbers[0]])
    if len(numbers) < len(op.operands) or op.dialect_name() not in ("affine", "arith", "math"):
        return None
    number, (result,) = evaluate(op, numbers)[0].item(), op.results
    is_index = isinstance(result.type, IndexType)
    return code.as_index(number) if is_index else code.constant(number, dtype_of(result)).ssa


def _expanded(op: Operation, code: Code) -> SSAValue | None:
    if type(op) not in _FORMULAS and not isinstance(op, affine.ApplyOp):
        return None
    operands = [_element(code, value) for value in op.operands]
    if isinstance(op, affine.ApplyOp):
        result = _affine(code, op.map.data.results[0], operands, op.map.data.num_dims)
    else:
        result = _FORMULAS[type(op)](*operands)
    return code.as_index(result) if isinstance(op.results[0].type, IndexType) else result.ssa


def _element(code: Code, value: SSAValue) -> Element:
    if (number := number_in(value)) is not None:
        return code.constant(number.item(), dtype_of(value))
    element = code.wrap(value)
    is_index = isinstance(value.type, IndexType)
    return code.emit(arith.IndexCastOp, [element], I64) if is_index else element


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
