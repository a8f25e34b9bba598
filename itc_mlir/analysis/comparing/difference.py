"""How far one tensor is from another, summed over any number of samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F64, FLOATS, Array
from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.statistics import is_mask


def signal_and_error(expected: Array, got: Array) -> tuple[Array, Array]:
    """Return the signal and the error.

    Mask values and NaNs that both arrays share count as zero, since they would dominate the rest.
    """
    signal, other = (np.atleast_1d(array).astype(F64, order="C") for array in (expected, got))
    with np.errstate(all="ignore"):
        error = other - signal
        if is_mask(np.array([signal.min(initial=0), signal.max(initial=0), error.sum()])).any():
            agreed = is_mask(signal) & is_mask(other) & (signal < 0) & (other < 0)
            agreed |= (np.isinf(signal) & (signal == other)) | (np.isnan(signal) & np.isnan(other))
            signal[agreed | ~np.isfinite(signal)] = error[agreed] = 0
            error[np.isnan(error)] = np.inf
    return signal, error


def power(array: Array) -> float:
    return float(np.vdot(array, array))


@dataclass
class Difference:
    signal: float = 0.0
    noise: float = 0.0
    overlap: float = 0.0
    """The dot product of the signal and the error."""
    largest: float = 0.0
    has_wrong_integers: bool = False

    def add(self, expected: Array, got: Array) -> "Difference":
        self.has_wrong_integers |= expected.dtype not in FLOATS and bool((expected != got).any())
        signal, error = signal_and_error(expected, got)
        self.signal += power(signal)
        self.noise += power(error)
        self.overlap += float(np.vdot(signal, error))
        self.largest = max(self.largest, float(error.max(initial=0)), -float(error.min(initial=0)))
        return self

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float:
        squared_lengths = self.signal * (self.signal + 2 * self.overlap + self.noise)
        if not 0 < squared_lengths < math.inf:
            return float(self.noise == 0)
        return (self.signal + self.overlap) / math.sqrt(squared_lengths)


class OutputDifference:
    """A `Difference` for each of a model's outputs."""

    def __init__(self) -> None:
        self.parts = list[Difference]()

    def add(self, expected: Sequence[Array], got: Sequence[Array]) -> "OutputDifference":
        self.parts = self.parts or [Difference() for _ in expected]
        for part, one, other in zip(self.parts, expected, got, strict=True):
            part.add(one, other)
        return self

    @classmethod
    def over(
        cls, expected: Iterable[Sequence[Array]], got: Iterable[Sequence[Array]]
    ) -> "OutputDifference":
        difference = cls()
        for pair in zip(expected, got, strict=True):
            difference.add(*pair)
        return difference

    @property
    def sqnr(self) -> float:
        return min((part.sqnr for part in self.parts), default=math.inf)

    @property
    def largest(self) -> float:
        return max((part.largest for part in self.parts), default=0.0)
