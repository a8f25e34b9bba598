"""Runs compiled models. It imports neither torch nor xDSL."""

from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.loading import load
from itc_mlir.runtime.program import TensorSpec

__all__ = ["Executable", "TensorSpec", "load"]
