"""Which in-place ops can be read as their pure forms, so that no second trace is needed."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from itc_mlir.importers.torch.decomposition import is_mutating
from itc_mlir.importers.torch.private import (
    OpOverload,
    is_composite,
    name_of,
    overload_of,
    schema_of,
    with_graph,
)

_IN_PLACE = """
    add_ sub_ mul_ div_ clamp_ relu_ relu6_ hardtanh_ leaky_relu_ elu_ gelu_ silu_ mish_ sigmoid_
    tanh_ hardswish_ hardsigmoid_ dropout_
""".split()  # noqa: SIM905

# A composite op may return its input, as dropout does, without saying so in its schema.
_COMPOSITES_THAT_ALLOCATE = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul
    batch_norm group_norm instance_norm layer_norm max_pool2d relu6
""".split()  # noqa: SIM905

_REARRANGING = "reshape view flatten unflatten permute transpose contiguous dropout".split()  # noqa: SIM905

_COPIED_ARGUMENT: dict[Any, int] = {
    torch.ops.aten.copy.default: 1,
    torch.ops.aten._to_copy.default: 0,
    torch.ops.aten.alias.default: 0,
    torch.ops.aten.clone.default: 0,
}


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program with no write that `pure_target` leaves standing."""
    if not any(is_mutating(pure_target(node)) for node in _all_nodes(program.graph_module)):
        return program
    module = copy.deepcopy(program.graph_module)
    for node in _all_nodes(module):
        # Eager dropout returns its input, so a later write reaches both. Export's would copy it.
        if node.target is torch.ops.aten.dropout.default and not all(node.args[1:]):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    for part in _graph_modules(module):
        part.recompile()
    return with_graph(program, module).run_decompositions({})


def direct_writers(program: ExportedProgram) -> list[str]:
    """The names of the ops that write straight to an input or to the model's state."""
    names = {
        str(node.target.overloadpacket)
        for node in program.graph.nodes
        if isinstance(node.target, OpOverload)
        for formal, arg in zip(schema_of(node.target).arguments, node.args, strict=False)
        if formal.is_write and isinstance(arg, Node) and arg.op == "placeholder"
    }
    return sorted(names)


def copied_from(node: Node) -> Node:
    """The node's source, past copies that change no value, as in `self.b = self.b.to("cpu")`."""
    while node.target in _COPIED_ARGUMENT:
        source: Any = node.args[_COPIED_ARGUMENT[node.target]]
        before, after = source.meta["val"], node.meta["val"]
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            break
        node = source
    return node


def _graph_modules(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def _all_nodes(module: GraphModule) -> list[Node]:
    return [node for part in _graph_modules(module) for node in part.graph.nodes]


def pure_target(node: Node) -> Any:
    """The node's op, or its pure form where nothing else can observe the write."""
    op = node.target
    if op is torch.ops.aten.detach_.default:
        return torch.ops.aten.detach.default
    if not isinstance(op, OpOverload) or op.namespace != "aten" or name_of(op) not in _IN_PLACE:
        return op
    written = node.args[0]
    dtypes = {getattr(source.meta.get("val"), "dtype", None) for source in node.all_input_nodes}
    if not (isinstance(written, Node) and _is_private(written) and len(dtypes) == 1):
        return op
    return getattr(getattr(torch.ops.aten, name_of(op)[:-1]), overload_of(op), op)


def _is_private(node: Node) -> bool:
    """Whether the node's memory is new and has one reader."""
    op = node.target
    readers = [user for user in node.users if user.target is not torch.ops.aten.sym_size.int]
    if len(readers) != 1 or not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    if name_of(op) in _REARRANGING:
        return isinstance(source := node.args[0], Node) and _is_private(source)
    # An earlier in-place op is judged on its own, and is then as good as its pure form.
    if name_of(op) in _IN_PLACE or name_of(op) in _COMPOSITES_THAT_ALLOCATE:
        return True
    aliases = any(result.alias_info for result in schema_of(op).returns)
    return not (aliases or is_composite(op) or op is torch.ops.aten._unsafe_view.default)
