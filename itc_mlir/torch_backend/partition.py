"""Splits a program into runs of ops that ITC compiles, with PyTorch's own ops between them.

Ops keep their order, so random ones draw the same numbers as in eager mode.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from itc_mlir.compiler import CompiledModel
from itc_mlir.errors import MismatchError, UnsupportedError
from itc_mlir.frontend import why_unsupported
from itc_mlir.frontend.decomposition import is_mutating
from itc_mlir.frontend.mutation import pure_target
from itc_mlir.frontend.nodes import live_nodes
from itc_mlir.frontend.provenance import origin_of

Compile = Callable[[GraphModule, Sequence[Tensor]], CompiledModel]
Report = Callable[[str], None]


def partition(program: ExportedProgram, compile: Compile, report: Report) -> GraphModule:
    """The program as a function from its flat inputs to its flat results."""
    whole = program.module(check_guards=False)
    nodes = live_nodes(whole)
    calls = [node for node in nodes if node.op == "call_function"]
    _make_pure(calls)
    reasons = _reasons_to_leave(whole, calls)
    if reasons:
        lines = dict.fromkeys(_describe(node, why) for node, why in reasons.items() if why)
        report("\n  ".join(["these operations:", *lines]))
    outer = _Copier()
    outer.copy(node for node in whole.graph.nodes if node.op in ("placeholder", "get_attr"))
    live = set(nodes)
    for is_left, group in groupby(calls, reasons.__contains__):
        run = list(group)
        outer.copy(run if is_left else _compile_run(whole, run, live, outer, compile, report))
    outer.copy([whole.graph.output_node()])
    return GraphModule(whole, outer.graph)


def _make_pure(calls: list[Node]) -> None:
    """The in-place ops that export has kept write only where nothing else can see."""
    for node, target in [(node, pure_target(node)) for node in calls]:
        node.meta["is_new"] = is_mutating(node.target)
        node.target = target


def _reasons_to_leave(whole: GraphModule, calls: Iterable[Node]) -> dict[Node, str]:
    """An op's results go where the op goes, with no reason of their own."""
    reasons: dict[Node, str] = {}
    for node in calls:
        if node.target is operator.getitem:
            if node.args[0] in reasons:
                reasons[node] = ""
        elif reason := _reason_to_leave(whole, node):
            reasons[node] = reason
    return reasons


def _reason_to_leave(whole: GraphModule, node: Node) -> str | None:
    name = getattr(node.target, "__name__", "")
    if name.startswith("as_strided"):
        return "it depends on how its operand lies in memory"
    if name.startswith("wrap_with_"):
        body = getattr(whole, str(node.all_input_nodes[0].target))
        inside = [inner for inner in body.graph.nodes if inner.op == "call_function"]
        return next(iter(_reasons_to_leave(body, inside).values()), None)
    return why_unsupported(node)


def _describe(node: Node, reason: str) -> str:
    origin = origin_of(node)
    name = getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", "")
    return (
        f"{name} at {origin.file}:{origin.line}: {reason}" if origin.file else f"{name}: {reason}"
    )


class _Copier:
    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}

    def copy(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)


def _compile_run(
    whole: GraphModule,
    run: list[Node],
    live: set[Node],
    outer: _Copier,
    compile: Compile,
    report: Report,
) -> list[Node]:
    """Add a call of `run` to `outer`, and give the nodes that PyTorch must run after it."""
    results, views = _needed_outside(run, live)
    if not results:
        return run
    members, inner = set(run), _Copier()
    sources = dict.fromkeys(s for node in run for s in node.all_input_nodes if s not in members)
    inputs = [source for source in sources if source.op != "get_attr"]
    inner.copies = {source: inner.graph.placeholder(source.name) for source in inputs}
    inner.copy([*(source for source in sources if source.op == "get_attr"), *run])
    inner.graph.output(tuple(inner.copies[node] for node in results))
    strides = [node.meta["val"].stride() for node in results]
    segment = _Segment(GraphModule(whole, inner.graph).eval(), strides, compile, report)
    call = outer.graph.call_function(segment.run, tuple(outer.copies[node] for node in inputs))
    for position, node in enumerate(results):
        outer.copies[node] = outer.graph.call_function(operator.getitem, (call, position))
    return views


def _needed_outside(run: list[Node], live: set[Node]) -> tuple[list[Node], list[Node]]:
    """The new tensors, and the views. PyTorch retakes those, so they alias as in eager mode."""
    results, views, hidden = [], [], set(run)
    for node in reversed(run):
        if all(user in hidden or user not in live for user in node.users):
            continue
        if _is_view(node):
            views.append(node)
            hidden.remove(node)
        else:
            results.append(node)
    return results[::-1], views[::-1]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    shares_memory = not _storages([node]).isdisjoint(_storages(node.all_input_nodes))
    return shares_memory and not node.meta["is_new"]


def _storages(nodes: Iterable[Node]) -> set[int]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}


class _Segment:
    """Compiles on its first call, so that it is verified on real values."""

    def __init__(
        self, model: GraphModule, strides: list[tuple[int, ...]], compile: Compile, report: Report
    ) -> None:
        self._model, self._strides = model, strides
        self._compile, self._report = compile, report
        self._runner: Callable[..., Any] | None = None

    def run(self, *inputs: Tensor) -> list[Tensor]:
        if self._runner is None:
            try:
                self._runner = self._compile(self._model, inputs)
            except (UnsupportedError, MismatchError) as error:
                self._report(f"a part of a graph: {error}")
                self._runner = self._model
        return list(map(_with_strides, self._runner(*inputs), self._strides))


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Later views were traced for eager's layout, and may be impossible in another."""
    if tensor.stride() == strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
