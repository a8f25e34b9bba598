"""What each elementwise op computes for one element."""

import math as constants
from collections.abc import Callable, Sequence
from functools import singledispatch

from xdsl.dialects import math
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, F32, FLOATS, I64, SIGNED, DType, dtype_of
from itc_mlir.dialects.types import integer_range as range_of
from itc_mlir.lowering.scalar.builder import Element, Number, OpClass, ScalarBuilder
from itc_mlir.support.errors import UnsupportedError

_OPERATORS: dict[OpClass, str] = {
    itc.AddOp: "+",
    itc.SubOp: "-",
    itc.MulOp: "*",
    itc.MaximumOp: "max",
    itc.MinimumOp: "min",
    itc.AndOp: "&",
    itc.OrOp: "|",
    itc.XorOp: "^",
}
MATH_OPS: dict[OpClass, OpClass] = {
    itc.PowOp: math.PowFOp,
    itc.Atan2Op: math.Atan2Op,
    itc.FloorOp: math.FloorOp,
    itc.CeilOp: math.CeilOp,
    itc.RoundOp: math.RoundEvenOp,
    itc.TruncOp: math.TruncOp,
    itc.SqrtOp: math.SqrtOp,
    itc.ExpOp: math.ExpOp,
    itc.Expm1Op: math.ExpM1Op,
    itc.LogOp: math.LogOp,
    itc.Log1pOp: math.Log1pOp,
    itc.SinOp: math.SinOp,
    itc.CosOp: math.CosOp,
    itc.TanhOp: math.TanhOp,
    itc.ErfOp: math.ErfOp,
}
_FORMULAS: dict[OpClass, Callable[..., Element]] = {
    itc.NegOp: lambda x: -x,
    itc.RsqrtOp: lambda x: 1 / x.apply(math.SqrtOp),
    itc.SigmoidOp: lambda x: 1 / x.builder.sigmoid_divisor(x),
    itc.SiluOp: lambda x: x / x.builder.sigmoid_divisor(x),
    itc.ReluOp: lambda x: x.builder.maximum(x, 0),
    itc.WhereOp: lambda condition, a, b: condition.builder.select(condition, a, b),
    itc.QuantizeOp: lambda x, scale, zero: x.builder.round_to_grid(x / scale, zero),
    itc.DequantizeOp: lambda q, scale, zero: (q.to(F32) - zero.to(F32)) * scale,
}
_COMBINING_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min"}


def apply_elementwise(b: ScalarBuilder, op: Operation, operands: Sequence[Element]) -> Element:
    """One element of `op`'s result, from the matching element of each operand."""
    kind = type(op)
    if kind in _OPERATORS:
        return b.binary(_OPERATORS[kind], *operands)
    if kind in MATH_OPS:
        return operands[0].apply(MATH_OPS[kind], *operands[1:])
    if kind in _FORMULAS:
        return _FORMULAS[kind](*operands)
    return scalar_definition(op, b, *operands)


def combine(b: ScalarBuilder, kind: str, accumulated: Element, x: Element) -> Element:
    """One step of a `sum`, `prod`, `max` or `min`."""
    return b.binary(_COMBINING_OPERATORS[kind], accumulated, x)


def identity_of(kind: str, dtype: DType) -> Number:
    """What a `sum`, `prod`, `max` or `min` starts from."""
    if dtype in FLOATS:
        lowest, highest = -constants.inf, constants.inf
    else:
        lowest, highest = (0, 1) if dtype == BOOL else range_of(dtype)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]


def checked_index(
    b: ScalarBuilder, op: Operation, index: Element, bound: int, wrap: bool = False
) -> Element:
    """Fail unless `index` is within `bound`. The `i64` result is safe to use even then."""
    index = index.to(I64)
    if wrap:
        index = b.select(index < 0, index + bound, index)
    valid = (index >= 0) & (index < bound)
    b.require(valid, f"{describe(op)}: an index is out of range for an axis of size {bound}")
    return b.select(valid, index, 0)


@singledispatch
def scalar_definition(op: Operation, b: ScalarBuilder, *operands: Element) -> Element:
    raise UnsupportedError(f"{describe(op)} has no scalar definition")


