"""ONNX files as `itc` modules. Nothing here imports torch."""

from itc_mlir.formats.onnx.importing.entry import import_onnx

__all__ = ["import_onnx"]
