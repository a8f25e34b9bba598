"""Complex tensors as pairs of real ones, and the discrete Fourier transform as matrix products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import NeedsFixedSize, is_fixed, symbols_in

_LONGEST_DIRECT = 512
"""A longer transform is split into two of about the square root of its length."""
_LONGEST_PRIME = 4096


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def map(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def pairs(self) -> Value:
        """Along a new last axis."""
        return concat([part.reshape([*part.shape, 1]) for part in (self.real, self.imag)], -1)

    def times(self, other: Complex, product: Callable[..., Value] = Value.__mul__) -> Complex:
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )


def transform(x: Complex | Value, kept: int | None = None, exact_zeros: bool = True) -> Complex:
    """The first `kept` terms of the forward transform along the last axis.

    Without `exact_zeros`, the imaginary part of a real signal's middle term is rounding noise.
    """
    some = x.real if isinstance(x, Complex) else x
    *outer, length = some.shape
    if not is_fixed(length):
        raise NeedsFixedSize(symbols_in(length))
    kept = length if kept is None else kept
    rows = next(n for n in range(isqrt(length), 0, -1) if length % n == 0)
    if length <= _LONGEST_DIRECT or rows == 1:
        if length > _LONGEST_PRIME:
            raise UnsupportedError(f"its length has a prime factor over {_LONGEST_PRIME}")
        roots = _constant(some, _roots(length, kept, length).round(15 if exact_zeros else 30))
        return (
            x.times(roots, _product)
            if isinstance(x, Complex)
            else roots.map(lambda r: _product(x, r))
        )
    # Cooley and Tukey: transform the columns, turn each term, and transform the rows.
    columns = length // rows

    def swapped(part: Value) -> Value:
        return part.move_axis(-1, -2)

    def split(part: Value) -> Value:
        return swapped(part.reshape([*outer, rows, columns]))

    turned = transform(x.map(split) if isinstance(x, Complex) else split(x))
    turned = turned.times(_constant(some, _roots(columns, rows, length).round(15)))
    whole = transform(turned.map(swapped))
    return whole.map(lambda part: swapped(part).reshape([*outer, length]).narrow(-1, 0, kept))


def _roots(rows: int, columns: int, length: int) -> Array:
    return np.exp(-2j * np.pi / length * (np.outer(range(rows), range(columns)) % length))


def _constant(like: Value, array: Array) -> Complex:
    return Complex(like.like(np.real(array)), like.like(np.imag(array)))


def _product(x: Value, matrix: Value) -> Value:
    return x.with_rank(2).apply(itc.MatmulOp, matrix).reshape([*x.shape[:-1], matrix.shape[1]])
