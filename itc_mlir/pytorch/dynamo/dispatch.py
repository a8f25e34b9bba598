"""Runs one of Dynamo's graphs.

Dynamo passes weights and numbers as arguments, while ITC compiles both in. So a graph is compiled
when it is called, once for each set of those. The axes that Dynamo made symbolic vary.
"""

import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from itc_mlir.compiler.model import CompiledModel
from itc_mlir.importers.torch.dynamic import Axis
from itc_mlir.importers.torch.examples import example_inputs
from itc_mlir.importers.torch.exporting import export, trace
from itc_mlir.importers.torch.private import address_of, is_dynamo_weight, set_grad_enabled
from itc_mlir.importers.torch.program import input_symbols
from itc_mlir.pytorch.compilation import compile
from itc_mlir.pytorch.dynamo.partition import partition
from itc_mlir.pytorch.guard.weights import Weights, is_plain
from itc_mlir.pytorch.table import Key, Table
from itc_mlir.runtime.executable import MOST_KNOWN_SHAPES
from itc_mlir.support.errors import (
    FallbackWarning,
    InputError,
    StateError,
    UnsupportedError,
    as_refusal,
    summary,
)
from itc_mlir.support.files import PathLike
from itc_mlir.support.forking import COMPILING
from itc_mlir.support.sizes import Axes, bind

_PART_NUMBERS = itertools.count(1)


class _Role(Enum):
    INPUT = auto()
    WEIGHT = auto()
    NUMBER = auto()
    SIZE = auto()
    """An extent of an input."""


_Run = Callable[[Sequence[Any]], Any]
_Serves = Callable[[Any], bool]


class _Plan(NamedTuple):
    serves: _Serves
    """Whether the trace holds for inputs of these shapes."""
    run: _Run


class _Owner:
    """The plans for one model's weights, which go when any of those does."""

    def __init__(self, weights: Sequence[Tensor], forget: Callable[[Any], object]) -> None:
        self.table = Table[_Plan]()
        self._references = [weakref.ref(weight, forget) for weight in weights]
        self._seen: tuple[Weights, str] | None = None

    def name_of(self, weights: Sequence[Tensor]) -> str:
        """With where they lie, since a plan's own ops go on reading that memory."""
        if (seen := self._seen) is None or not seen[0].are_unchanged(weights):
            now = Weights(weights, seal=True)
            places = hash(tuple(address_of(weight.untyped_storage()) for weight in weights))
            seen = self._seen = now, f"{now.digest} {places}"
        return seen[1]


