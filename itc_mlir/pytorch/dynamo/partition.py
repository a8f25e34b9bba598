"""Splits a program into runs of ops that ITC compiles, with PyTorch's own ops between them.

Ops keep their order, so random ones draw the same numbers as in eager mode. Arithmetic on sizes is
copied to wherever it is needed.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from itc_mlir.compiler.model import CompiledModel
from itc_mlir.importers.torch.decomposition import is_mutating
from itc_mlir.importers.torch.mutation import pure_target
from itc_mlir.importers.torch.nodes import live_nodes, why_unsupported
from itc_mlir.importers.torch.numbers import is_about_sizes
from itc_mlir.importers.torch.private import address_of, pytree
from itc_mlir.importers.torch.provenance import origin_of
from itc_mlir.importers.torch.symbols import Symbols
from itc_mlir.support.errors import InputError, UnsupportedError, as_refusal

Compile = Callable[..., CompiledModel]
Report = Callable[[str], None]


def partition(
    program: ExportedProgram, symbols: Symbols, compile: Compile, report: Report
) -> GraphModule:
    """The program as a function from its flat inputs to its flat results."""
    whole = program.module(check_guards=False)
    nodes = live_nodes(whole, with_draws=True)
    calls = [node for node in nodes if node.op == "call_function"]
    sizes = {node for node in calls if is_about_sizes(node, symbols)}
    calls = [node for node in calls if node not in sizes]
    _make_pure(calls)
    reasons = _reasons_to_leave(whole, calls, symbols)
    if reasons:
        lines = dict.fromkeys(_describe(node, why) for node, why in reasons.items() if why)
        report("\n  ".join(["these operations:", *lines]))
    outer = _Copier()
    outer.copy(node for node in whole.graph.nodes if node.op in ("placeholder", "get_attr"))
    live = set(nodes)
    for is_left, group in groupby(calls, reasons.__contains__):
        run = list(group)
        outer.copy(
            run if is_left else _compile_run(whole, run, live, sizes, outer, compile, report)
        )
    outer.copy([whole.graph.output_node()])
    return GraphModule(whole, outer.graph)


def _make_pure(calls: list[Node]) -> None:
    """The in-place ops that export has kept write only where nothing else can see."""
    for node, target in [(node, pure_target(node)) for node in calls]:
        node.meta["is_new"] = is_mutating(node.target)
        node.target = target


def _reasons_to_leave(
    whole: GraphModule, calls: Iterable[Node], symbols: Symbols
) -> dict[Node, str]:
    """An op's results go where the op goes, with no reason of their own."""
    reasons: dict[Node, str] = {}
    for node in calls:
        if node.target is operator.getitem:
            if node.args[0] in reasons:
                reasons[node] = ""
        elif reason := _reason_to_leave(whole, node, symbols):
            reasons[node] = reason
    return reasons


def _reason_to_leave(whole: GraphModule, node: Node, symbols: Symbols) -> str | None:
    name = getattr(node.target, "__name__", "")
    if name.startswith("as_strided"):
        return "it depends on how its operand lies in memory"
    if name.startswith("wrap_with_"):
        body = getattr(whole, str(node.all_input_nodes[0].target))
        inside = [inner for inner in body.graph.nodes if inner.op == "call_function"]
        return next(iter(_reasons_to_leave(body, inside, symbols).values()), None)
    return why_unsupported(node, symbols)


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
            self.copies[node] = self.graph.node_copy(node, self._copy_of)

    def _copy_of(self, node: Node) -> Node:
        if node not in self.copies:
            self.copy([node])
        return self.copies[node]


def _compile_run(
    whole: GraphModule,
    run: list[Node],
    live: set[Node],
    sizes: set[Node],
    outer: _Copier,
    compile: Compile,
    report: Report,
) -> list[Node]:
    """Add a call of `run` to `outer`, and give the nodes that PyTorch must run after it."""
    results, views = _needed_outside(run, live)
    if not results:
        return run
    members, inner = set(run), _Copier()
    sources = dict.fromkeys(s for node in run for s in _read_by(node, sizes) if s not in members)
    inputs = [source for source in sources if source.op != "get_attr"]
    inner.copies = {source: inner.graph.placeholder(source.name) for source in inputs}
    inner.copy([*(source for source in sources if source.op == "get_attr"), *run])
    inner.graph.output(tuple(inner.copies[node] for node in results))
    fakes = [source.meta["val"] for source in inputs]
    dynamic = [
        {axis: Dim.AUTO for axis, n in enumerate(x.shape) if not isinstance(n, int)} or None
        if isinstance(x, Tensor)
        else None
        for x in fakes
    ]
    layouts = [_layout(node.meta["val"]) for node in results]
    compile = partial(compile, dynamic=dynamic if any(dynamic) else None)
    segment = _Segment(GraphModule(whole, inner.graph).eval(), layouts, compile, report)
    call = outer.graph.call_function(segment.run, tuple(outer.copies[node] for node in inputs))
    for position, node in enumerate(results):
        outer.copies[node] = outer.graph.call_function(operator.getitem, (call, position))
    return views


def _read_by(node: Node, sizes: set[Node]) -> Iterator[Node]:
    """Its operands, with a size replaced by the tensors that it comes from."""
    for source in node.all_input_nodes:
        yield from _read_by(source, sizes) if source in sizes else [source]


def _layout(fake: Tensor) -> list[int]:
    """The axes from outermost to innermost."""
    strides = [n if isinstance(n, int) else n.node.hint for n in fake.stride()]
    return sorted(range(fake.dim()), key=lambda axis: -strides[axis])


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
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return {address_of(value.untyped_storage()) for value in values if isinstance(value, Tensor)}


class _Segment:
    """Compiles on its first call, so that it is verified on real values."""

    def __init__(
        self, model: GraphModule, layouts: list[list[int]], compile: Compile, report: Report
    ) -> None:
        self._model, self._layouts = model, layouts
        self._compile, self._report = compile, report
        self._runner: Callable[..., Any] | None = None

    def run(self, *inputs: Tensor) -> list[Tensor]:
        if self._runner is None:
            try:
                with as_refusal(but=InputError):
                    self._runner = self._compile(self._model, inputs)
            except UnsupportedError as error:
                self._report(f"a part of a graph: {error}")
                self._runner = self._model
        return list(map(_in_layout, self._runner(*inputs), self._layouts))


def _in_layout(tensor: Tensor, layout: list[int]) -> Tensor:
    """Later views were traced for eager's layout, and may be impossible in another."""
    if layout == sorted(layout) and tensor.is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype).copy_(tensor)
