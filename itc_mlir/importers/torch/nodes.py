"""Imports the nodes of an FX graph: each by its converter, or else by decomposing it."""

import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, tensor_type
from itc_mlir.importers.graph.control import branch, conformed, loop
from itc_mlir.importers.graph.fourier import Complex
from itc_mlir.importers.graph.refusals import Refusal
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.torch.complex_ops import convert_complex, is_complex, real_part
from itc_mlir.importers.torch.converters import Call, converter_of
from itc_mlir.importers.torch.decomposition import Decomposer, Traced, is_mutating
from itc_mlir.importers.torch.items import (
    is_read_from_data,
    number_from_data,
    require_numbers_as_operands,
)
from itc_mlir.importers.torch.mutation import pure_target
from itc_mlir.importers.torch.numbers import as_operand, is_about_memory, is_about_sizes, number_for
from itc_mlir.importers.torch.private import HigherOrderOperator, OpOverload, pytree, schema_of
from itc_mlir.importers.torch.provenance import origin_of
from itc_mlir.importers.torch.symbols import Symbols, symbols_of
from itc_mlir.importers.torch.tensors import computed_array, computed_dtype
from itc_mlir.support.errors import UnsupportedError, summary
from itc_mlir.support.sizes import (
    NeedsFixedSize,
    depends_on_data,
    is_fixed,
    is_from_data,
    symbols_in,
)

