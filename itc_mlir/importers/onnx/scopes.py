"""Imports the nodes of a graph, of its subgraphs, and of the functions that they call."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any

import onnx
from onnx import AttributeProto, helper
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.origin import Origin
from itc_mlir.importers.graph.refusals import Refusal, refuse_if
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.onnx import converters  # noqa: F401 (registers them)
from itc_mlir.importers.onnx.model_file import Functions, array_of, nodes_within, opset_of
from itc_mlir.importers.onnx.registry import (
    CONVERTERS,
    NEWEST_OPSET,
    AlreadyRefused,
    Node,
    Session,
    Subgraph,
    Tensors,
    supported,
    widened,
)
from itc_mlir.support.errors import ExecutionError, UnsupportedError, summary
from itc_mlir.support.limits import MOST_ELEMENTS
from itc_mlir.support.sizes import NeedsFixedSize, is_fixed, is_from_data

_OF_AN_INVALID_NODE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RecursionError,
)
"""The checker does not look at shapes, or at the values of attributes."""


_TAKE_SEQUENCES = ("Sequence", "Identity", "Loop", "Optional")


@dataclass(frozen=True)
class Scope:
    builder: GraphBuilder
    functions: Functions
    opset: int
    session: Session
    values: ChainMap[str, Any] = field(default_factory=ChainMap[str, Any])
    """Tensors and sequences. What a refused node would have given is missing."""
    refusals: list[Refusal] = field(default_factory=list)
    pinned: set[str] = field(default_factory=set)
    """The axes that a refused node needs to be fixed."""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Inside a function, the attributes of its call."""
    caller: str = ""
    is_definition: bool = False
    """Whether the nodes are the standard's definition of an op, which the file does not show."""

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            if self.is_definition:
                self._import(node)
                continue
            name = node.name or next(filter(None, node.output), "")
            self.builder.origin = origin = Origin(f"{self.caller}/{name}" if self.caller else name)
            try:
                self._import(node)
            except AlreadyRefused:
                pass
            except (UnsupportedError, VerifyException, ExecutionError, MemoryError) as error:
                if isinstance(error, NeedsFixedSize):
                    self.pinned.update(name for name in error.symbols if not is_from_data(name))
                self.refusals.append(Refusal(_op_name(node), origin, summary(error)))
            except _OF_AN_INVALID_NODE as error:
                reason = f"it is not valid: {summary(error)}"
                self.refusals.append(Refusal(_op_name(node), origin, reason))

    def _import(self, node: onnx.NodeProto) -> None:
        attributes = {
            one.name: given
            for one in node.attribute
            if (given := self.arguments.get(one.ref_attr_name) if one.ref_attr_name else one)
        }
        local = self.functions.get((node.domain, node.op_type, node.overload))
        if not local:
            self._require_known(node)
        if any(name and name not in self.values for name in node.input):
            for inner in nodes_within([*(local.node if local else ()), node]):
                if (inner.domain, inner.op_type, inner.overload) not in self.functions:
                    self._require_known(inner)
            return
        inputs = [self.values.get(name) for name in node.input]
        if local:
            inner = replace(self, caller=self.builder.origin.module)
            results = inner._call(local, inputs, attributes, node.output)
        else:
            results = self._convert(node, inputs, attributes)
        for index, name in enumerate(node.output):
            if name:
                refuse_if(index >= len(results), f"its output {index} is not supported")
                is_tensor = isinstance(result := results[index], Value)
                self.values[name] = _within_limits(widened(result)) if is_tensor else result

    def _require_known(self, node: onnx.NodeProto) -> None:
        name, schema = _op_name(node), self._schema(node)
        is_defined = schema and (schema.has_function or schema.has_context_dependent_function)  # pyright: ignore[reportAttributeAccessIssue]
        refuse_if(name not in CONVERTERS and not is_defined, f"ITC has no converter for {name}")
        if schema and schema.since_version > NEWEST_OPSET and not is_defined:
            raise UnsupportedError(f"opset {schema.since_version} has changed it")

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        is_known = onnx.defs.has(node.op_type, self.opset, domain)
        return onnx.defs.get_schema(node.op_type, self.opset, domain) if is_known else None

    def _convert(
        self, node: onnx.NodeProto, inputs: list[Value | None], given: dict[str, AttributeProto]
    ) -> Sequence[Value | Tensors]:
        if any(isinstance(x, Tensors) for x in inputs):
            refuse_if(
                not any(word in node.op_type for word in _TAKE_SEQUENCES), "it is given a sequence"
            )
        schema: Any = self._schema(node)
        defaults = {
            name: one.default_value
            for name, one in (schema.attributes.items() if schema else ())
            if one.default_value.type
        }
        converter = CONVERTERS.get(_op_name(node))
        if converter and (not schema or schema.since_version <= NEWEST_OPSET):
            names, keywords = _parameters(converter), dict[str, Any]()
            for name, attribute in (defaults | given).items():
                if name.lower() in names:
                    keywords[names[name.lower()]] = self._attribute(attribute)
                elif name not in defaults or _plain(attribute) != _plain(defaults[name]):
                    raise UnsupportedError(f"its attribute {name} is not supported")
            present = inputs[
                : max((n + 1 for n, x in enumerate(inputs) if x is not None), default=0)
            ]
            subject = Node(self.builder, node.op_type, self.opset, node.output, self.session)
            if (results := converter(subject, *present, **keywords)) is not NotImplemented:
                return [results] if isinstance(results, Value | Tensors) else results
        definition = _definition(schema, self.opset, node, inputs, given)
        inner = replace(self, is_definition=True)
        return inner._call(definition, inputs, defaults | given, node.output)

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type != AttributeProto.GRAPH:
            return _plain(attribute)
        graph, origin = attribute.g, self.builder.origin

        def subgraph(*inputs: Value) -> list[Value]:
            given = dict(zip((one.name for one in graph.input), inputs, strict=True))
            for tensor in graph.initializer:
                supported((array := array_of(tensor)).dtype)
                given[tensor.name] = widened(self.builder.constant(array))
            inner = replace(self, values=self.values.new_child(given))
            results = inner._results(graph.node, [one.name for one in graph.output])
            self.builder.origin = origin
            return results

        return Subgraph(graph, subgraph)

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        attributes: dict[str, AttributeProto],
        wanted: Sequence[str],
    ) -> list[Value]:
        given: dict[str, Any] = dict.fromkeys(function.input)
        given.update(zip(function.input, inputs, strict=False))
        inner = replace(
            self,
            opset=opset_of(function.opset_import),
            values=ChainMap(given),
            arguments={one.name: one for one in function.attribute_proto} | attributes,
        )
        names = [formal * bool(name) for formal, name in zip(function.output, wanted, strict=False)]
        return inner._results(function.node, names)

    def _results(self, nodes: Iterable[onnx.NodeProto], names: Sequence[str]) -> list[Any]:
        self.run(nodes)
        if any(name and name not in self.values for name in names):
            if self.refusals:
                raise AlreadyRefused
            raise UnsupportedError("its definition does not give all its outputs")
        return [self.values.get(name) for name in names]


