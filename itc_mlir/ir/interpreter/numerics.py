"""Arithmetic that both stages need, and that NumPy lacks or defines in another way."""

from typing import Any

import numpy as np

from itc_mlir.dialects.types import (
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    U64,
    Array,
    DType,
    storage_dtype,
)


def erf(x: Array) -> Array:
    from scipy import special  # Importing SciPy takes longer than all of `itc-opt`'s start.

    return special.erf(x)


def divide_toward_zero(lhs: Array, rhs: Array) -> Array:
    return (lhs - np.fmod(lhs, rhs)) // rhs


def convert(x: Array, dtype: DType) -> Array:
    """Cast as C does. A float that is too big for a narrow integer wraps, as in PyTorch."""
    if x.dtype in FLOATS and dtype in INTEGERS and dtype not in (I32, U64):
        x = x.astype(I64)
    return x.astype(storage_dtype(x.dtype), copy=False).astype(dtype, copy=False)


def exact_product_dtype(lhs: Array, rhs: Array, terms: int) -> DType:
    """The fastest dtype that sums `terms` products of these integers exactly, or else wraps.

    BLAS takes only floats, and those hold every whole number up to their precision.
    """
    bound = _magnitude(lhs) * _magnitude(rhs) * terms
    return F32 if bound <= 2**24 else F64 if bound <= 2**53 else I64


def multiply_matrices(lhs: Array, rhs: Array, dtype: DType) -> Array:
    """`lhs @ rhs` as `dtype`. Sums of integers are exact, and wrap if `dtype` is too narrow."""
    if dtype in FLOATS:
        return lhs @ rhs
    working = exact_product_dtype(lhs, rhs, lhs.shape[-1])
    return (lhs.astype(working) @ rhs.astype(working)).astype(I64).astype(dtype)


def reduce(function: np.ufunc, x: Array, axes: tuple[int, ...], **options: Any) -> Array:
    """Reduce, keeping the axes. Float sums are taken in `f64`, so that long ones stay accurate."""
    working = F64 if function is np.add and x.dtype in FLOATS else x.dtype
    return function.reduce(x, axes, working, keepdims=True, **options).astype(x.dtype)


def _magnitude(x: Array) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))
