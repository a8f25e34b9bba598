"""Functions that the dialect lacks, composed from those that it has without losing accuracy."""

import math
from collections.abc import Callable

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64
from itc_mlir.frontend.converters.registry import Call, converts
from itc_mlir.graph.values import Operand, Value

Function = Callable[[Value], Value]

_ONE_IS_NEGLIGIBLE = 1e9
"""Above this, `x * x + 1` is `x * x` even in float64, and the square may overflow."""


def unary(name: str) -> Callable[[Function], Function]:
    """Register a function of one float tensor."""

    def register(function: Function) -> Function:
        converts(name)(lambda call, x: call.promote(function(call.promote(x))))
        return function

    return register


def exp(x: Value) -> Value:
    return x.apply(itc.ExpOp)


def log(x: Value) -> Value:
    return x.apply(itc.LogOp)


def log1p(x: Value) -> Value:
    return x.apply(itc.Log1pOp)


def sqrt(x: Value) -> Value:
    return x.apply(itc.SqrtOp)


@unary("tan")
def tan(x: Value) -> Value:
    return x.apply(itc.SinOp) / x.apply(itc.CosOp)


@unary("atan")
def atan(x: Value) -> Value:
    return x.atan2(1)


@unary("asin")
def asin(x: Value) -> Value:
    return x.atan2(sqrt((1 - x) * (1 + x)))


@unary("acos")
def acos(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x)).atan2(x)


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, also where `exp(x)` alone would overflow."""
    root = exp(x * 0.5)
    return root * 0.5 * root


@unary("cosh")
def cosh(x: Value) -> Value:
    return _half_exp(x) + _half_exp(-x)


@unary("sinh")
def sinh(x: Value) -> Value:
    near_zero = (x.apply(itc.Expm1Op) - (-x).apply(itc.Expm1Op)) * 0.5
    return near_zero.where(abs(x) < 1, _half_exp(x) - _half_exp(-x))


@unary("asinh")
def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    magnitude = moderate.where(size < _ONE_IS_NEGLIGIBLE, log(size) + math.log(2))
    return (-magnitude).where(x < 0, magnitude)


@unary("acosh")
def acosh(x: Value) -> Value:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return moderate.where(x < _ONE_IS_NEGLIGIBLE, log(x) + math.log(2))


@unary("atanh")
def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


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