@scalar_definition.register
def _abs(op: itc.AbsOp, b: ScalarBuilder, x: Element) -> Element:
    return x.apply(math.AbsFOp) if x.dtype in FLOATS else b.select(x < 0, -x, x)


@scalar_definition.register
def _divide(op: itc.DivOp, b: ScalarBuilder, x: Element, y: Element) -> Element:
    if x.dtype in FLOATS:
        return x / y
    quotient = x / _safe_divisor(b, op, y)
    return b.select(b.compare("eq", y, -1), -x, quotient) if x.dtype in SIGNED else quotient


@scalar_definition.register
def _remainder(op: itc.RemOp, b: ScalarBuilder, x: Element, y: Element) -> Element:
    return x % (y if x.dtype in FLOATS else _safe_divisor(b, op, y))


def _safe_divisor(b: ScalarBuilder, op: Operation, y: Element) -> Element:
    """A divisor that cannot trap, as zero does, and as -1 does under the lowest integer."""
    usable = b.compare("ne", y, 0)
    b.require(usable, f"{describe(op)}: integer division by zero")
    if y.dtype in SIGNED:
        usable &= b.compare("ne", y, -1)
    return b.select(usable, y, 1)


@scalar_definition.register
def _mish(op: itc.MishOp, b: ScalarBuilder, x: Element) -> Element:
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and rounds to 1 beyond x = 20.
    e = b.minimum(x, 20).apply(math.ExpOp)
    n = e * (e + 2)
    return x * (n / (n + 2))


@scalar_definition.register
def _gelu(op: itc.GeluOp, b: ScalarBuilder, x: Element) -> Element:
    if op.tanh is None:
        odd_part = (x * constants.sqrt(0.5)).apply(math.ErfOp)
    else:
        gain = constants.sqrt(2 / constants.pi)
        odd_part = (x * (x * x * (0.044715 * gain) + gain)).apply(math.TanhOp)
    return x * (odd_part * 0.5 + 0.5)


@scalar_definition.register
def _clamp(op: itc.ClampOp, b: ScalarBuilder, x: Element) -> Element:
    if op.low is not None:
        x = b.maximum(x, op.low.value.data)
    return x if op.high is None else b.minimum(x, op.high.value.data)


@scalar_definition.register
def _compare(op: itc.CompareOp, b: ScalarBuilder, x: Element, y: Element) -> Element:
    return b.compare(op.predicate.data, x, y)


@scalar_definition.register
def _bitcast(op: itc.BitcastOp, b: ScalarBuilder, x: Element) -> Element:
    return x.read_as(dtype_of(op.result))


@scalar_definition.register
def _cast(op: itc.CastOp, b: ScalarBuilder, x: Element) -> Element:
    return x.to(dtype_of(op.result))


@scalar_definition.register
def _check_index(op: itc.CheckIndexOp, b: ScalarBuilder, index: Element) -> Element:
    return checked_index(b, op, index, op.extent, op.wrap is not None).to(index.dtype)


def recurrent_cell(
    cell: str, from_input: Sequence[Element], from_hidden: Sequence[Element], carried: Element
) -> list[Element]:
    """The hidden state before any projection, and then an LSTM's memory, from each gate's sums.

    `carried` is an LSTM's memory so far, or else the hidden state.
    """
    sums = [a + b for a, b in zip(from_hidden, from_input, strict=True)]
    sigmoid = _FORMULAS[itc.SigmoidOp]
    if cell == "lstm":
        memory = sigmoid(sums[1]) * carried + sigmoid(sums[0]) * sums[2].apply(math.TanhOp)
        return [sigmoid(sums[3]) * memory.apply(math.TanhOp), memory]
    if cell == "gru":
        candidate = (from_input[2] + sigmoid(sums[0]) * from_hidden[2]).apply(math.TanhOp)
        return [(carried - candidate) * sigmoid(sums[1]) + candidate]
    return [sums[0].apply(math.TanhOp) if cell == "rnn_tanh" else _FORMULAS[itc.ReluOp](sums[0])]
