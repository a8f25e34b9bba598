"""ONNX import and export. Only this package imports `onnx`, which is an optional dependency."""

from importlib.util import find_spec

from itc_mlir.errors import UnsupportedError

if find_spec("onnx") is None:
    raise UnsupportedError("this format needs the onnx package\nhint: pip install onnx")
