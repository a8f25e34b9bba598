"""Modules as `.mlir` text, with their weights in a safetensors file beside it."""

from itc_mlir.ir.storage import notebook  # noqa: F401 (teaches modules to show themselves)
from itc_mlir.ir.storage.context import new_context
from itc_mlir.ir.storage.reading import load, parse
from itc_mlir.ir.storage.verification import verify
from itc_mlir.ir.storage.writing import print_module, save

__all__ = ["load", "new_context", "parse", "print_module", "save", "verify"]
