"""`f32` functions as short vector code, since LLVM would call libm once for each lane.

The coefficients are minimax fits of the relative error, lowest power first. Each function is within
a few units in the last place, and gives NaN for NaN.
"""

from collections.abc import Sequence
from math import factorial, log

from itc_mlir.dialects.types import F32, I32
from itc_mlir.lowering.scalar import Element

_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979307, 0.00829031483)
_EXPM1 = tuple(1 / factorial(power) for power in range(2, 8))
_ERF = (
    (1.12837911, 0.189667523, 0.0526681766, 0.00373837654, 0.000285062997, 2.06646951e-06),
    (1.0, 0.501421273, 0.113819249, 0.0149143385, 0.00115738378, 3.82700237e-05),
)
_TANH = (
    (1.0, 0.133810267, 0.0034955896, 2.06091063e-05, 1.33546916e-08),
    (1.0, 0.467143416, 0.0258769877, 0.000328563736, 7.77657135e-07),
)
_LOG2_E = 1.44269504
_LN2_EXCESS = float(F32.type(log(2))) - log(2)
_ROUNDER = 1.5 * 2**23
"""Adding this rounds to a whole number, and leaves that number in the low bits."""
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


def exp(x: Element) -> Element:
    fraction, biased = _split_exp(x.builder.clamp(x, -105.0, 89.0), is_exact_far_out=True)
    # Two half-size powers reach subnormal results and infinity, which one exponent field cannot.
    total = biased + _EXPONENT_BIAS
    half = total >> 1
    return fraction * _power_of_two(half) * _power_of_two(total - half)


def exp_of_nonpositive(x: Element) -> Element:
    """A shorter `exp` for softmax: zero below about 1e-38."""
    fraction, biased = _split_exp(x.builder.maximum(x, -88.0))
    return fraction * _power_of_two(biased)


def sigmoid_divisor(x: Element) -> Element:
    """`1 + exp(-x)`. Beside 1, subnormal numbers do not count, so one power of two is enough."""
    fraction, biased = _split_exp(-x.builder.clamp(x, -89.0, 87.0), lowered=1)
    return x.builder.fma(fraction, _power_of_two(biased), 1.0)


def expm1(x: Element) -> Element:
    """From half of `2**n`, since the whole may overflow where the result does not."""
    rest, biased = _reduced(x.builder.clamp(x, -20.0, 89.0), lowered=1, is_exact_far_out=True)
    half, small = _power_of_two(biased), x.builder.fma(rest * rest, polynomial(rest, _EXPM1), rest)
    result = x.builder.fma(half, small, half - 0.5) * 2
    return x.builder.select(x * x < 1e-20, x, result)


def erf(x: Element) -> Element:
    return _saturating_odd(x, *_ERF, reach=4.2)


def tanh(x: Element) -> Element:
    return _saturating_odd(x, *_TANH, reach=10.0)


def _split_exp(
    x: Element, lowered: int = 0, is_exact_far_out: bool = False
) -> tuple[Element, Element]:
    """`exp(x)` as a factor near `2**lowered`, and an integer that ends in a biased exponent."""
    rest, biased = _reduced(x, lowered, is_exact_far_out)
    return polynomial(rest, [term * 2**lowered for term in _EXP]), biased


def _reduced(x: Element, lowered: int, is_exact_far_out: bool) -> tuple[Element, Element]:
    """What is left of `x` after the nearest multiple of ln 2, and that multiple as an exponent."""
    b, offset = x.builder, _ROUNDER + _EXPONENT_BIAS - lowered
    rounded = b.fma(x, _LOG2_E, offset)
    power = rounded - offset
    # As an `f32`, ln 2 is off by 2e-9, which counts only far from 0.
    rest = b.fma(power, -log(2), x)
    rest = b.fma(power, _LN2_EXCESS, rest) if is_exact_far_out else rest
    return rest, rounded.read_as(I32)


def _power_of_two(biased: Element) -> Element:
    return (biased << _MANTISSA_BITS).read_as(F32)


def _saturating_odd(
    x: Element, numerator: Sequence[float], denominator: Sequence[float], reach: float
) -> Element:
    """A rational fit that has just passed 1 at `reach`, so that it saturates exactly."""
    x = x.builder.clamp(x, -reach, reach)
    square = x * x
    ratio = x * polynomial(square, numerator) / polynomial(square, denominator)
    return x.builder.clamp(ratio, -1.0, 1.0)


def polynomial(x: Element, coefficients: Sequence[float]) -> Element:
    total = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total
