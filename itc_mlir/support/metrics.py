"""How closely one array follows another."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def sqnr(expected: ArrayLike, got: ArrayLike) -> float:
    """The ratio of signal to error in dB: infinite where the arrays are equal."""
    signal, other = _doubles(expected), _doubles(got)
    return decibels(float(np.square(signal).sum()), float(np.square(signal - other).sum()))


def centred_sqnr(expected: ArrayLike, got: ArrayLike) -> float:
    """SQNR after each row's mean is removed, since a softmax over logits ignores that mean."""
    rows = (np.atleast_1d(_doubles(array)) for array in (expected, got))
    return sqnr(*(row - row.mean(-1, keepdims=True) for row in rows))


def mean_cosine(expected: ArrayLike, got: ArrayLike) -> float:
    """The mean cosine between corresponding rows. A zero row matches only another zero row."""
    left, right = _doubles(expected), _doubles(got)
    lengths = np.linalg.norm(left, axis=-1) * np.linalg.norm(right, axis=-1)
    equal = np.array((left == right).all(-1), np.float64)
    return float(np.divide((left * right).sum(-1), lengths, out=equal, where=lengths != 0).mean())


def decibels(signal_power: float, noise_power: float) -> float:
    if noise_power == 0:
        return float("inf")
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(signal_power / noise_power))


def _doubles(array: ArrayLike) -> NDArray[Any]:
    return np.asarray(array).astype(np.float64, copy=False)
