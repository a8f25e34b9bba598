"""How a dense layer is cut into register tiles and tasks. What it computes is in `dense.py`."""

from dataclasses import dataclass
from enum import Enum, auto

from itc_mlir.dialects.types import Shape
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.layer import Geometry
from itc_mlir.support.sizes import Dim, least
from itc_mlir.support.targets import Target


class Pixels(Enum):
    """Which pixels make a register tile."""

    RECTANGLE = auto()
    ROW = auto()
    """Neighbours in one row, where the width varies. The row ends in smaller tiles."""
    RUN = auto()
    """Neighbours in reading order, where rows are too short for that. Each has its own address."""


@dataclass(frozen=True)
class Problem:
    """A dense layer as the cost model sees it, with typical values for dynamic sizes."""

    geometry: Geometry
    groups: int
    steps: int
    """In each sum."""
    column_bytes: int
    """The weights of one vector of output channels."""
    element_bytes: int
    planes: int = 1
    spare_registers: int = 0
    cost: float = 1
    """The time of a multiply-add, over that of one instruction."""
    pixels: Pixels = Pixels.RECTANGLE
    varies: tuple[bool, bool] = (False, False)
    """Whether the height and the width are dynamic."""
    rereads_weights: bool = False

    def vectors(self, target: Target) -> int:
        """The number of vectors of output channels in each group."""
        return ceil_div(self.geometry.output[3] // self.groups, target.lanes)

    def weight_bytes(self, target: Target) -> int:
        return self.groups * self.vectors(target) * self.column_bytes

    def input_bytes(self, output_rows: int) -> int:
        geometry = self.geometry
        return (
            geometry.input_rows(output_rows)
            * geometry.padded_width
            * geometry.input[3]
            * self.element_bytes
        )


@dataclass(frozen=True)
class Tiling:
    """A register tile, and a grid of tasks: bands of rows by parts of the output channels."""

    height: int
    width: int
    vectors: int
    bands: int = 1
    parts: int = 1
    parts_outermost: bool = False
    """Whether a thread's tasks share their weights, and not their pixels."""

    def band_rows(self, height: Dim) -> Dim:
        """The number of rows in the tallest band."""
        return least(height, ceil_div(ceil_div(height, self.height), self.bands) * self.height)

    def tiles_in_band(self, output: Shape, pixels: Pixels) -> Dim:
        rows, width = self.band_rows(output[1]), output[2]
        if pixels is Pixels.RUN:
            return ceil_div(rows * width, self.width)
        return ceil_div(rows, self.height) * ceil_div(width, self.width)
