"""Modules as `.mlir` text, with their weights in a safetensors file beside it."""

from itc_mlir.storage.context import new_context
from itc_mlir.storage.verification import verify

__all__ = ["new_context", "verify"]
