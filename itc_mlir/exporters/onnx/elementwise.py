"""Elementwise ops."""

import math
from functools import partial

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, FLOATS, I64, INTEGERS, U32, U64, DType, dtype_of
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate
from itc_mlir.support.errors import UnsupportedError

_SAME = {
    itc.AbsOp: "Abs",
    itc.AddOp: "Add",
    itc.CeilOp: "Ceil",
    itc.CosOp: "Cos",
    itc.DivOp: "Div",
    itc.ErfOp: "Erf",
    itc.ExpOp: "Exp",
    itc.FloorOp: "Floor",
    itc.LogOp: "Log",
    itc.MatmulOp: "MatMul",
    itc.MaximumOp: "Max",
    itc.MinimumOp: "Min",
    itc.MulOp: "Mul",
    itc.PowOp: "Pow",
    itc.RoundOp: "Round",
    itc.SigmoidOp: "Sigmoid",
    itc.SinOp: "Sin",
    itc.SqrtOp: "Sqrt",
    itc.SubOp: "Sub",
    itc.TanhOp: "Tanh",
}
_LOGICAL = {itc.AndOp: "And", itc.OrOp: "Or", itc.XorOp: "Xor"}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _same(op: itc.ItcOp, b: OnnxBuilder, *operands: Tensor) -> Tensor:
    return b.widened(dtype_of(op.results[0]), partial(b, _SAME[type(op)]), *operands)


for _op_type in _SAME:
    translate.register(_op_type, _same)


@translate.register
def _logical(op: itc.AndOp | itc.OrOp | itc.XorOp, b: OnnxBuilder, x: Tensor, y: Tensor) -> Tensor:
    return b(("" if dtype_of(op.result) == BOOL else "Bitwise") + _LOGICAL[type(op)], x, y)


@translate.register
def _neg(op: itc.NegOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """Neg takes no unsigned type."""
    if (dtype := dtype_of(op.result)) in (U32, U64):
        return b("Sub", b.constant(0, dtype), x)
    return b.widened(dtype, partial(b, "Neg"), x)


@translate.register
def _rem(op: itc.RemOp, b: OnnxBuilder, x: Tensor, y: Tensor) -> Tensor:
    if dtype_of(op.result) in FLOATS:
        return b("Mod", x, y, fmod=1)
    # ONNX Runtime takes an integer's fmod in floats, which lose the low bits.
    return b.widened(
        dtype_of(op.result), lambda x, y: b("Sub", x, b("Mul", b("Div", x, y), y)), x, y
    )


@translate.register
def _relu(op: itc.ReluOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    if (dtype := dtype_of(op.result)) in FLOATS:
        return b("Relu", x)
    return b.widened(dtype, partial(b, "Max"), x, b.constant(0, dtype))


@translate.register
def _trunc(op: itc.TruncOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    is_negative = b("Less", x, b.constant(0, dtype_of(op.result)))
    return b("Where", is_negative, b("Ceil", x), b("Floor", x))


@translate.register
def _rsqrt(op: itc.RsqrtOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    return b("Reciprocal", b("Sqrt", x))


@translate.register
def _expm1(op: itc.Expm1Op, b: OnnxBuilder, x: Tensor) -> Tensor:
    """`tanh(x / 2) * (exp(x) + 1)` subtracts nothing, so it is accurate near zero."""
    half, one = (b.constant(number, dtype_of(op.result)) for number in (0.5, 1))
    return b("Mul", b("Tanh", b("Mul", x, half)), b("Add", b("Exp", x), one))


@translate.register
def _log1p(op: itc.Log1pOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """Where `1 + x` was rounded, the logarithm is corrected by the share of `x` that it kept."""
    one = b.constant(1, dtype_of(op.result))
    total = b("Add", x, one)
    kept, logarithm = b("Sub", total, one), b("Log", total)
    corrected = b("Where", b("Equal", total, one), x, b("Mul", logarithm, b("Div", x, kept)))
    return b("Where", b("Equal", kept, x), logarithm, corrected)


@translate.register
def _atan2(op: itc.Atan2Op, b: OnnxBuilder, y: Tensor, x: Tensor) -> Tensor:
    dtype, height, width = dtype_of(op.result), b("Abs", y), b("Abs", x)
    # Two zeros and two infinities have no quotient.
    slope = b("Where", b("Equal", height, width), b("Sign", width), b("Div", height, width))
    angle = b("Atan", slope)
    angle = b("Where", _sign_bit(b, x, dtype), b("Sub", b.constant(math.pi, dtype), angle), angle)
    return b("Where", _sign_bit(b, y, dtype), b("Neg", angle), angle)


def _sign_bit(b: OnnxBuilder, x: Tensor, dtype: DType) -> Tensor:
    return b("Less", b("Add", x, b("Reciprocal", x)), b.constant(0, dtype))


@translate.register
def _mish(op: itc.MishOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    return b("Mish", x) if b.opset >= 18 else b("Mul", x, b("Tanh", b("Softplus", x)))


@translate.register
def _gelu(op: itc.GeluOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    if b.opset >= 20:
        return b("Gelu", x, approximate="none" if op.tanh is None else "tanh")
    number = partial(b.constant, dtype=dtype_of(op.result))
    if op.tanh is None:
        gate = b("Erf", b("Div", x, number(math.sqrt(2))))
    else:
        cubic = b("Add", x, b("Mul", number(0.044715), b("Mul", x, b("Mul", x, x))))
        gate = b("Tanh", b("Mul", number(math.sqrt(2 / math.pi)), cubic))
    return b("Mul", b("Mul", x, b("Add", gate, number(1))), number(0.5))


@translate.register
def _clamp(op: itc.ClampOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """An absent bound of Clip is the largest finite number, which would clip an infinity."""
    low = -math.inf if op.low is None else op.low.value.data
    high = math.inf if op.high is None else op.high.value.data
    return b("Clip", x, *(b.constant(bound, dtype_of(op.result)) for bound in (low, high)))


@translate.register
def _compare(op: itc.CompareOp, b: OnnxBuilder, x: Tensor, y: Tensor) -> Tensor:
    result = b(_COMPARISONS[op.predicate.data], *(b.wide(one, dtype_of(op.lhs)) for one in (x, y)))
    return b("Not", result) if op.predicate.data == "ne" else result


@translate.register
def _where(op: itc.WhereOp, b: OnnxBuilder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return b.widened(dtype_of(op.result), partial(b, "Where", condition), x, y)


@translate.register
def _cast(op: itc.CastOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """Only a cast between integers is sure to wrap."""
    dtype = dtype_of(op.result)
    if dtype_of(op.input) in FLOATS and dtype in INTEGERS and dtype.itemsize < 4:
        x = b.cast(x, I64)
    return b.cast(x, dtype)


@translate.register
def _bitcast(op: itc.BitcastOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """A cast between integers of one width keeps the bits. BitCast is newer than our opsets."""
    before, after = dtype_of(op.input), dtype_of(op.result)
    if before != after and (before in FLOATS or after in FLOATS):
        raise UnsupportedError(f"a bitcast from {before} to {after} has no form in ONNX")
    return b.cast(x, after)
