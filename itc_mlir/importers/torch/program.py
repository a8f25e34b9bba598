"""Imports a whole program: its inputs, weights and results, and the structure of a call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import F32, HALVES, tensor_type
from itc_mlir.importers.graph.fourier import Complex
from itc_mlir.importers.graph.modules import as_module
from itc_mlir.importers.graph.refusals import unsupported
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.torch.dynamic import Wishes
from itc_mlir.importers.torch.examples import COMPLEX, TENSOR
from itc_mlir.importers.torch.items import is_read_from_data
from itc_mlir.importers.torch.nodes import NodeImporter, live_nodes
from itc_mlir.importers.torch.private import pytree
from itc_mlir.importers.torch.symbols import Symbols, symbols_of
from itc_mlir.importers.torch.tensors import computed_array, computed_dtype, stored_dtype
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import is_from_data

_HINT = 'hint: torch.compile(model, backend="itc") leaves these to PyTorch and compiles the rest'


@dataclass(frozen=True)
class ImportedProgram:
    """A module, and how a call of the model maps onto its @main and back.

    Each leaf is `TENSOR`, or the Python value that is baked into the module. The tensors are the
    arguments and results of @main, in order.
    """

    module: ModuleOp
    input_spec: pytree.TreeSpec
    """The structure of `(args, kwargs)`."""
    input_leaves: tuple[Any, ...]
    output_spec: pytree.TreeSpec
    output_leaves: tuple[Any, ...]
    notes: tuple[str, ...] = ()
    """For each axis that an op kept from varying, which op that was."""


class Pinned(Exception):
    """Some ops need fixed sizes."""

    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons
        """By the name of the symbol."""


def input_symbols(program: ExportedProgram, wishes: Wishes) -> tuple[Symbols, list[Any], list[str]]:
    """Also the fake tensors that the caller passes, and their names."""
    nodes = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    fakes = {
        spec.arg.name: node.meta["val"]
        for node, spec in nodes
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    }
    return Symbols([*fakes.values()], [*fakes], wishes), [*fakes.values()], [*fakes]


def imported(program: ExportedProgram, symbols: Symbols, copy_weights: bool) -> ImportedProgram:
    builder = GraphBuilder(symbols)
    inputs = _Inputs(program, builder, copy_weights)
    importer = NodeImporter(builder)
    results = importer.import_graph(program.graph_module, inputs.values)
    if importer.refusals:
        raise unsupported(importer.refusals, _HINT)
    returned = _for_the_caller(program, results)
    for _, node in returned:
        if isinstance(node, Node) and _is_number_from_data(node, symbols):
            raise UnsupportedError(
                "the model returns a Python number that depends on the data\n"
                "hint: return a tensor in its place"
            )
        if isinstance(node, Node) and symbols.knows(number := node.meta.get("val")):
            names = symbols.names_among(number)
            importer.pins |= dict.fromkeys(names, "the model returns it in a Python number")
    if importer.pins:
        raise Pinned(importer.pins)
    outputs = [
        _stored(result, node.meta["val"])
        for result, node in returned
        if isinstance(result, Value | Complex)
    ]
    call_spec: Any = program.call_spec
    return ImportedProgram(
        as_module(builder.block, inputs.names, outputs),
        call_spec.in_spec,
        tuple(inputs.leaves),
        call_spec.out_spec,
        tuple({Value: TENSOR, Complex: COMPLEX}.get(type(x), x) for x, _ in returned),
    )


def _is_number_from_data(node: Node, symbols: Symbols) -> bool:
    number = node.meta.get("val")
    names = symbols.names_among(number) if symbols.knows(number) else ()
    return is_read_from_data(node, symbols) or any(map(is_from_data, names))


def _stored(result: Value | Complex, fake: torch.Tensor) -> Value:
    real = result.pairs() if isinstance(result, Complex) else result
    return real.cast(stored_dtype(fake.dtype.to_real()))


def _for_the_caller(program: ExportedProgram, results: list[Any]) -> list[tuple[Any, Any]]:
    """The model's own results with their nodes, without the state that export adds to them."""
    nodes: Any = program.graph.output_node().args[0]
    specs = program.graph_signature.output_specs
    return [
        (result, node)
        for result, node, spec in zip(results, nodes, specs, strict=True)
        if spec.kind == OutputKind.USER_OUTPUT
    ]


class _Inputs:
    """A value for each of a program's placeholders: the caller's inputs, and the weights."""

    def __init__(self, program: ExportedProgram, builder: GraphBuilder, copy_weights: bool) -> None:
        self.names: list[str] = []
        self.leaves: list[Any] = []
        self.values: list[Any] = []
        self._builder, self._copy_weights = builder, copy_weights
        self._weights = {**program.constants, **program.state_dict}
        self._first_names: dict[Any, str] = {}
        self._parameters: dict[str, Value] = {}
        live = set(live_nodes(program.graph_module))
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            try:
                if spec.kind == InputKind.USER_INPUT:
                    self.values.append(self._user_input(spec, node.meta.get("val")))
                else:
                    self.values.append(self._weight(spec, node.meta.get("val"), node in live))
            except UnsupportedError as error:
                raise UnsupportedError(f"{spec.target or node.name!r}: {error}") from None

    def _user_input(self, spec: InputSpec, fake: Any) -> Any:
        if not isinstance(spec.arg, TensorArgument):
            self.leaves.append(getattr(spec.arg, "value", fake))
            return self.leaves[-1]
        self.names.append(spec.arg.name)
        self.leaves.append(TENSOR)
        self._builder.origin = Origin("")
        type_ = tensor_type(symbols_of(self._builder).shape(fake), stored_dtype(fake.dtype))
        return self._builder.argument(type_).cast(computed_dtype(fake.dtype))

    def _weight(self, spec: InputSpec, fake: Any, is_used: bool) -> Value | None:
        tensor = self._weights.get(spec.target or "")
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedError("state that is not a tensor is not supported")
        name = str(spec.target)
        if tensor.layout == torch.strided:
            memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            name = self._first_names.setdefault(memory, name)
        if is_used and name not in self._parameters:
            self._builder.origin = Origin(name.rpartition(".")[0])
            self._parameters[name] = self._parameter(name, tensor, getattr(fake, "dtype", None))
        return self._parameters.get(name)

    def _parameter(self, name: str, tensor: torch.Tensor, traced: torch.dtype | None = None) -> Any:
        if tensor.is_complex():
            return Complex(
                *(
                    self._parameter(f"{name}.{side}", getattr(tensor, side))
                    for side in ("real", "imag")
                )
            )
        # Such a weight was put in after the trace, in order to stay in half precision.
        if traced == torch.float32 and stored_dtype(tensor.dtype) in HALVES:
            return self._builder.parameter(name, as_array(tensor.contiguous())).cast(F32)
        return self._builder.parameter(name, computed_array(tensor, self._copy_weights))
