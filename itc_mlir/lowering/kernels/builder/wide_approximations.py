"""Functions that are computed in `f64` vectors, so that an `f32` result is rounded only once.

Models take the floor of a logarithm to pick a bucket, and there the last place decides.
"""

from math import factorial, inf, nan, pi, tan

from xdsl.dialects import math

from itc_mlir.dialects.types import F32, F64, I64
from itc_mlir.lowering.kernels.builder.approximations import polynomial
from itc_mlir.lowering.scalar import Element

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_EXPONENT_BIAS, _MANTISSA_BITS = 1023, 52
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
_BITS_OF_ROUNDER = 0x4338 << 48
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF158
"""1 / 2π, times 2**256."""
_PIECE_BITS = 29
"""An `f32` times a number of this many bits is exact in `f64`."""


def log(x: Element) -> Element:
    return _log(x.to(F64), terms=6 if x.dtype == F32 else 11).to(x.dtype)


def log1p(x: Element) -> Element:
    wide = x.to(F64)
    tiny = _magnitude(wide) < 2.0**-26
    return x.builder.select(tiny, wide, _log(wide + 1, terms=6)).to(F32)


def exp(x: Element) -> Element:
    """For `f64`. Two half-size powers reach subnormal results and infinity."""
    fraction, biased = _split_exp(x.builder.clamp(x, -746.0, 710.0))
    total = biased + _EXPONENT_BIAS
    half = (total & 0xFFF) >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(total - half)


def sin(x: Element) -> Element:
    return x.builder.select(_magnitude(x) < 2.0**-13, x, _sine_of_turns(_turns(x)))


def cos(x: Element) -> Element:
    return _sine_of_turns(_turns(x) + 0.25)


def atan2(y: Element, x: Element) -> Element:
    b, rise, run = x.builder, _magnitude(y).to(F64), _magnitude(x).to(F64)
    low, high = b.minimum(rise, run), b.maximum(rise, run)
    # Past π/8 the series converges faster around π/4.
    upper = low > high * tan(pi / 8)
    ratio = b.select(upper, low - high, low) / b.select(upper, low + high, high)
    series = polynomial(ratio * ratio, [(-1) ** n / (2 * n + 1) for n in range(11)])
    angle = b.fma(ratio, series, upper.to(F64) * (pi / 4))
    angle = b.select(b.compare("eq", low, inf), pi / 4, b.select(high <= 0, 0.0, angle))
    angle = b.select(rise > run, pi / 2 - angle, angle)
    leftward = b.constant(1, F32).apply(math.CopySignOp, x) < 0
    return b.select(leftward, pi - angle, angle).to(F32).apply(math.CopySignOp, y)


def fmod(x: Element, y: Element) -> Element:
    """Exact: each round takes 50 bits off a quotient that has at most 277."""
    b, rest, step = x.builder, _magnitude(x).to(F64), _magnitude(y).to(F64)
    inverse = 1 / step
    for _ in range(6):
        rest = b.fma(_rounded(rest * inverse), -step, rest)
    rest = b.select(rest < 0, rest + step, rest).to(F32).apply(math.CopySignOp, x)
    return b.select(_magnitude(x) < _magnitude(y), x, rest)


def _log(x: Element, terms: int) -> Element:
    b, subnormal = x.builder, x < 2.0**-1022
    bits = b.select(subnormal, x * 2.0**54, x).read_as(I64)
    # The mantissa is taken between √½ and √2, so that a result near zero is no difference.
    biased = (bits + ((_EXPONENT_BIAS << _MANTISSA_BITS) - _BITS_OF_ROOT_HALF)) >> _MANTISSA_BITS
    excess = (bits - ((biased - _EXPONENT_BIAS) << _MANTISSA_BITS)).read_as(F64) - 1
    power = (biased + _BITS_OF_ROUNDER).read_as(F64) - (_ROUNDER + _EXPONENT_BIAS)
    power = b.select(subnormal, power - 54, power)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    tail = square * polynomial(square, [2 / (2 * n + 3) for n in range(terms)])
    of_mantissa = excess - b.fma(ratio, excess - tail, power * -_LN2_LOW)
    special = b.select(x < 0, nan, b.select(x <= 0, -inf, x))
    return b.select((x > 0) & (x < inf), b.fma(power, _LN2_HIGH, of_mantissa), special)


def _split_exp(x: Element) -> tuple[Element, Element]:
    """`exp(x)` as a factor less one, and an integer that ends in a biased exponent."""
    b, offset = x.builder, _ROUNDER + _EXPONENT_BIAS
    rounded = b.fma(x, 1 / (_LN2_HIGH + _LN2_LOW), offset)
    power = rounded - offset
    rest = b.fma(power, -_LN2_LOW, b.fma(power, -_LN2_HIGH, x))
    series = polynomial(rest, [1 / factorial(n) for n in range(1, 14)])
    return rest * series, rounded.read_as(I64)


def _power_of_two(biased: Element) -> Element:
    return (biased << _MANTISSA_BITS).read_as(F64)


def _turns(x: Element) -> Element:
    """`x / 2π` less whole turns, for any `f32`. Each piece's product is exact."""
    total, wide = x.builder.constant(0, F64), x.to(F64)
    for end in range(_PIECE_BITS, 7 * _PIECE_BITS + 1, _PIECE_BITS):
        product = wide * ((_TURNS_PER_RADIAN >> (256 - end)) % 2**_PIECE_BITS / 2**end)
        total += product - _rounded(product)
    return total


def _sine_of_turns(turns: Element) -> Element:
    turns -= _rounded(turns)
    mirrored = turns.builder.constant(0.5, F64).apply(math.CopySignOp, turns) - turns
    turns = turns.builder.select(_magnitude(turns) > 0.25, mirrored, turns)
    series = [(-1) ** n * (2 * pi) ** (2 * n + 1) / factorial(2 * n + 1) for n in range(8)]
    return (turns * polynomial(turns * turns, series)).to(F32)


def _magnitude(x: Element) -> Element:
    return x.apply(math.AbsFOp)


def _rounded(x: Element) -> Element:
    return x.apply(math.RoundEvenOp)
