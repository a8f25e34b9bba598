"""Special functions: gamma, zeta, the tails of the error function, and modified Bessel."""

import math
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np
import sympy

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64
from itc_mlir.importers.graph.control import loop
from itc_mlir.importers.graph.maths import exp, log, log1p, sqrt, tan
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.maths import unary
from itc_mlir.importers.torch.converters.registry import Call, converts

_SHIFT = 10
"""From here on, the asymptotic series of gamma and zeta are right to float64."""
_BERNOULLI = {n: float(sympy.bernoulli(n)) for n in range(2, 17, 2)}  # pyright: ignore
_BESSEL_SPLIT = 8


def _exact() -> Any:
    """SciPy's functions, to fit series to. Few models need them, and the import is slow."""
    return import_module("scipy.special")


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The lowest power comes first."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.like(coefficients[-1]))


def _fitted(function: Callable[[Any], Any], t: Value) -> Value:
    """A smooth function on [-1, 1] as its Chebyshev series, with the terms that the dtype needs."""
    terms = np.polynomial.chebyshev.chebinterpolate(function, 40)
    count = np.flatnonzero(abs(terms) > max(np.finfo(t.dtype).eps / 8, 1e-15) * abs(terms[0]))[-1]
    twice, ahead, total = t + t, t.like(0), t.like(terms[count])
    for term in terms[count - 1 : 0 : -1]:
        ahead, total = total, twice * total - ahead + term
    return t * total - ahead + terms[0]


def _turn(x: Value) -> Value:
    """Pi times the distance to the nearest integer."""
    return (x - x.apply(itc.RoundOp)) * math.pi


def _is_pole(x: Value) -> Value:
    return (x <= 0) & x.eq(x.apply(itc.FloorOp))


@unary("lgamma")
def lgamma(x: Value) -> Value:
    x = x.cast(F64)
    positive = (1 - x).where(x < 0, x)
    z = (positive + _SHIFT).where(positive < _SHIFT, positive)
    rising = reduce(Value.__mul__, (positive + n for n in range(_SHIFT))).where(z.ne(positive), 1)
    series = _polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    sine = abs(_turn(x).apply(itc.SinOp))
    ratio = log(rising * (math.pi / sine).where(x < 0, 1))
    stirling = (z - 0.5) * (log(z) - 1) + series + (math.log(2 * math.pi) - 1) / 2
    result = (ratio - stirling).where(x < 0, stirling - ratio)
    return result.where(x.ne(1) & x.ne(2), 0).where(abs(x).ne(math.inf), math.inf)


@unary("digamma")
def digamma(x: Value) -> Value:
    x = x.cast(F64)
    positive = (1 - x).where(x < 0, x)
    inverse = 1 / (positive + _SHIFT)
    series = _polynomial(inverse * inverse, [0, *(b / n for n, b in _BERNOULLI.items())])
    skipped = reduce(Value.__add__, (1 / (positive + n) for n in range(1, _SHIFT)), 1 / positive)
    result = log(positive + _SHIFT) - inverse / 2 - series - skipped
    reflected = (result - math.pi / tan(_turn(x))).where(~_is_pole(x), math.nan)
    return reflected.where(x < 0, result)


@converts("special_zeta special_zeta.self_scalar special_zeta.other_scalar")
def zeta(call: Call, power: Operand, offset: Operand) -> Value:
    s, q = (call.builder.value(x, F64).broadcast(call.shape) for x in (power, offset))
    if s.size == 0:
        return call.promote(s)
    is_undefined = (s < 1) | ((q <= 0) & s.ne(s.apply(itc.FloorOp)))
    start = q.where(~_is_pole(q) & ~is_undefined, 1)
    end, head = loop(
        [start, start.like(0).broadcast(call.shape)],
        lambda at, _: (at < _SHIFT).reduce("max", range(at.rank)),
        lambda at, total: [at + 1, total + at.pow(-s)],
    )
    # The rest of the sum, by the Euler-Maclaurin formula.
    tail, factor = end / (s - 1) + 0.5, s / end
    for n, b in _BERNOULLI.items():
        tail = tail + factor * (b / math.factorial(n))
        factor = factor * (s + (n - 1)) * (s + n) / (end * end)
    last = end.pow(-s)
    total = (head + (tail * last).where(last.ne(0), 0)).where(~is_undefined, math.nan)
    return call.promote(total.where(s.ne(1) & ~(_is_pole(q) & ~(s < 1)), math.inf))


