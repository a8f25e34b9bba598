"""A PyTorch call's structure as the plain data that an artifact keeps."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from itc_mlir.importers.torch.examples import COMPLEX, TENSOR
from itc_mlir.importers.torch.private import pytree
from itc_mlir.runtime.signature import Signature, Tree, distinct_names
from itc_mlir.support.errors import UnsupportedError


def saved_signature(
    parameters: Sequence[str],
    arguments: tuple[pytree.TreeSpec, Sequence[Any]],
    result: tuple[pytree.TreeSpec, Sequence[Any]],
) -> Signature:
    """From the names of `forward`'s parameters, and the structure and leaves of a call."""
    args, kwargs = _tree(*arguments).children
    count = len(args.children)
    keywords = [str(key) for key in kwargs.keys]
    # A position means one thing only as far as the example has its keywords in `forward`'s order.
    declared = [name for name in parameters if name in keywords]
    declared += [name for name in keywords if name not in parameters]
    agreed = list(takewhile(lambda pair: pair[0] == pair[1], zip(keywords, declared, strict=True)))
    return Signature(
        names=(*distinct_names(parameters, count), *keywords),
        arguments=args.children + kwargs.children,
        positional=count + len(agreed),
        result=_tree(*result),
    )


def _tree(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> Tree:
    if spec.is_leaf():
        return _leaf(leaves[0])
    children, start = list[Tree](), 0
    for child in spec.children():
        children.append(_tree(child, leaves[start : start + child.num_leaves]))
        start += child.num_leaves
    kind, context = spec.type, spec.context
    if kind is list:
        return Tree("list", tuple(children))
    keys = _keys(kind, context, len(children))
    if keys is None:
        return Tree("tuple", tuple(children))
    if not all(isinstance(key, str | int) for key in keys):
        raise UnsupportedError(f"a saved dict's keys must be strings or integers, unlike {keys}")
    return Tree("dict", tuple(children), tuple(keys))


def _keys(kind: Any, context: Any, count: int) -> list[Any] | None:
    """Of a mapping or a dataclass, whose pytree context is its keys or has them as a member."""
    if not isinstance(kind, type) or not (
        issubclass(kind, Mapping) or hasattr(kind, "__dataclass_fields__")
    ):
        return None
    members = context if isinstance(context, list | tuple) else ()
    lists = (keys for keys in (*members, context) if isinstance(keys, list))
    return next((keys for keys in lists if len(keys) == count), None)


def _leaf(value: Any) -> Tree:
    if value is TENSOR or value is COMPLEX:
        return Tree("tensor")
    if not isinstance(value, bool | int | float | str | None):
        raise UnsupportedError(f"a saved model cannot take or give a {type(value).__name__}")
    return Tree("constant", constant=json.dumps(value))
