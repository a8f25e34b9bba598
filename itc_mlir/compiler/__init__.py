"""The whole way from a model to something that runs. torch is imported only for PyTorch models."""

from itc_mlir.compiler.compilation import compile
from itc_mlir.compiler.exporting import export
from itc_mlir.compiler.model import CompiledModel

__all__ = ["CompiledModel", "compile", "export"]
