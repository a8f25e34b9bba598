"""A module as an ONNX file."""

from itc_mlir.support.optional import require_package

require_package("onnx")
