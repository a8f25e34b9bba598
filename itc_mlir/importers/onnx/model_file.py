"""Reads and checks an ONNX file. The `onnx` package does both."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from itc_mlir.dialects.types import Array
from itc_mlir.support.errors import FormatError, UnsupportedError, summary
from itc_mlir.support.files import PathLike, read_bounded
from itc_mlir.support.limits import MOST_AXES, MOST_ELEMENTS, MOST_INLINED_OPS

OLDEST_OPSET = 7

Functions = dict[tuple[str, str, str], onnx.FunctionProto]
"""By domain, name and overload."""


@dataclass(frozen=True)
class ModelFile:
    graph: onnx.GraphProto
    """Without its initializers."""
    inputs: list[onnx.ValueInfoProto]
    """Those that have no initializer."""
    weights: dict[str, Array]
    opset: int
    functions: Functions
    external_files: list[Path]
    """Those that hold its initializers."""


def read_model(path: PathLike) -> ModelFile:
    data = read_bounded(path, onnx.checker.MAXIMUM_PROTOBUF)
    try:
        return _checked(onnx.load_model_from_string(data), str(Path(path).parent))
    except (
        DecodeError,
        onnx.checker.ValidationError,
        ValueError,
        TypeError,
        KeyError,
        OSError,
    ) as error:
        raise FormatError(f"{path} is not a valid ONNX model: {summary(error)}") from error


def _checked(model: onnx.ModelProto, folder: str) -> ModelFile:
    graph = model.graph
    if graph.sparse_initializer:
        raise UnsupportedError(
            f"the sparse weight {graph.sparse_initializer[0].values.name} is not supported"
        )
    # Reading a tensor clears its reference to its file.
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    weights = {tensor.name: array_of(tensor, folder) for tensor in graph.initializer}
    if len(weights) < len(graph.initializer):
        raise ValueError("two initializers have one name")
    # The checker copies what it is given, and would look for external data in the wrong folder.
    inputs = [one for one in graph.input if one.name not in weights]
    declared = {one.name for one in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if tensor.name not in declared
    )
    graph.ClearField("initializer")
    onnx.load_external_data_for_model(model, folder)
    for output in graph.output:  # The checker wants their shapes, but no runtime does.
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(model)
    functions = {(one.domain, one.name, one.overload): one for one in model.functions}
    if _inlined_size(graph, functions) - len(graph.node) > MOST_INLINED_OPS:
        raise ValueError(f"its functions are past the limit of {MOST_INLINED_OPS:,} nodes")
    opset, newest = opset_of(model.opset_import), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(
            f"the model has opset {opset}, but only {OLDEST_OPSET} to {newest} can be read"
        )
    return ModelFile(graph, inputs, weights, opset, functions, [Path(folder, x) for x in locations])


def array_of(tensor: onnx.TensorProto, folder: str = "") -> Array:
    shape = [*tensor.dims]
    if len(shape) > MOST_AXES or min(shape, default=0) < 0 or prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"{tensor.name!r} has the shape {shape}, which is past the limits")
    try:
        return numpy_helper.to_array(tensor, folder)
    except ValueError as error:
        raise ValueError(f"the weight {tensor.name!r}: {error}") from error


def opset_of(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    versions = (one.version for one in imports if one.domain in ("", "ai.onnx"))
    return max(versions, default=onnx.defs.onnx_opset_version())


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Also those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_within(attribute.g.node)


def _inlined_size(graph: onnx.GraphProto, functions: Functions) -> int:
    def size(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(of_call((n.domain, n.op_type, n.overload)) for n in nodes_within(nodes))

    @cache
    def of_call(key: tuple[str, str, str]) -> int:
        return size(functions[key].node) if key in functions else 1

    try:
        return size(graph.node)
    except RecursionError:
        raise ValueError("its functions call themselves, or are nested too deeply") from None
