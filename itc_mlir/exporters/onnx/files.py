"""The formats "onnx" and "aimet" of `itc.export`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import external_data_helper, helper, numpy_helper
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.types import Array
from itc_mlir.exporters.encodings import writing
from itc_mlir.exporters.onnx.conversion import convert
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike, has_suffix, replacing
from itc_mlir.transforms.handover.graph import Graph

DEFAULT_OPSET = 21
"""The first with 4-bit and 16-bit integers."""
OPSETS = range(17, 24)

_MOST_INLINE_BYTES = 2**31 - 1
_SMALL_BYTES = 1024
"""Shapes and axes stay in the graph, where tools look for them."""
_TENSOR_HEADER_BYTES = 512
_PAGE = 4096


def export_onnx(module: ModuleOp, path: PathLike, opset: int = DEFAULT_OPSET) -> None:
    _write(Graph(module), Path(path), opset, quantized=True)


def export_aimet(
    module: ModuleOp,
    path: PathLike,
    opset: int = DEFAULT_OPSET,
    version: str = writing.DEFAULT_VERSION,
) -> None:
    """`path` names either of the two files."""
    writing.require_version(version)
    graph, path, by_layer = Graph(module), Path(path), version == writing.BY_LAYER
    if not graph.encodings:
        raise InputError("the module has no encodings to write\nhint: quantize it first")
    text = writing.encodings_text(graph.by_port() if by_layer else graph.by_name(), version)
    if has_suffix(path, ".encodings"):
        path, encodings = path.with_suffix(".onnx"), path
    else:
        encodings = path.parent / f"{path.stem}{'_torch' * by_layer}.encodings"
    with replacing(encodings) as temporary:
        temporary.write_text(text, encoding="utf-8")
        _write(graph, path, opset, quantized=False)


def _write(graph: Graph, path: Path, opset: int, quantized: bool) -> None:
    if type(opset) is not int or opset not in OPSETS:
        raise InputError(f"the opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}")
    proto, arrays = convert(graph, opset, quantized)
    imports = [helper.make_opsetid("", opset)]
    # The library's default is its newest IR version, which older tools refuse.
    version = helper.find_min_ir_version_for(imports)
    model = helper.make_model(proto, opset_imports=imports, ir_version=version, producer_name="itc")
    large = {name: array for name, array in arrays.items() if array.nbytes > _SMALL_BYTES}
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in large
    )
    _check_types(model, large)
    size = model.ByteSize() + sum(array.nbytes + _TENSOR_HEADER_BYTES for array in large.values())
    with ExitStack() as stack:
        temporary, data, name = stack.enter_context(replacing(path)), None, f"{path.name}.data"
        if size > _MOST_INLINE_BYTES:
            data = stack.enter_context(
                stack.enter_context(replacing(path.parent / name)).open("wb")
            )
        for key, array in large.items():
            tensor = numpy_helper.from_array(array, key)
            model.graph.initializer.append(_moved_out(tensor, data, name) if data else tensor)
        temporary.write_bytes(model.SerializeToString())


def _moved_out(tensor: onnx.TensorProto, data: BinaryIO, location: str) -> onnx.TensorProto:
    """Each tensor starts a page, so that a runtime can map it."""
    data.write(bytes(-data.tell() % _PAGE))
    offset = data.tell()
    external_data_helper.set_external_data(tensor, location, offset, data.write(tensor.raw_data))
    tensor.ClearField("raw_data")
    return tensor


def _check_types(model: onnx.ModelProto, large: Mapping[str, Array]) -> None:
    """Not every node takes every element type. The weights stand in as inputs, to save a copy."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(one.dtype), one.shape)
        for name, one in large.items()
    )
    try:
        onnx.shape_inference.infer_shapes(probe, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise UnsupportedError(f"ONNX cannot express this model: {error}".strip()) from error
