"""The small language that kernel generators are written in: views, vectors, loops and variables."""

from itc_mlir.lowering.kernels.builder.control import Span, Variable
from itc_mlir.lowering.kernels.builder.index import Position
from itc_mlir.lowering.kernels.builder.memory import KernelBuilder
from itc_mlir.lowering.kernels.builder.vectors import lanes_of
from itc_mlir.lowering.kernels.builder.view import Buffer, View

__all__ = ["Buffer", "KernelBuilder", "Position", "Span", "Variable", "View", "lanes_of"]
