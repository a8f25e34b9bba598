"""Runs one of Dynamo's graphs.

Dynamo passes weights and symbolic sizes as arguments, while ITC compiles both in. So a graph is
compiled when it is called, once for each set of sizes and weights.
"""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from itc_mlir.compiler import CompiledModel, compile
from itc_mlir.compiler.torch_model import COMPILING, MOST_VARIANTS
from itc_mlir.compiler.weight_watch import WeightWatch, is_watchable
from itc_mlir.errors import UnsupportedError, summary
from itc_mlir.files import PathLike
from itc_mlir.frontend.exporting import export
from itc_mlir.torch_backend.partition import partition

# Layers of one class share a graph, so one graph can serve many sets of weights.
_MOST_PLANS = 256
_PART_NUMBERS = itertools.count(1)


class FallbackWarning(UserWarning):
    """Some of a model runs in PyTorch and not in ITC."""


class _Role(Enum):
    INPUT = auto()
    WEIGHT = auto()
    NUMBER = auto()


_Run = Callable[[Sequence[Any]], Any]


class Dispatcher:
    def __init__(self, graph: GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._compile = graph, partial(_compile_part, **options)
        self._roles = [_role(node) for node in graph.graph.find_nodes(op="placeholder")]
        self._obstacle = _obstacle(graph)
        self._plans: dict[Hashable, tuple[WeightWatch, _Run]] = {}
        self._compilations = Counter[Hashable]()
        self._reported = set[str]()

    def run(self, *args: Any) -> Any:
        plan = self._in_pytorch(self._obstacle) if self._obstacle else self._plan(args)
        return plan(args)

    def _plan(self, args: Sequence[Any]) -> _Run:
        weights = self._having(_Role.WEIGHT, args)
        owner = tuple(map(id, weights))
        layouts = tuple((x.shape, x.stride()) for x in self._having(_Role.INPUT, args))
        numbers = [x.item() if torch.is_tensor(x) else x for x in self._having(_Role.NUMBER, args)]
        key = owner, layouts, repr(numbers)
        known = self._plans.get(key)
        if known and known[0].matches(weights):
            return known[1]
        with COMPILING:
            if self._compilations[owner] >= MOST_VARIANTS or len(self._plans) >= _MOST_PLANS:
                return self._in_pytorch("its sizes or weights keep changing")
            self._compilations[owner] += 1
            plan = self._partitioned(args)
            self._plans[key] = WeightWatch(weights), plan
            return plan

    def _partitioned(self, args: Sequence[Any]) -> _Run:
        model = _WithWeights(self._graph, self._roles, args)
        try:
            program = export(model, self._having(_Role.INPUT, args), None)
        except UnsupportedError as error:
            return self._in_pytorch(summary(error))
        parts = partition(program, self._compile, self._report)
        return lambda args: parts(*self._having(_Role.INPUT, args))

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
    is_held_by_module = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return _Role.WEIGHT if is_held_by_module else _Role.INPUT


def _obstacle(graph: GraphModule) -> str | None:
    """Why no part of the graph can be compiled. Dynamo's guards keep the answer true."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    if any(isinstance(result, Tensor) and result.requires_grad for result in results):
        return "its results need gradients; call it under torch.no_grad() if they do not"
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it changes the gradient mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    arguments = (node.meta["grapharg"].example for node in graph.graph.find_nodes(op="placeholder"))
    if not all(is_watchable(value) for value in arguments if isinstance(value, Tensor)):
        return "it takes a tensor that is not a plain dense one on the CPU"
    return None


class _WithWeights(torch.nn.Module):
    """Dynamo's graph as a model that holds its weights and numbers, and takes the other tensors."""

    def __init__(self, graph: GraphModule, roles: Sequence[_Role], args: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self._roles = graph, roles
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
        # Interpreted like this, the ops keep the user's source lines.
        with preserve_node_meta():
            return Interpreter(self.graph).run(*arguments)

    def _argument(self, index: int, inputs: Iterator[Tensor]) -> Any:
        if self._roles[index] is _Role.WEIGHT:
            return self.get_buffer(f"weight{index}")
        return self._numbers[index] if index in self._numbers else next(inputs)


class _Unwrapped:
    """Stands for a tensor that is only read as a number, so that the trace sees a constant."""

    def __init__(self, number: float) -> None:
        self._number = number

    def item(self) -> float:
        return self._number
