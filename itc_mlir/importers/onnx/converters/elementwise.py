"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from functools import reduce
from math import inf
from typing import Any

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F64, FLOATS
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.onnx.registry import Node, converts, dtype_for
from itc_mlir.importers.onnx.shapes import broadcast_together, floats, ints
from itc_mlir.transforms.values import made_by

_UNARY_OPS = "Ceil Cos Erf Exp Expm1 Floor Log Log1p Mish Neg Relu Round Sigmoid Sin Sqrt Tanh Abs"
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(maths, name.lower()) for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan")},
    **{name: getattr(maths, name.lower()) for name in ("Atanh", "Cosh", "Sinh", "Tan")},
    "BitwiseNot": Value.__invert__,
    "HardSwish": maths.hardswish,
    "Identity": lambda x: x,
    "IsNaN": Value.is_nan,
    "Not": Value.__invert__,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: x.where(x.is_nan(), maths.sign(x)) if x.is_float else maths.sign(x),
    "Softplus": lambda x: x.maximum(0) + maths.log1p(maths.exp(-abs(x))),
}
_COMBINING: dict[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys(("Add", "Sum"), Value.__add__),
    **dict.fromkeys(("And", "BitwiseAnd"), Value.__and__),
    **dict.fromkeys(("Or", "BitwiseOr"), Value.__or__),
    **dict.fromkeys(("Xor", "BitwiseXor"), Value.__xor__),
    "Div": Value.__truediv__,
    "Equal": Value.eq,
    "Greater": Value.__gt__,
    "GreaterOrEqual": Value.__ge__,
    "Less": Value.__lt__,
    "LessOrEqual": Value.__le__,
    "Max": Value.maximum,
    "Min": Value.minimum,
    "Mul": Value.__mul__,
    "Sub": Value.__sub__,
}


@converts(_UNARY_OPS)
def unary_op(node: Node, x: Value) -> Value:
    return x.apply(getattr(itc, f"{node.op}Op"))


@converts(" ".join(_UNARY))
def unary(node: Node, x: Value) -> Value:
    return _UNARY[node.op](x)


@converts(" ".join(_COMBINING))
def combine(node: Node, *operands: Value) -> Value:
    refuse_if(len({x.dtype for x in operands}) > 1, "its inputs have different types")
    return reduce(_COMBINING[node.op], broadcast_together(*operands))


@converts("Mean")
def mean(node: Node, *operands: Value) -> Value:
    return reduce(Value.__add__, broadcast_together(*operands)) / len(operands)


@converts("Where")
def where(node: Node, *operands: Value) -> Value:
    condition, if_true, if_false = broadcast_together(*operands)
    softmax, test = made_by(if_false.ssa, itc.SoftmaxOp), made_by(condition.ssa, itc.CompareOp)
    is_nan_test = test and test.predicate.data == "ne" and test.lhs is test.rhs is if_false.ssa
    if softmax and is_nan_test and _number(if_true) == 0:
        # This is how PyTorch's exporters spell attention whose mask may hide a whole row.
        scores = Value(node.builder, softmax.input)
        condition = scores.eq(-inf).reduce("min", [softmax.axis.value.data])
    return if_true.where(condition, if_false)


@converts("Mod")
def modulo(node: Node, a: Value, b: Value, *, fmod: int) -> Value:
    return (Value.fmod if fmod else maths.remainder)(*broadcast_together(a, b))


@converts("Pow")
def power(node: Node, *operands: Value) -> Value:
    x, exponent = broadcast_together(*operands)
    base = x.cast(F64) if exponent.is_float and not x.is_float else x
    number = _number(exponent) if exponent.rank <= x.rank else None
    return maths.power(base, exponent if number is None else number).cast(x.dtype)


def _number(x: Value) -> float | None:
    array = x.builder.computed(x) if x.size == 1 else None
    return None if array is None else array.item()


@converts("BitShift")
def bit_shift(node: Node, *operands: Value, direction: str) -> Value:
    x, count = broadcast_together(*operands)
    return maths.shift(x, count, is_left=direction == "LEFT")


@converts("IsInf")
def is_infinite(node: Node, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    return (x.eq(-inf) & bool(detect_negative)) | (x.eq(inf) & bool(detect_positive))


@converts("Clip")
def clip(node: Node, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    def simplest(bound: Any) -> Any:
        if not isinstance(bound, Value):
            return bound
        return bound.reshape(()) if (number := _number(bound)) is None else number

    return maths.clamp(x, simplest(min), simplest(max))


@converts("HardSigmoid")
def hard_sigmoid(node: Node, x: Value, *, alpha: float, beta: float) -> Value:
    return maths.clamp(x * alpha + beta, 0, 1)


@converts("LeakyRelu PRelu")
def leaky_relu(node: Node, x: Value, alpha: Operand) -> Value:
    return maths.leaky_relu(x, alpha)


@converts("Gelu com.microsoft.Gelu")
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    refuse_if(approximate not in ("none", "tanh"), f"{approximate=} is unknown")
    return x.apply(itc.GeluOp, tanh=approximate == "tanh")


@converts("Dropout")
def dropout(
    node: Node, x: Value, ratio: Any = 0.5, training: Value | None = None, *, _seed: int = 0
) -> tuple[Value, Value]:
    is_random = training and ints(training, "mode") != [0] and floats(ratio or 0.5, "ratio") != [0]
    refuse_if(is_random, "it is random in training mode")
    return x, node.builder.constant(1, BOOL if node.opset >= 10 else x.dtype).broadcast(x.shape)


@converts("Cast")
def cast(node: Node, x: Value, *, to: int, _saturate: int = 1, _round_mode: str = "") -> Value:
    return x.cast(dtype_for(to))


@converts("BitCast")
def bit_cast(node: Node, x: Value, *, to: int) -> Value:
    dtype = dtype_for(to)
    if not x.is_float and dtype not in FLOATS and dtype.itemsize == x.dtype.itemsize:
        return x.cast(dtype)
    return x.apply(itc.BitcastOp, dtype)


@converts("CastLike")
def cast_like(
    node: Node, x: Value, other: Value, *, _saturate: int = 1, _round_mode: str = ""
) -> Value:
    return x.cast(other.dtype)
