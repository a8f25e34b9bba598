"""A tensor's quantization parameters (its encoding), and the set of them in one file."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from itc_mlir.dialects.types import F32, F64, I64, Array


@dataclass(frozen=True, eq=False)
class Encoding:
    """`x = (q - zero_point) * scale`, where `q` counts from 0 even if it is stored as signed."""

    bits: int
    scale: Array
    """A scalar, one for each channel, or one for each block: flat, or in the tensor's rank."""
    zero_point: Array
    """Shaped like the scale. It is AIMET's offset, negated."""
    symmetric: bool = False
    signed: bool = False
    axis: int | None = None
    """Of the channels or the blocks. Without it, channels lie along axis 0 and blocks along 1."""
    block: int | None = None

    @classmethod
    def of_range(cls, low: float, high: float, bits: int, symmetric: bool = False) -> "Encoding":
        """Compute a range's scale and zero point as AIMET does, so that both tools agree."""
        steps, half = 2**bits - 1, 2 ** (bits - 1)
        low, high, least = min(low, 0), max(high, 0), min(2.0**-23, 0.01 / steps)
        widening = steps * least if (high - low) / steps < least else 0
        if symmetric:
            scale = max((high + widening / 2) / (half - 1), (widening / 2 - low) / half)
            zero_point = half
        else:
            scale = (high + widening - low) / steps
            zero_point = min(round(-low / scale), steps)
        return cls(bits, np.asarray(scale, F32), np.asarray(zero_point, I64), symmetric)

    @property
    def stored_zero_point(self) -> Array:
        """The zero point as ONNX and `itc.quantize` have it."""
        return np.asarray(self.zero_point - self.signed * 2 ** (self.bits - 1))

    @property
    def ends(self) -> tuple[Array, Array]:
        """The lowest and the highest value on the grid."""
        scale = self.scale.astype(F64)
        return -self.zero_point * scale, (2**self.bits - 1 - self.zero_point) * scale


class Port(NamedTuple):
    """An input or an output of a PyTorch module."""

    module: str
    side: str
    position: int = 0

    def __str__(self) -> str:
        return f"{self.side} {self.position} of {self.module or 'the model'}"


@dataclass
class Encodings:
    """A file's encodings. Version 2 does not mark parameters, so all are read as activations."""

    activations: dict[str | Port, Encoding] = field(default_factory=dict)
    parameters: dict[str, Encoding] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The entries that contradict themselves, and how each was read."""
