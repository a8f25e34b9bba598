"""What the kernels over images share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from itc_mlir.dialects.itc import Window
from itc_mlir.dialects.types import DType, Shape
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.scalar.builder import Number

Rows = Callable[[Position], View]
"""Gives one row of an image as `[width, channels]`, wherever that row is kept."""

POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
WORD_PIXELS = 4


@dataclass(frozen=True)
class Geometry:
    """A window over `[batch, height, width, channels]`."""

    input: Shape
    output: Shape
    window: Window

    @property
    def padded_width(self) -> int:
        return (
            self.window.pad_before[1] + self.input[2] + self.window.reach_after(self.input[1:3])[1]
        )

    @property
    def is_padded(self) -> bool:
        return any(self.window.pad_before + self.window.reach_after(self.input[1:3]))

    def of_group(self, groups: int) -> "Geometry":
        input, output = ((*shape[:3], shape[3] // groups) for shape in (self.input, self.output))
        return Geometry(input, output, self.window)

    def input_rows(self, output_rows: int) -> int:
        return (output_rows - 1) * self.window.stride[0] + self.window.span[0]

    def input_row(self, y: Position, tap: Position) -> Position:
        """In padded coordinates, as is `input_column`."""
        return y * self.window.stride[0] + tap * self.window.dilation[0]

    def input_column(self, x: Position, tap: Position) -> Position:
        return x * self.window.stride[1] + tap * self.window.dilation[1]


@dataclass(frozen=True)
class RowLayer(ABC):
    """An op that computes rows of its output from rows of its padded input."""

    kind: str
    geometry: Geometry
    usual: Geometry
    """What to tile for, where sizes vary."""
    dtype: DType
    """The input's."""
    fill: Number
    """What padding holds."""
    epilogue: Expression

    reads_words: ClassVar[bool] = False
    """Whether its input is staged in words of `WORD_PIXELS` bytes of one channel."""

    @property
    def staged_dtype(self) -> DType:
        """What the kernel reads its input as."""
        return self.dtype

    @property
    @abstractmethod
    def multiply_adds(self) -> int: ...

    @abstractmethod
    def can_read(self, image: View) -> bool:
        """Whether the kernel can read an unpadded image where it lies."""

    @abstractmethod
    def pixel_stride(self, lanes: int) -> int:
        """The distance between pixels, for rows that are staged for this layer."""

    @abstractmethod
    def compute_row(
        self, k: KernelBuilder, source: Rows, row: View, n: Position, y: Position
    ) -> None:
        """Write row `y` of image `n` to `row`."""
