"""Every number of a quantized model, apart from its module."""

from dataclasses import dataclass

from itc_mlir.dialects.types import Array
from itc_mlir.transforms.quantization.equalization import Equalization
from itc_mlir.transforms.quantization.weights import Grid


@dataclass(frozen=True, eq=False)
class StaticRange:
    scale: Array
    zero_point: Array
    symmetric: bool = False


@dataclass(frozen=True)
class DynamicRange:
    bits: int
    group: int | None
    """The channels that share a range, or None for all those of a row or a pixel."""
    signed: bool
    per_image: bool = False
    """Whether the pixels of an image share it too."""


@dataclass(frozen=True, eq=False)
class InputPlan:
    """Layers that read one tensor with the same settings share this object."""

    name: str
    equalization: Equalization
    range: StaticRange | DynamicRange


@dataclass(frozen=True, eq=False)
class LayerPlan:
    fingerprint: str
    input: InputPlan
    weight: Array
    """Integers, in the float weight's shape."""
    grid: Grid
    bias: Array | None

    @property
    def input_name(self) -> str:
        return self.input.name


@dataclass(frozen=True)
class Bfloat16Plan:
    """The layer's input and weight are rounded to bfloat16, which takes no further numbers."""

    fingerprint: str
    input_name: str


@dataclass(frozen=True)
class FloatPlan:
    """The recipe asks for integers, but the layer is spared."""

    fingerprint: str
    reason: str


Plan = dict[str, LayerPlan | Bfloat16Plan | FloatPlan]
"""By layer name. The layers that are left out stay in float."""
