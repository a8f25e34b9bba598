"""Runs compiled models. It needs NumPy and llvmlite, and imports neither torch nor xDSL."""

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.program import TensorSpec

__all__ = ["Executable", "TensorSpec"]
