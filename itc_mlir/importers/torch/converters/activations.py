"""Activation functions and dropout."""

from typing import Any

from itc_mlir.dialects import itc
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts

TRAINING = "it is random in training mode: call model.eval() before exporting"


@converts("gelu")
def gelu(call: Call, x: Value, *, approximate: str) -> Value:
    refuse_if(approximate not in ("none", "tanh"), f"approximate={approximate!r} is unknown")
    return x.apply(itc.GeluOp, tanh=approximate == "tanh")


@converts("clamp clamp.Tensor clip clip.Tensor hardtanh")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    return maths.clamp(call.promote(x), low, high)


@converts("clamp_min clamp_min.Tensor")
def clamp_min(call: Call, x: Value, low: Operand) -> Value:
    return clamp(call, x, low, None)


@converts("clamp_max clamp_max.Tensor")
def clamp_max(call: Call, x: Value, high: Operand) -> Value:
    return clamp(call, x, None, high)


@converts("relu6")
def relu6(call: Call, x: Value) -> Value:
    return clamp(call, x, 0, 6)


@converts("hardsigmoid")
def hardsigmoid(call: Call, x: Value) -> Value:
    return relu6(call, x + 3) / 6


@converts("hardswish")
def hardswish(call: Call, x: Value) -> Value:
    return maths.hardswish(x)


@converts("leaky_relu")
def leaky_relu(call: Call, x: Value, slope: float) -> Value:
    return maths.leaky_relu(x, slope)


@converts("rrelu")
def rrelu(call: Call, x: Value, lower: float, upper: float, training: bool, _: Any) -> Value:
    refuse_if(training, TRAINING)
    return leaky_relu(call, x, (lower + upper) / 2)


@converts("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(call: Call, x: Value, probability: float, training: bool) -> Value:
    refuse_if(training and probability, TRAINING)
    return x


@converts("native_dropout")
def native_dropout(call: Call, x: Value, probability: float, training: bool | None) -> Any:
    return dropout(call, x, probability, training is not False), None


@converts("softmax.int _softmax")
def softmax(call: Call, x: Value, dim: int, _dtype: Any) -> Value:
    return call.promote(x).with_rank(1).apply(itc.SoftmaxOp, x.axis(dim)).reshape(call.shape)


@converts("_safe_softmax")
def safe_softmax(call: Call, x: Value, dim: int, dtype: Any) -> Value:
    sees_a_key = x.ne(float("-inf")).reduce("max", [dim])
    return softmax(call, x, dim, dtype).where(sees_a_key, 0)
