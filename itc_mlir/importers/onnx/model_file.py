"""Reads and checks an ONNX file. The `onnx` package does both."""

import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from itc_mlir.dialects.types import Array
from itc_mlir.importers.onnx.registry import MICROSOFT
from itc_mlir.support.errors import FormatError, UnsupportedError, summary
from itc_mlir.support.files import PathLike, read_bounded
from itc_mlir.support.limits import MOST_AXES, MOST_ELEMENTS, MOST_INLINED_OPS

OLDEST_OPSET = 7
_ONLY_IN_ONNX_RUNTIME = ("SimplifiedLayerNormalization", "LayerNormalization")
"""Its optimizer writes these in the default domain, also where the opset has no such op."""

Functions = dict[tuple[str, str, str], onnx.FunctionProto]
"""By domain, name and overload."""


@dataclass(frozen=True)
class ModelFile:
    graph: onnx.GraphProto
    """Without its initializers."""
    inputs: list[onnx.ValueInfoProto]
    """Those that have no initializer."""
    unranked: set[str]
    """The inputs that state no shape."""
    weights: dict[str, Array]
    opset: int
    functions: Functions
    external_files: list[Path]
    """Those that hold its initializers."""


def read_model(path: PathLike) -> ModelFile:
    data = read_bounded(path, onnx.checker.MAXIMUM_PROTOBUF)
    try:
        return _checked(onnx.load_model_from_string(data), Path(path))
    except (
        DecodeError,
        onnx.checker.ValidationError,
        ValueError,
        TypeError,
        KeyError,
        OSError,
    ) as error:
        raise FormatError(f"{path} is not a valid ONNX model: {summary(error)}") from error


def _checked(model: onnx.ModelProto, path: Path) -> ModelFile:
    graph = model.graph
    if graph.sparse_initializer:
        raise UnsupportedError(
            f"the sparse weight {graph.sparse_initializer[0].values.name} is not supported"
        )
    files = set[Path]()
    weights = {one.name: array_of(one, _folder_of(one, path, files)) for one in graph.initializer}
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
    everything = [*nodes_within([*graph.node, *(n for one in model.functions for n in one.node)])]
    for attribute in (one for node in everything for one in node.attribute):
        for tensor in (attribute.t, *attribute.tensors, *attribute.g.initializer):
            if external_data_helper.uses_external_data(tensor):
                external_data_helper.load_external_data_for_tensor(
                    tensor, _folder_of(tensor, path, files)
                )
                tensor.ClearField("data_location")
    opset, newest = opset_of(model.opset_import), onnx.defs.onnx_opset_version()
    for node in everything:
        if (
            not node.domain
            and node.op_type in _ONLY_IN_ONNX_RUNTIME
            and not onnx.defs.has(node.op_type, opset)
        ):
            node.domain = MICROSOFT
    if all(one.domain != MICROSOFT for one in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    _sort(graph)
    plain = [one for one in (*inputs, *graph.output) if one.type.HasField("tensor_type")]
    unranked = {one.name for one in plain if not one.type.tensor_type.HasField("shape")}
    for one in plain:  # The checker wants their shapes, but no runtime does.
        one.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(model)
    functions = {(one.domain, one.name, one.overload): one for one in model.functions}
    if _inlined_size(graph, functions) - len(graph.node) > MOST_INLINED_OPS:
        raise ValueError(f"its functions are past the limit of {MOST_INLINED_OPS:,} nodes")
    if opset > newest or (opset < OLDEST_OPSET and any(_has_changed(n, opset) for n in everything)):
        raise UnsupportedError(
            f"the model has opset {opset}, but only {OLDEST_OPSET} to {newest} can be read"
        )
    return ModelFile(graph, inputs, unranked, weights, opset, functions, sorted(files))


def _has_changed(node: onnx.NodeProto, opset: int) -> bool:
    """Whether the oldest opset that converters know has another form of the op."""
    is_known = onnx.defs.has(node.op_type, OLDEST_OPSET)
    return not is_known or onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def _folder_of(tensor: onnx.TensorProto, model: Path, files: set[Path]) -> str:
    """Where its data lies, if outside the file. `onnx` follows no link, so this follows one kind.

    A hub's cache links a model and its data to one folder of blobs. A link that leads anywhere
    else is left for `onnx` to refuse, as is a location that leaves the model's folder.
    """
    for entry in (one for one in tensor.external_data if one.key == "location"):
        files.add(file := model.parent / entry.value)
        is_inside = not Path(entry.value).is_absolute() and ".." not in Path(entry.value).parts
        if is_inside and (target := Path(os.path.realpath(file))).parent == model.resolve().parent:
            entry.value = target.name
            return str(target.parent)
    return str(model.parent)


def _sort(graph: onnx.GraphProto) -> None:
    """Put each node after those that it or its subgraphs read. Runtimes take any order."""
    for attribute in (one for node in graph.node for one in node.attribute if one.HasField("g")):
        _sort(attribute.g)
    writer = {
        name: number for number, node in enumerate(graph.node) for name in node.output if name
    }
    sources = {
        number: {writer[name] for name in _names_read(node) if name in writer}
        for number, node in enumerate(graph.node)
    }
    if any(max(read, default=-1) >= number for number, read in sources.items()):
        try:
            ordered = [deepcopy(graph.node[n]) for n in TopologicalSorter(sources).static_order()]
        except CycleError as error:
            names = (graph.node[n].name or graph.node[n].output[0] for n in error.args[1][1:])
            raise ValueError(f"the nodes {', '.join(names)} form a cycle") from None
        graph.ClearField("node")
        graph.node.extend(ordered)


def _names_read(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for inner in (one.g for one in node.attribute if one.HasField("g")):
        own = {one.name for one in (*inner.input, *inner.initializer)}
        own.update(name for one in inner.node for name in one.output)
        names |= {one.name for one in inner.output}.union(*map(_names_read, inner.node)) - own
    return names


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
