"""Elementwise functions that the dialect lacks, composed without losing accuracy."""

import math

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value

_ONE_IS_NEGLIGIBLE = 1e9
"""Above this, `x * x + 1` is `x * x` even in float64, and the square may overflow."""


def exp(x: Value) -> Value:
    return x.apply(itc.ExpOp)


def log(x: Value) -> Value:
    return x.apply(itc.LogOp)


def log1p(x: Value) -> Value:
    return x.apply(itc.Log1pOp)


def sqrt(x: Value) -> Value:
    return x.apply(itc.SqrtOp)


def tan(x: Value) -> Value:
    return x.apply(itc.SinOp) / x.apply(itc.CosOp)


def atan(x: Value) -> Value:
    return x.atan2(1)


def asin(x: Value) -> Value:
    return x.atan2(sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x)).atan2(x)


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, also where `exp(x)` alone would overflow."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def cosh(x: Value) -> Value:
    return _half_exp(x) + _half_exp(-x)


def sinh(x: Value) -> Value:
    near_zero = (x.apply(itc.Expm1Op) - (-x).apply(itc.Expm1Op)) * 0.5
    return near_zero.where(abs(x) < 1, _half_exp(x) - _half_exp(-x))


def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    magnitude = moderate.where(size < _ONE_IS_NEGLIGIBLE, log(size) + math.log(2))
    return (-magnitude).where(x < 0, magnitude)


def acosh(x: Value) -> Value:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return moderate.where(x < _ONE_IS_NEGLIGIBLE, log(x) + math.log(2))


def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Where division toward zero, which left `rest`, landed above the floor."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def floor_divide(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    if not a.is_float:
        return a / b - _overshoots(rest, b)
    # floor(a / b) is wrong where the quotient rounds up to a whole number, as 1 // 0.1 does.
    nearly_whole = (a - rest) / b - _overshoots(rest, b)
    return nearly_whole.apply(itc.RoundOp).where(b.ne(0), a / b)


def remainder(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    return (rest + b).where(_overshoots(rest, b), rest)


def power(x: Value, exponent: Operand) -> Value:
    if not x.is_float:
        return _integer_power(x, exponent)
    # PyTorch takes the same short cuts, which also decide the results at zero and infinity.
    match exponent:
        case 1 | 2 | 3:
            return _integer_power(x, int(exponent))  # pyright: ignore[reportArgumentType]
        case -1 | -2:
            return 1 / _integer_power(x, -int(exponent))  # pyright: ignore[reportArgumentType]
        case 0.5 | -0.5:
            return x.apply(itc.SqrtOp if exponent == 0.5 else itc.RsqrtOp)
    return x.pow(exponent)


def _integer_power(x: Value, exponent: Operand) -> Value:
    """Square and multiply."""
    if isinstance(exponent, Value):
        return _power_by_tensor(x, x.like(exponent))
    refuse_if(exponent < 0, "an integer has no negative power")
    result = x if exponent else x.like(1).broadcast(x.shape)
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _power_by_tensor(x: Value, exponent: Value) -> Value:
    result, square = x.like(1), x
    for bit in range(8 * x.dtype.itemsize):
        result = (result * square).where((exponent & (1 << bit)).ne(0), result)
        square = square * square
    return result.where((exponent >= 0) | abs(x).eq(1), 0)


def shift(x: Value, count: Value, is_left: bool) -> Value:
    count, bits = count.cast(I64), 8 * x.dtype.itemsize
    # Shifting a signed value right by all but one bit already leaves only its sign.
    limit = bits if is_left or x.dtype.kind == "u" else bits - 1
    in_range = (count >= 0) & (count < limit)
    factor = x.like(np.uint64(1) << np.arange(limit, dtype=np.uint64)).gather(
        count.where(in_range, 0), 0
    )
    if is_left:
        return (x * factor).where(in_range, 0)
    return floor_divide(x, factor).where(in_range, -x.like(x < 0))


def sign(x: Value) -> Value:
    return x.like(x > 0) if x.dtype.kind in "bu" else x.like(x > 0) - (x < 0)


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    bounds = [bound for bound in (low, high) if bound is not None]
    if x.is_float and all(isinstance(b, int | float) and abs(b) < 1e38 for b in bounds):
        return x.apply(itc.ClampOp, low, high)
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def hardswish(x: Value) -> Value:
    return x * (clamp(x + 3, 0, 6) / 6)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return x.where(x > 0, x * slope)
