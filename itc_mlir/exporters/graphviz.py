"""A module's data flow, as a graph for Graphviz."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from itc_mlir.dialects.origin import origins_at


@dataclass(frozen=True)
class ViewOpGraph(ModulePass):
    """Print the ops and the values between them to stderr, in Graphviz's language."""

    name = "view-op-graph"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        nodes = dict[Operation | Block, str]()
        print("digraph G {", "node [shape = box];", *_nodes(op, nodes), sep="\n", file=sys.stderr)
        for reader in op.walk():
            for value in reader.operands:
                edge = f"{nodes[value.owner]} -> {nodes[reader]} [label = {_quoted(value.type)}];"
                print(edge, file=sys.stderr)
        print("}", file=sys.stderr)


def _nodes(op: Operation, nodes: dict[Operation | Block, str]) -> Iterator[str]:
    """An op with regions is a cluster, and its node stands for its arguments and results too."""
    node = nodes[op] = f"v{len(nodes)}"
    name = getattr(op.properties.get("sym_name"), "data", "")
    label = _quoted(op.name, name or next((x.module for x in origins_at(op.location)), ""))
    yield from [f"subgraph cluster_{node} {{"] if op.regions else []
    yield f"{node} [label = {label}];"
    for block in (block for region in op.regions for block in region.blocks):
        nodes[block] = node
        for inner in block.ops:
            yield from _nodes(inner, nodes)
    yield from ["}"] if op.regions else []


def _quoted(*lines: object) -> str:
    text = "\n".join(filter(None, map(str, lines)))
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
