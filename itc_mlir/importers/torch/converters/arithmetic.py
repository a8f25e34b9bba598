"""Arithmetic, comparisons and logic, with PyTorch's type promotion spelled out as casts."""

import torch

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts

_UNARY = {
    "abs": itc.AbsOp,
    "cos": itc.CosOp,
    "erf": itc.ErfOp,
    "exp": itc.ExpOp,
    "expm1": itc.Expm1Op,
    "log": itc.LogOp,
    "log1p": itc.Log1pOp,
    "mish": itc.MishOp,
    "neg": itc.NegOp,
    "relu": itc.ReluOp,
    "rsqrt": itc.RsqrtOp,
    "sigmoid": itc.SigmoidOp,
    "silu": itc.SiluOp,
    "sin": itc.SinOp,
    "sqrt": itc.SqrtOp,
    "tanh": itc.TanhOp,
}
_ROUNDING = {"ceil": itc.CeilOp, "floor": itc.FloorOp, "round": itc.RoundOp, "trunc": itc.TruncOp}
_BINARY = {
    "atan2": itc.Atan2Op,
    "bitwise_and": itc.AndOp,
    "bitwise_or": itc.OrOp,
    "bitwise_xor": itc.XorOp,
    "fmod": itc.RemOp,
    "logical_and": itc.AndOp,
    "logical_or": itc.OrOp,
    "logical_xor": itc.XorOp,
    "maximum": itc.MaximumOp,
    "minimum": itc.MinimumOp,
    "__and__": itc.AndOp,
    "__or__": itc.OrOp,
}


def _tensor_and_scalar(names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


@converts(" ".join(_UNARY))
def unary(call: Call, x: Value) -> Value:
    return call.promote(x).apply(_UNARY[call.name])


@converts(" ".join(_ROUNDING))
def rounding(call: Call, x: Value) -> Value:
    return x.apply(_ROUNDING[call.name]) if x.is_float else x


@converts("round.decimals")
def round_to_decimals(call: Call, x: Value, *, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply(itc.RoundOp) * scale
    return (x * scale).apply(itc.RoundOp) / scale


@converts("atan2 maximum minimum logical_and logical_or logical_xor")
@converts(_tensor_and_scalar("bitwise_and bitwise_or bitwise_xor fmod __and__ __or__"))
def binary(call: Call, a: Operand, b: Operand) -> Value:
    return call.promote(a).apply(_BINARY[call.name], call.promote(b))


@converts("bitwise_not logical_not")
def invert(call: Call, x: Value) -> Value:
    return ~call.promote(x)


@converts(_tensor_and_scalar("mul") + " prims::mul")
def mul(call: Call, a: Operand, b: Operand) -> Value:
    return call.promote(a) & b if call.dtype == BOOL else call.promote(a) * b


def _scaled(call: Call, x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else mul(call, x, alpha)


@converts(_tensor_and_scalar("add") + " prims::add")
def add(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
    b = _scaled(call, b, alpha)
    return call.promote(a) | b if call.dtype == BOOL else call.promote(a) + b


@converts(_tensor_and_scalar("sub") + " prims::sub")
def sub(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
    return call.promote(a) - _scaled(call, b, alpha)


@converts(_tensor_and_scalar("rsub"))
def rsub(call: Call, a: Operand, b: Operand, alpha: float) -> Value:
    return sub(call, b, a, alpha)


@converts("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return 1 / call.promote(x)


@converts(_tensor_and_scalar("div") + " div.Tensor_mode div.Scalar_mode prims::div")
def div(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    refuse_if(rounding_mode not in (None, "floor", "trunc"), f"{rounding_mode=} is unknown")
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    quotient = call.promote(a) / b
    return quotient.apply(itc.TruncOp) if rounding_mode and quotient.is_float else quotient


@converts("floor_divide floor_divide.Scalar")
def floor_divide(call: Call, a: Operand, b: Operand) -> Value:
    return maths.floor_divide(call.promote(a), call.promote(b))


@converts(_tensor_and_scalar("remainder") + " remainder.Scalar_Tensor")
def remainder(call: Call, a: Operand, b: Operand) -> Value:
    return maths.remainder(call.promote(a), call.promote(b))


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(call: Call, base: Operand, exponent: Operand) -> Value:
    return maths.power(call.promote(base), exponent)


@converts(_tensor_and_scalar("__lshift__ __rshift__"))
@converts("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar")
@converts("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar")
def shift(call: Call, a: Operand, b: Operand) -> Value:
    is_left = "left" in call.name or "lshift" in call.name
    return maths.shift(call.promote(a), call.promote(b), is_left)


@converts(_tensor_and_scalar(" ".join(itc.CompareOp.PREDICATES)))
def compare(call: Call, a: Value, b: Operand) -> Value:
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0}
    dtype = torch.result_type(*(kinds.get(type(fake), fake) for fake in call.fake_args))  # pyright: ignore[reportArgumentType]
    left, right = (
        x
        if isinstance(x, Value) and getattr(fake, "dtype", None) == dtype
        else call.rounded(x, dtype)
        for x, fake in zip((a, b), call.fake_args, strict=True)
    )
    return left.compare(call.name, right)


@converts("isnan")
def isnan(call: Call, x: Value) -> Value:
    return x.is_nan()


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar prims::where")
def where(call: Call, condition: Value, a: Operand, b: Operand) -> Value:
    return call.promote(a).where(condition, b)


@converts(_tensor_and_scalar("masked_fill"))
def masked_fill(call: Call, x: Value, mask: Value, fill: Operand) -> Value:
    return call.promote(fill).where(mask, x)


@converts("sign sgn")
def sign(call: Call, x: Value) -> Value:
    return maths.sign(x)


@converts("fmax fmin")
def extreme_ignoring_nan(call: Call, a: Value, b: Value) -> Value:
    a, b = call.promote(a), call.promote(b)
    extreme = a.maximum(b) if call.name == "fmax" else a.minimum(b)
    return b.where(a.is_nan(), a.where(b.is_nan(), extreme))
