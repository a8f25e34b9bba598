"""How a dense layer is cut into register tiles and tasks. What it computes is in `dense.py`."""

from dataclasses import dataclass

from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.layer import Geometry
from itc_mlir.targets import Target


@dataclass(frozen=True)
class Problem:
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

    def vectors(self, target: Target) -> int:
        """In each group."""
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

    def band_rows(self, problem: Problem) -> int:
        """In the tallest band."""
        height = problem.geometry.output[1]
        return min(height, ceil_div(ceil_div(height, self.height), self.bands) * self.height)

    def tiles_in_band(self, problem: Problem) -> int:
        across = ceil_div(problem.geometry.output[2], self.width)
        return ceil_div(self.band_rows(problem), self.height) * across
