"""Reads a constant factor, however a model wrote it."""

import math

from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import DivOp, MulOp
from itc_mlir.dialects.types import FLOATS, dtype_of, shape_of
from itc_mlir.transforms.values import either_order, made_by, uniform_value


def split_scale(value: SSAValue) -> tuple[SSAValue, float] | None:
    """`x` and `c`, if the value is `x * c` or `x / (1 / c)` for a finite, nonzero number `c`."""
    op = made_by(value, MulOp) or made_by(value, DivOp)
    if op is None or dtype_of(value) not in FLOATS:
        return None
    for rest, factor in either_order(op)[: 2 if isinstance(op, MulOp) else 1]:
        number = uniform_value(factor)
        if number and math.isfinite(number) and shape_of(rest) == shape_of(value):
            return rest, number if isinstance(op, MulOp) else 1 / number
    return None


def is_close(number: float, exact: float) -> bool:
    """Whether the two differ by no more than a few roundings to `f32`."""
    return math.isclose(number, exact, rel_tol=3e-7)
