"""ONNX files as `itc` modules. Nothing here imports torch."""

from itc_mlir.support.optional import require_package

require_package("onnx")