def _op_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


@cache
def _parameters(converter: Callable[..., Any]) -> dict[str, str]:
    return {name.strip("_"): name for name in inspect.signature(converter).parameters}


def _plain(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return array_of(attribute.t)
        case AttributeProto.STRING:
            return attribute.s.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in attribute.strings]
    return helper.get_attribute_value(attribute)


def _definition(
    schema: Any,
    opset: int,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, AttributeProto],
) -> onnx.FunctionProto:
    """The standard defines many ops by simpler ones, in the opsets that it lists."""
    by_context = schema.context_dependent_function_opset_versions
    versions = by_context or schema.function_opset_versions
    refuse_if(not versions, "ITC does not take it in this form")
    version = max((one for one in versions if one <= opset), default=min(versions))
    if not by_context:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    call = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [(_type_of(x) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
    build = schema.get_context_dependent_function_with_opset_version
    function = onnx.FunctionProto.FromString(build(version, call.SerializeToString(), types))
    refuse_if(not function.node, "ITC does not take it in this form")
    return function


def _type_of(x: Value) -> onnx.TypeProto:
    shape = [extent if is_fixed(extent) else str(extent) for extent in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _within_limits(x: Value) -> Value:
    fixed = [extent for extent in x.shape if is_fixed(extent)]
    refuse_if(min(fixed, default=0) < 0, f"it gives the shape {[*x.shape]}")
    if prod(fixed) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"its shape {[*x.shape]} is past the limit of {MOST_ELEMENTS:,} elements"
        )
    return x
