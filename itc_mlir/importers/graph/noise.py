"""Random numbers as a hash of a seed and each element's position, so that no state is kept."""

from math import prod, tau

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, I64, U64, Shape
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.values import Value

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FRACTION = 1 << 23


def _mixed(x: Value) -> Value:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x / (1 << shift))) * np.array(factor, U64)
    return x ^ (x / (1 << 31))


def derived_seed(seed: Value, number: Value | int) -> Value:
    """A stream of its own for each number."""
    return _mixed(seed.cast(U64) + (seed.builder.value(number, U64) + 1) * np.array(_GOLDEN))


def _fractions(seed: Value, shape: Shape) -> list[Value]:
    """Two independent tensors, uniform between 0 and 1, and never equal to either."""
    positions = seed.builder.add(itc.ArangeOp, (prod(shape),)).reshape(shape).cast(I64)
    bits = derived_seed(derived_seed(seed, 0), positions)
    fields = ((bits / (1 << at)) & (_FRACTION - 1) for at in (41, 9))
    return [(field.cast(I32).cast(F32) + 0.5) / _FRACTION for field in fields]


def uniform(seed: Value, shape: Shape) -> Value:
    return _fractions(seed, shape)[0]


def normal(seed: Value, shape: Shape) -> Value:
    """By Box and Muller's transform."""
    radial, angular = _fractions(seed, shape)
    return maths.sqrt(maths.log(radial) * -2) * (angular * tau).apply(itc.CosOp)
