"""From the values that a tensor takes to a scale and a zero point."""

from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F32, F64, U4, U8, U16, Array

UNSIGNED = {4: U4, 8: U8, 16: U16}

_LEAST_SCALE = 1e-18
"""The product of two scales is still a normal float."""
_CLIPPED_SHARE = 1e-5
_CANDIDATES, _RATIO = 256, 0.025
"""The limits that are tried: how many, and the share by which each is below the last."""


def encoding(
    low: Array | float, high: Array | float, bits: int, symmetric: bool = False
) -> tuple[Array, Array]:
    """The scale and unsigned zero point of a grid that holds the range, and zero exactly."""
    low, high, steps = np.minimum(low, 0.0), np.maximum(high, 0.0), 2**bits - 1
    scale = np.maximum(high, -low) / (steps // 2) if symmetric else (high - low) / steps
    scale = np.maximum(scale, _LEAST_SCALE).astype(F32)
    zero_point = np.full_like(scale, steps // 2 + 1) if symmetric else np.rint(-low / scale)
    return np.asarray(scale), np.asarray(np.clip(zero_point, 0, steps)).astype(UNSIGNED[bits])


@dataclass(frozen=True, eq=False)
class Distribution:
    """The values that a tensor takes."""

    values: Array
    """`[channels, bins]`"""
    counts: Array
    importance: Array
    """For each channel, how much of its squared error reaches the results of its readers."""
    limits: tuple[float, float]
    """Those of a clamp before it. Within them, saturation can do the clamp's work."""


def choose_range(method: str, input: Distribution, bits: int) -> tuple[float, float]:
    if method == "mse":
        return least_error(input, bits)[:2]
    values, counts = input.values[input.counts > 0], input.counts[input.counts > 0]
    if method == "minmax":
        return float(values.min()), float(values.max())
    shares = [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE]
    low, high = np.quantile(values, shares, method="inverted_cdf", weights=counts.astype(F64))
    return float(low), float(high)


def least_error(input: Distribution, bits: int) -> tuple[float, float, float]:
    """The range that best trades clipping against rounding, and its mean squared error."""
    seen = input.counts > 0
    shares = input.counts / input.counts.sum(1, keepdims=True)
    values, weights = input.values[seen], (shares * input.importance[:, None])[seen]
    below, low_errors = _clipping_errors(-values, weights, -input.limits[0])
    above, high_errors = _clipping_errors(values, weights, input.limits[1])
    steps = (below[:, None] + above) / (2**bits - 1)
    errors = steps**2 / 12 * weights[values != 0].sum() + low_errors[:, None] + high_errors
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(below[low]), float(above[high]), float(errors[low, high])


def _clipping_errors(values: Array, weights: Array, limit: float) -> tuple[Array, Array]:
    """Upper limits from the largest value down, and the squared error of clipping at each."""
    positive = values > 0
    if not positive.any() or limit <= 0:
        return np.zeros(1), np.zeros(1)
    values, weights, top = values[positive], weights[positive], min(values.max(), limit)
    passed = np.ceil(np.log(top / values) / _RATIO).clip(0, _CANDIDATES).astype(np.intp)
    mass, first, second = (
        np.bincount(passed, weights * values**power, _CANDIDATES + 1).cumsum()[:-1]
        for power in range(3)
    )
    limits = top * np.exp(-_RATIO * np.arange(_CANDIDATES))
    return limits, second - 2 * limits * first + limits**2 * mass
