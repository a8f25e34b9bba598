"""From the values that a tensor takes to a scale and a zero point."""

import numpy as np
from numpy.typing import ArrayLike

from itc_mlir.dialects.types import F32, F64, U4, U8, U16, Array

UNSIGNED = {4: U4, 8: U8, 16: U16}

_LEAST_SCALE = 1e-18
"""The product of two scales is still a normal float."""
_CLIPPED_SHARE = 1e-5
_CANDIDATES = 512


def encoding(
    low: ArrayLike, high: ArrayLike, bits: int, symmetric: bool = False
) -> tuple[Array, Array]:
    """The scale and unsigned zero point of a grid that holds the range, and zero exactly."""
    low, high, steps = np.minimum(low, 0.0), np.maximum(high, 0.0), 2**bits - 1
    scale = np.maximum(high, -low) / (steps // 2) if symmetric else (high - low) / steps
    scale = np.maximum(scale, _LEAST_SCALE).astype(F32)
    zero_point = np.full_like(scale, steps // 2 + 1) if symmetric else np.rint(-low / scale)
    return np.asarray(scale), np.asarray(np.clip(zero_point, 0, steps)).astype(UNSIGNED[bits])


def choose_range(
    method: str, values: Array, counts: Array, importance: Array, bits: int
) -> tuple[float, float]:
    """`values` and `counts` are `[channels, bins]`, and `importance` weighs a channel's errors."""
    seen = counts > 0
    if method == "percentile":
        shares = [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE]
        weights = counts[seen].astype(F64)
        low, high = np.quantile(values[seen], shares, method="inverted_cdf", weights=weights)
        return float(low), float(high)
    if method == "mse":
        return _least_error(values[seen], (counts * importance[:, None])[seen], bits)
    return float(values[seen].min()), float(values[seen].max())


def _least_error(values: Array, weights: Array, bits: int) -> tuple[float, float]:
    """Trade the error of clipping each tail against that of rounding everything but zeros."""
    below, low_errors = _clipping_errors(-values, weights)
    above, high_errors = _clipping_errors(values, weights)
    steps = (below[:, None] + above) / (2**bits - 1)
    errors = steps**2 / 12 * weights[values != 0].sum() + low_errors[:, None] + high_errors
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(below[low]), float(above[high])


def _clipping_errors(values: Array, weights: Array) -> tuple[Array, Array]:
    """Upper limits from the largest value down, and the squared error of clipping at each."""
    positive = values > 0
    if not positive.any():
        return np.zeros(1), np.zeros(1)
    values, weights, top = values[positive], weights[positive], values.max()
    below_top = ((1 - values / top) * _CANDIDATES).astype(np.intp).clip(0, _CANDIDATES - 1)
    mass, first, second = (
        np.bincount(below_top + 1, weights * values**power, _CANDIDATES + 1).cumsum()[:-1]
        for power in range(3)
    )
    limits = top * (1 - np.arange(_CANDIDATES) / _CANDIDATES)
    return limits, second - 2 * limits * first + limits**2 * mass