_BODY_POSITION = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""Ops that run a graph in a mode that does not matter here, and which argument is that graph."""


class _NoValue(Exception):
    """Stands for a result that could not be imported, for a reason that is already on record."""


class NodeImporter:
    """Builds what it can and lists the rest in `refusals`, so that one error names them all."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.refusals: list[Refusal] = []
        self.pins: dict[str, str] = {}
        """For each symbol that must be fixed, the op that needs that."""
        self._decomposer = Decomposer()
        self._expanding: list[OpOverload] = []

    def import_graph(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The graph's results, given a `Value` or Python constant for each placeholder."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in live_nodes(module):
            if node.op == "get_attr":
                values[node] = self._attribute(module, str(node.target))
            elif node.op not in ("placeholder", "output"):
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self.import_node(node, args, kwargs)
        results = module.graph.output_node().args[0]
        return pytree.tree_leaves(map_arg(results, values.__getitem__))

    def import_node(self, node: Node, args: Any, kwargs: Any) -> Any:
        if self._expanding:
            return self._import_part(node, args, kwargs)
        if any(leaf is _NoValue for leaf in pytree.tree_leaves((args, kwargs))):
            return self.stand_in(node)
        origin = self.builder.origin = origin_of(node)
        try:
            return self._import(node, args, kwargs)
        except _NoValue:
            return self.stand_in(node)
        except Exception as error:  # Whatever a converter or PyTorch raises is a refusal.
            if symbols := self._symbols_at_fault(node, error):
                place = f" at {origin}" if str(origin) else ""
                self.pins = (
                    dict.fromkeys(symbols, f"{_name(node)}{place} needs a fixed size") | self.pins
                )
            else:
                reason = str(error) if isinstance(error, UnsupportedError) else summary(error)
                self.refusals.append(Refusal(_name(node), origin, reason))
            return self.stand_in(node)

    def _symbols_at_fault(self, node: Node, error: Exception) -> Collection[str]:
        """An op that fails for no stated reason may still work at fixed sizes."""
        if isinstance(error, UnsupportedError):
            names = error.symbols if isinstance(error, NeedsFixedSize) else ()
        else:
            fakes = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
            names = symbols_of(self.builder).names_among(fakes)
        return [name for name in names if not is_from_data(name)]

    def stand_in(self, node: Node) -> Any:
        """Arbitrary values of the node's types, with which its readers can still be tried."""

        def argument(fake: Any) -> Any:
            try:
                if symbols_of(self.builder).knows(fake):
                    return number_for(self.builder, fake)
                if not isinstance(fake, torch.Tensor):
                    return fake if isinstance(fake, bool | int | float) else _NoValue
                type_ = tensor_type(
                    symbols_of(self.builder).shape(fake), computed_dtype(fake.dtype)
                )
            except UnsupportedError:
                return _NoValue
            return self.builder.argument(type_)

        return pytree.tree_map(argument, node.meta.get("val"))

    def _attribute(self, module: GraphModule, path: str) -> Any:
        found = operator.attrgetter(path)(module)
        if is_complex(found):
            return Complex(self._constant(found.real), self._constant(found.imag))
        return self._constant(found) if isinstance(found, torch.Tensor) else found

    def _constant(self, tensor: torch.Tensor) -> Value:
        return self.builder.constant(computed_array(tensor, copy=False))

    def _import_part(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Import one node of a decomposition, which stands or falls as a whole."""
        try:
            return self._import(node, args, kwargs)
        except NeedsFixedSize:
            raise
        except UnsupportedError as error:
            raise UnsupportedError(str(error) or f"it needs {_name(node)}") from error

    def _import(self, node: Node, args: Any, kwargs: Any) -> Any:
        op = pure_target(node)
        if is_read_from_data(node, symbols_of(self.builder)):
            return number_from_data(self.builder, node, args)
        if is_about_sizes(node, symbols_of(self.builder)):
            return number_for(self.builder, node.meta.get("val"))
        if not self._expanding:
            require_numbers_as_operands(node, symbols_of(self.builder))
        if op is operator.getitem:
            is_passed_on = self._expanding and all(user.op == "output" for user in node.users)
            if args[0][args[1]] is None and not is_passed_on:
                raise UnsupportedError(f"its result {args[1]} serves only for training")
            return args[0][args[1]]
        if isinstance(op, OpOverload):
            return self._import_operator(op, node, args, kwargs)
        name = getattr(op, "__name__", "")
        if name in _BODY_POSITION:
            body, *operands = args[_BODY_POSITION[name] :]
            return self.import_graph(body, operands)
        if name not in ("cond", "while_loop"):
            raise UnsupportedError("")
        results = self._import_cond(*args) if name == "cond" else self._import_loop(*args)
        return list(map(_in_agreement, results, pytree.tree_leaves(node.meta["val"])))

    def _import_cond(
        self, condition: Any, if_true: GraphModule, if_false: GraphModule, operands: Any
    ) -> list[Value]:
        bit = self.builder.value(as_operand(self.builder, condition), BOOL)
        return branch(bit, *(partial(self._body, x, *operands) for x in (if_true, if_false)))

    def _import_loop(
        self, test: GraphModule, step: GraphModule, carried: Any, operands: Any
    ) -> list[Value]:
        return loop(
            list(map(self._tensor, carried)),
            lambda *values: self._body(test, *values, *operands)[0],
            lambda *values: self._body(step, *values, *operands),
        )

    def _body(self, graph: GraphModule, *inputs: Any) -> list[Value]:
        return list(map(self._tensor, self.import_graph(graph, inputs)))

    def _tensor(self, result: Any) -> Value:
        """Only tensors enter and leave a branch or a loop."""
        if result is _NoValue:
            raise _NoValue
        if isinstance(result, Complex):
            raise UnsupportedError("it passes on a complex tensor")
        result = as_operand(self.builder, result)
        return result if isinstance(result, Value) else self.builder.value(result, I64)

    def _import_operator(self, op: OpOverload, node: Node, args: Any, kwargs: Any) -> Any:
        if is_mutating(op):
            raise UnsupportedError("it writes to a tensor in place")
        expected = node.meta.get("val")
        fakes = pytree.tree_leaves(expected)
        _require_tensors(
            list(map(real_part, fakes)), symbols_of(self.builder), bool(converter_of(op))
        )
        fake_args = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
        call = Call(self.builder, op, fakes, *fake_args)  # pyright: ignore[reportGeneralTypeIssues]
        if self.builder.symbols.data.bounds:  # A check may have renamed an operand's size.
            args = pytree.tree_map(_in_agreement, list(args), list(call.fake_args))
        leaves = pytree.tree_leaves((args, dict(kwargs)))
        if any(map(is_complex, (*leaves, *fakes))):
            converted = convert_complex(call, args, kwargs)
            results = (
                self._decompose(call, leaves)
                if converted is None
                else pytree.tree_leaves(converted)
            )
        elif converter_of(op):
            results = pytree.tree_leaves(call.convert(args, kwargs))
        else:
            results = self._decompose(call, leaves)
        if expected is None:
            return None
        results = [_in_agreement(*pair) for pair in zip(results, fakes, strict=True)]
        return results if isinstance(expected, list | tuple) else results[0]

    def _decompose(self, call: Call, leaves: list[Any]) -> list[Any]:
        if self._expanding.count(call.op) > 1:
            raise UnsupportedError("")
        graph = self._decomposer.expand(call.op, call.fake_args, call.fake_kwargs)
        self._expanding.append(call.op)
        try:
            pairs = zip(
                leaves, pytree.tree_leaves((call.fake_args, dict(call.fake_kwargs))), strict=True
            )
            return self.import_graph(graph, [x for x, fake in pairs if isinstance(fake, Traced)])
        finally:
            self._expanding.pop()


def why_unsupported(node: Node, symbols: Symbols | None = None) -> str | None:
    """Why ITC cannot import an ATen node with its `val` metadata, or None if it can."""
    if node.op != "call_function":
        return "it is not a call to an operator"
    value, known = node.meta.get("val"), symbols or Symbols()
    if is_read_from_data(node, known) or any(map(is_complex, pytree.tree_leaves(value))):
        return "its result cannot leave a compiled part: it is complex, or a number from data"
    if not all(known.knows_shape(x) for x in pytree.tree_leaves(value) if torch.is_tensor(x)):
        return "its result's shape depends on the data"
    importer = NodeImporter(GraphBuilder(known))
    args, kwargs = map_arg((node.args, node.kwargs), importer.stand_in)
    if any(leaf is _NoValue for leaf in pytree.tree_leaves((args, kwargs))):
        return "an operand is not a dense CPU tensor of static shape and supported dtype"
    if is_mutating(node.target):
        return "it writes to a tensor in place"
    results = importer.import_node(node, args, kwargs)
    if isinstance(results, list):
        for reader in node.users:
            if reader.target is operator.getitem and reader.users:
                importer.import_node(reader, (results, reader.args[1]), {})
    return (importer.refusals[0].reason or "ITC has no such op") if importer.refusals else None


def is_supported(node: Node) -> bool:
    return why_unsupported(node) is None


def live_nodes(module: GraphModule, with_draws: bool = False) -> list[Node]:
    """The nodes that the results need, and those that run for their effect, such as assertions.

    A random draw has the effect of moving the generator on, which `with_draws` counts.
    """
    live = set[Node]()
    for node in reversed(module.graph.nodes):
        draws = with_draws and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node in live or node.op == "output" or draws or _has_effect(node):
            live.update([node, *node.all_input_nodes])
    return [node for node in module.graph.nodes if node in live]


def _has_effect(node: Node) -> bool:
    op = pure_target(node)
    if op is torch.ops.aten._assert_tensor_metadata.default:
        return False  # The trace has settled it.
    if op is torch.ops.aten._assert_scalar.default:
        return not is_about_memory(node)
    if isinstance(op, OpOverload):
        return is_mutating(op) or not schema_of(op).returns
    return isinstance(op, HigherOrderOperator)


def _name(node: Node) -> str:
    op = node.target
    if op is operator.getitem:
        return _name(node.all_input_nodes[0])
    return (
        str(op.overloadpacket) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))
    )


def _require_tensors(fakes: list[Any], symbols: Symbols, may_find_sizes: bool) -> None:
    for fake in fakes:
        if isinstance(fake, torch.Tensor):
            if symbols.knows_shape(fake) or not may_find_sizes:
                symbols.shape(fake)
            computed_dtype(fake.dtype)
        elif fake is not None:
            raise UnsupportedError("it turns a tensor's data into a Python value")


def _in_agreement(result: Any, fake: Any) -> Any:
    """Turn a fault in a converter into a refusal, before it can become a wrong answer."""
    if result is None or not isinstance(fake, torch.Tensor):
        return result
    if isinstance(result, Complex):
        return result.map(lambda part: _in_agreement(part, real_part(fake)))
    symbols = symbols_of(result.builder)
    for ours, pytorchs in zip(result.shape, fake.shape, strict=False):
        symbols.learn(ours, pytorchs)
    shape, dtype = symbols.shape(fake), computed_dtype(fake.dtype)
    if result.rank == len(shape) and depends_on_data(*result.shape, *shape):
        result = conformed(result, shape)
    if result.rank == len(shape) and result.shape != shape and not is_fixed(*result.shape, *shape):
        # Two spellings of one size become PyTorch's, which later ops have too.
        if not all(map(symbols.assume_equal, result.shape, shape)):
            raise NeedsFixedSize(symbols_in(*result.shape, *shape))
        shape = symbols.shape(fake)
        if result.shape != shape:
            result = result.apply(itc.SliceOp, (0,) * len(shape), shape)
    if (result.shape, result.dtype) != (shape, dtype):
        raise UnsupportedError(
            f"ITC would give {result.dtype}{[*result.shape]} where PyTorch gives {dtype}{[*shape]}"
        )
    return result