class Dispatcher:
    def __init__(self, graph: GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._compile = graph, partial(_compile_part, **options)
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._roles = [_role(node) for node in placeholders]
        fakes = [node.meta["example_value"] for node in placeholders]
        self._varying = {
            (number, axis): extent.node.expr
            for number, fake in enumerate(self._having(_Role.INPUT, fakes))
            for axis, extent in enumerate(fake.shape)
            if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols
        }
        axes = {expression: axis for axis, expression in self._varying.items()}
        self._sizes = {
            index: axes[fake.node.expr]
            for index, fake in enumerate(fakes)
            if isinstance(fake, torch.SymInt) and fake.node.expr in axes
        }
        for index in self._sizes:
            self._roles[index] = _Role.SIZE
        self._obstacle = _obstacle(graph)
        self._owners = dict[Hashable, _Owner]()
        """Layers of one class share a graph, so one graph can serve many sets of weights."""
        self._reported = set[str]()

    def run(self, *args: Any) -> Any:
        plan = self._in_pytorch(self._obstacle) if self._obstacle else self._plan(args)
        return plan(args)

    def _plan(self, args: Sequence[Any]) -> _Run:
        weights, inputs = self._having(_Role.WEIGHT, args), self._having(_Role.INPUT, args)
        if (owner := self._owners.get(ids := tuple(map(id, weights)))) is None:
            owner = self._owners[ids] = _Owner(weights, partial(self._owners.pop, ids))
        numbers = [x.item() if torch.is_tensor(x) else x for x in self._having(_Role.NUMBER, args)]
        name, exact = owner.name_of(weights), tuple((x.shape, x.stride()) for x in inputs)
        varies = self._varying and all(x.is_contiguous() for x in inputs)
        for layouts in (None, exact) if varies else (exact,):
            key = Key(name, (layouts, repr(numbers)))
            if (plan := owner.table.find(key, lambda plan: plan)) is None:
                with COMPILING:
                    if not owner.table.is_worth_adding(key):
                        break
                    owner.table.add(key, plan := _Plan(*self._partitioned(args, layouts is None)))
            if plan.serves(tuple([tuple(x.shape) for x in inputs])):
                return plan.run
        return self._in_pytorch("its numbers, layouts or weights keep changing")

    def _partitioned(self, args: Sequence[Any], varies: bool) -> tuple[_Serves, _Run]:
        model = _WithWeights(self._graph, self._roles, self._sizes, args)
        inputs, _ = example_inputs(self._having(_Role.INPUT, args), None)
        try:
            with as_refusal():
                program = (
                    trace(model, inputs, {}, self._varying)
                    if varies
                    else export(model, inputs, None)
                )
                symbols, fakes, _ = input_symbols(program, {})
                needed, above_one = symbols.conditions()
                parts = partition(program, symbols, self._compile, self._report)
        except UnsupportedError as error:
            if isinstance(error, StateError):  # Its weights change at every call.
                self._obstacle = summary(error)
            return lambda _: not varies, (lambda _: None) if varies else self._in_pytorch(
                summary(error)
            )
        axes, shapes = (
            Axes(symbols.example).requiring(needed + above_one),
            [*map(symbols.shape, fakes)],
        )

        @lru_cache(maxsize=MOST_KNOWN_SHAPES)
        def serves(given: Any) -> bool:
            with suppress(InputError, KeyError):
                return bind(axes, shapes, given) is not None
            return False

        return serves, lambda args: parts(*self._having(_Role.INPUT, args))

    def _in_pytorch(self, reason: str) -> _Run:
        self._report(f"a whole graph: {reason}")
        return lambda args: self._graph(*args)

    def _having(self, role: _Role, args: Sequence[Any]) -> list[Any]:
        return [arg for arg, its_role in zip(args, self._roles, strict=True) if its_role is role]

    def _report(self, what: str) -> None:
        if what not in self._reported:
            self._reported.add(what)
            warnings.warn(f"ITC leaves to PyTorch {what}", FallbackWarning, stacklevel=1)


def _compile_part(*call: Any, dump_dir: PathLike | None = None, **options: Any) -> CompiledModel:
    """Each part that is compiled is dumped into a numbered folder."""
    folder = None if dump_dir is None else Path(dump_dir, str(next(_PART_NUMBERS)))
    return compile(*call, dump_dir=folder, **options)


def _role(placeholder: Node) -> _Role:
    value = placeholder.meta["example_value"]
    # Dynamo wraps a Python float in a tensor, and unwraps it in the graph.
    unwrapped = placeholder.users and all(user.target == "item" for user in placeholder.users)
    if unwrapped or not isinstance(value, Tensor):
        return _Role.NUMBER
    return _Role.WEIGHT if is_dynamo_weight(placeholder) else _Role.INPUT


def _obstacle(graph: GraphModule) -> str | None:
    """Why no part of the graph can be compiled. Dynamo's guards keep the answer true."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    if any(isinstance(result, Tensor) and result.requires_grad for result in results):
        return "its results need gradients; call it under torch.no_grad() if they do not"
    switches = graph.graph.find_nodes(op="call_function", target=set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it changes the gradient mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    arguments = (node.meta["grapharg"].example for node in graph.graph.find_nodes(op="placeholder"))
    if not all(is_plain(value) for value in arguments if isinstance(value, Tensor)):
        return "it takes a tensor that is not a plain dense one on the CPU"
    return None


class _WithWeights(torch.nn.Module):
    """Dynamo's graph as a model that holds its weights and numbers, and takes the other tensors."""

    def __init__(
        self,
        graph: GraphModule,
        roles: Sequence[_Role],
        sizes: Mapping[int, Axis],
        args: Sequence[Any],
    ) -> None:
        super().__init__()
        self.graph, self._roles, self._sizes = graph, roles, sizes
        self._numbers: dict[int, Any] = {}
        for index, (role, arg) in enumerate(zip(roles, args, strict=True)):
            if role is _Role.WEIGHT:
                self.register_buffer(f"weight{index}", arg.detach())
            elif role is _Role.NUMBER:
                self._numbers[index] = _Unwrapped(arg.item()) if torch.is_tensor(arg) else arg
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        remaining = iter(inputs)
        arguments = [self._argument(index, remaining) for index in range(len(self._roles))]
        for index, (number, axis) in self._sizes.items():
            arguments[index] = inputs[number].shape[axis]
        # Interpreted like this, the ops keep the user's source lines.
        with preserve_node_meta():
            return Interpreter(self.graph).run(*arguments)

    def _argument(self, index: int, inputs: Iterator[Tensor]) -> Any:
        if self._roles[index] is _Role.WEIGHT:
            return self.get_buffer(f"weight{index}")
        return next(inputs) if self._roles[index] is _Role.INPUT else self._numbers.get(index)


class _Unwrapped:
    """Stands for a tensor that is only read as a number, so that the trace sees a constant."""

    def __init__(self, number: float) -> None:
        self._number = number

    def item(self) -> float:
        return self._number