@converts("polygamma")
def polygamma(call: Call, order: int, x: Value) -> Value:
    x = call.promote(x)
    if order == 0:
        return call.promote(digamma(x))
    if order > 1:
        return zeta(call, order + 1, x) * float(-math.factorial(order) * (-1) ** order)
    # PyTorch rounds this angle in the input's dtype, which shows near the poles.
    sine, direct = (x * math.pi).apply(itc.SinOp), zeta(call, 2, (1 - x).where(x < 0.5, x))
    return (math.pi**2 / (sine * sine) - direct).where(x < 0.5, direct)


def _scaled_tail(x: Value) -> Value:
    """`exp(x * x) * erfc(x)`, for an `x` that is not negative."""

    def flattened(t: Any) -> Any:
        at = 3 * (1 + t) / (1 - t)
        return _exact().erfcx(at) * (at + 0.5)

    return _fitted(flattened, 1 - 6 / (x + 3)) / (x + 0.5)


def _bell(x: Value, sign: int) -> Value:
    """`exp(sign * x * x)`. Rounding the square would cost digits, so `x` is split in two."""
    size = abs(x).minimum(64)
    coarse = (size * 32).apply(itc.TruncOp) / 32
    return exp(coarse * coarse * sign) * exp((size - coarse) * (size + coarse) * sign)


@unary("erfc")
def erfc(x: Value) -> Value:
    tail = _scaled_tail(abs(x)) * _bell(x, -1)
    return (2 - tail).where(x < 0, tail).where(x.ne(0), 1)


@unary("special_erfcx")
def erfcx(x: Value) -> Value:
    tail = _scaled_tail(abs(x))
    return (2 * _bell(x, 1) - tail).where(x < 0, tail)


@unary("special_log_ndtr")
def log_ndtr(x: Value) -> Value:
    t = abs(x) * math.sqrt(0.5)
    half = _scaled_tail(t) / 2
    return (log(half) - t * t).where(x < 0, log1p(-half * _bell(t, -1)))


def _inverse_erf(y: Value, logarithm: Value) -> Value:
    """Given also `log(1 - y * y)`, which the caller can find without cancellation."""

    def ratio(w: Any) -> Any:
        size = np.sqrt(-np.expm1(-w))
        return -_exact().ndtri_exp(-w - np.log(2 + 2 * size)) / (size * math.sqrt(2))

    root = sqrt(-logarithm)
    near = _fitted(lambda t: ratio(2 * (t + 1)), logarithm * -0.5 - 1)
    far = _fitted(lambda t: ratio((2 * t + 4) ** 2), root / 2 - 2)
    farthest = _fitted(
        lambda t: ratio((at := 96 / (6.3 * t + 9.7)) ** 2) / at, (96 / root - 9.7) / 6.3
    )
    return y * near.where(root < 2, far.where(root < 6, farthest * root))


@unary("erfinv")
def erfinv(x: Value) -> Value:
    return _inverse_erf(x, log((1 - x) * (1 + x))).where(abs(x).ne(1), x * math.inf)


@unary("special_ndtri")
def ndtri(p: Value) -> Value:
    y = p * 2 - 1
    inner = _inverse_erf(y, log(4 * p * (1 - p))) * math.sqrt(2)
    return inner.where(p.ne(0) & p.ne(1), y * math.inf)


@converts("i0 special_i0e special_i1 special_i1e")
@converts("special_modified_bessel_i0 special_modified_bessel_i1")
def modified_bessel(call: Call, x: Value) -> Value:
    x, order = call.promote(x), int("1" in call.name)
    scaled, size, split = getattr(_exact(), f"i{order}e"), abs(x), _BESSEL_SPLIT

    def inside(t: Any) -> Any:
        return scaled(at := (t + 1) * split / 2) / at**order

    def outside(t: Any) -> Any:
        return scaled(at := 2 * split / (t + 1)) * np.sqrt(at)

    near, far = _fitted(inside, size * (2 / split) - 1), _fitted(outside, 2 * split / size - 1)
    result = (near * size if order else near).where(size <= split, far / sqrt(size))
    result = result if call.name.endswith("e") else result * exp(size)
    return (-result).where(x < 0, result) if order else result
