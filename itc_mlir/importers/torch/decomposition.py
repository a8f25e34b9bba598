"""Expands an op that has no converter into simpler ones, by PyTorch's own definitions.

Only the nodes that need it are traced, one level at a time and once per signature. That is several
times faster than decomposing the whole program, and a refusal can name the op that the user wrote.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from itc_mlir.importers.torch.private import (
    FakeTensorMode,
    FunctionalTensorMode,
    OpOverload,
    decomposition_table,
    dispatch_functionalize,
    is_composite,
    pytree,
    schema_of,
)
from itc_mlir.support.errors import UnsupportedError

NEVER_DECOMPOSED = {
    "aten.multi_margin_loss": "its decomposition treats NaN and infinity differently",
    "aten.multilabel_margin_loss_forward": "its decomposition treats NaN and infinity differently",
    "aten.resize": "it exposes memory that lies outside the tensor",
    "aten.resize_as": "it exposes memory that lies outside the tensor",
}
"""Ops whose decompositions do not give what eager PyTorch gives, and the reason to show."""

Traced = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


def is_mutating(op: Any) -> bool:
    return isinstance(op, OpOverload) and schema_of(op).is_mutable


class Decomposer:
    def __init__(self) -> None:
        self._traces: dict[str, GraphModule] = {}

    def expand(self, op: OpOverload, args: Any, kwargs: Any) -> GraphModule:
        """A graph from the tensors and symbolic numbers of a fake call to the op's flat results."""
        leaves, spec = pytree.tree_flatten(([*map(_mutable, args)], dict(kwargs)))
        described = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]
        signature = repr((op, spec, described))
        if signature not in self._traces:
            self._traces[signature] = _trace(_definition(op), leaves, spec)
        return self._traces[signature]


def _mutable(arg: Any) -> Any:
    """FX freezes its lists, but some decompositions edit theirs."""
    return list(arg) if isinstance(arg, list) else arg


def _definition(op: OpOverload) -> Callable[..., Any]:
    if reason := NEVER_DECOMPOSED.get(str(op.overloadpacket)):
        raise UnsupportedError(reason)
    if is_composite(op):
        return op.decompose
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise UnsupportedError("its result is random")
    if op not in decomposition_table:
        raise UnsupportedError("")
    return decomposition_table[op]


def _trace(definition: Callable[..., Any], leaves: list[Any], spec: pytree.TreeSpec) -> GraphModule:
    def on_tensors(*tensors: Any) -> list[Any]:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Traced) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, spec)
        results = definition(*args, **kwargs)
        if results is NotImplemented:
            raise UnsupportedError("")
        return pytree.tree_leaves(results)

    inputs = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    numbers = [n for x in inputs for n in (x.shape if isinstance(x, torch.Tensor) else [x])]
    environment = next((n.node.shape_env for n in numbers if not isinstance(n, int)), None)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment), torch.no_grad():
        fakes = [
            torch.empty(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x
            for x in inputs
        ]
        traced = make_fx(on_tensors)(*fakes)
        if any(is_mutating(node.target) for node in traced.graph.nodes):
            traced = make_fx(dispatch_functionalize(on_tensors, FunctionalTensorMode()))(*fakes)
    return traced
