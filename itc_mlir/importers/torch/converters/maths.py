"""PyTorch's trigonometric, logarithmic and sign functions."""

import math
from collections.abc import Callable

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.maths import exp, log, log1p, sqrt
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts

Function = Callable[[Value], Value]


def unary(name: str) -> Callable[[Function], Function]:
    """Register a function of one float tensor."""

    def register(function: Function) -> Function:
        converts(name)(lambda call, x: call.promote(function(call.promote(x))))
        return function

    return register


for _name in ("tan", "atan", "asin", "acos", "cosh", "sinh", "asinh", "acosh", "atanh"):
    unary(_name)(getattr(maths, _name))


def _logarithm(x: Value, base: float) -> Value:
    """Exact at powers of the base, since callers often take the floor."""
    estimate = log(x.cast(F64)) / math.log(base)
    whole = estimate.apply(itc.RoundOp)
    return whole.where(abs(estimate - whole) < abs(whole) * 2**-51, estimate)


@unary("log2")
def log2(x: Value) -> Value:
    return _logarithm(x, 2)


@unary("log10")
def log10(x: Value) -> Value:
    return _logarithm(x, 10)


@unary("exp2")
def exp2(x: Value) -> Value:
    """Exact at whole numbers, which float64's spare digits see to in narrower types."""
    return x.builder.constant(2, F64).pow(x) if x.dtype == F64 else exp(x.cast(F64) * math.log(2))


@unary("angle")
def angle(x: Value) -> Value:
    return x.where(x.is_nan(), x.like(x < 0) * math.pi)


@converts("signbit")
def signbit(call: Call, x: Value) -> Value:
    """A NaN counts as positive: the sign of a computed one differs between CPUs anyway."""
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


@converts("copysign.Tensor copysign.Scalar")
def copysign(call: Call, x: Value, sign: Operand) -> Value:
    magnitude = abs(call.promote(x))
    return (-magnitude).where(signbit(call, call.promote(sign)), magnitude)


@converts("hypot")
def hypot(call: Call, a: Value, b: Value) -> Value:
    a, b = abs(call.promote(a)), abs(call.promote(b))
    larger = a.maximum(b)
    ratio = (a.minimum(b) / larger).where(larger > 0, 0)
    return a.like(math.inf).where(a.eq(math.inf) | b.eq(math.inf), larger * sqrt(1 + ratio * ratio))


@converts("logcumsumexp")
def logcumsumexp(call: Call, x: Value, dim: int) -> Value:
    """By doubling, since no one offset keeps every prefix's `exp` in range."""
    extent = x.with_rank(1).shape[dim]
    for step in range(max(extent - 1, 0).bit_length()):
        earlier = x.slice(dim, 0, -(2**step)).pad(dim, 2**step, 0, -math.inf)
        gap = abs(x - earlier).where(x.ne(earlier), 0)
        x = x.maximum(earlier) + log1p(exp(-gap))
    return x
