"""Describes how tensors are nested in a model's arguments and results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, Literal

import msgspec

from itc_mlir.support.errors import InputError


class Tree(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor, a Python constant, or a container of more trees."""

    kind: Literal["tensor", "constant", "tuple", "list", "dict"]
    children: tuple["Tree", ...] = ()
    keys: tuple[str | int, ...] = ()
    constant: str = "null"
    """As Python's JSON, which also has NaN and infinity."""

    def __post_init__(self) -> None:
        if len(self.keys) != (len(self.children) if self.kind == "dict" else 0):
            raise ValueError("a dict must have one key for each child")
        json.loads(self.constant)

    @property
    def tensor_count(self) -> int:
        return (self.kind == "tensor") + sum(child.tensor_count for child in self.children)

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return json.loads(self.constant)
        children = [child.build(tensors) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, children, strict=True))
        return tuple(children) if self.kind == "tuple" else children

    def tensors_in(self, value: Any, place: str) -> list[Any]:
        """The tensors of a value that is arranged like this tree."""
        if self.kind == "tensor":
            return [value]
        if is_dataclass(type(value)) and not isinstance(value, Mapping):
            value = {name: member for name, member in vars(value).items() if member is not None}
        if self.kind == "constant":
            expected = json.loads(self.constant)
            if repr(value) != repr(expected):
                raise InputError(f"{place} was compiled in as {expected!r}, but is {value!r}")
            return []
        keys = self.keys or range(len(self.children))
        if self.kind == "dict":
            if not isinstance(value, Mapping) or value.keys() != set(keys):
                raise InputError(f"{place} must be a dict with the keys {list(keys)}")
        elif not isinstance(value, tuple | list) or len(value) != len(keys):
            raise InputError(f"{place} must be a {self.kind} of {len(keys)}")
        return [
            tensor
            for key, child in zip(keys, self.children, strict=True)
            for tensor in child.tensors_in(value[key], f"{place}[{key!r}]")  # pyright: ignore
        ]


class Signature(msgspec.Struct, frozen=True):
    """One variant's arguments, in the order of its program's inputs, and its result."""

    names: tuple[str, ...]
    arguments: tuple[Tree, ...]
    positional: int
    """How many of the arguments may be given by position."""
    result: Tree

    def __post_init__(self) -> None:
        if len(self.names) != len(self.arguments):
            raise ValueError("each argument must have a name")

    @property
    def tensor_names(self) -> list[str]:
        """For each input of the program, the argument that holds it."""
        pairs = zip(self.names, self.arguments, strict=True)
        return [name for name, tree in pairs for _ in range(tree.tensor_count)]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name. One that holds no tensor may be left out."""
        keywords = f"; pass {', '.join(self.names[self.positional :])} by name"
        if len(args) > self.positional:
            hint = keywords if self.positional < len(self.names) else ""
            raise InputError(
                f"the model takes {self.positional} inputs by position, not {len(args)}{hint}"
            )
        given = by_name(self.names, args, kwargs)
        if unknown := [name for name in kwargs if name not in self.names]:
            raise InputError(
                f"input {unknown[0]} is unknown: the model takes {', '.join(self.names)}"
            )
        trees = dict(zip(self.names, self.arguments, strict=True))
        fixed = {
            name: tree.build(iter(())) for name, tree in trees.items() if not tree.tensor_count
        }
        bound = fixed | given
        if missing := [name for name in self.names if name not in bound]:
            raise InputError(f"the call lacks the input {', '.join(missing)}")
        return bound

    def tensors_in(self, bound: Mapping[str, Any]) -> list[Any]:
        return [
            tensor
            for name, tree in zip(self.names, self.arguments, strict=True)
            for tensor in tree.tensors_in(bound[name], f"input {name}")
        ]


def flat_signature(names: Sequence[str], inputs: int, outputs: int) -> Signature:
    """The signature of an xDSL module: only tensors, with several results in a tuple."""
    tensor = Tree("tensor")
    result = tensor if outputs == 1 else Tree("tuple", (tensor,) * outputs)
    return Signature(distinct_names(names, inputs), (tensor,) * inputs, inputs, result)


def distinct_names(names: Sequence[str], count: int) -> tuple[str, ...]:
    """`count` names. The position stands in for one that is missing or repeated."""
    padded = [*names, *[""] * count][:count]
    return tuple(n if n and padded.count(n) == 1 else str(i) for i, n in enumerate(padded))


def by_name(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments. Those that come by position are named by `distinct_names`."""
    given = dict(zip(distinct_names(parameters, len(args)), args, strict=True))
    if twice := [name for name in kwargs if name in given]:
        raise InputError(
            f"input {twice[0]} is given twice: the model takes {', '.join(parameters)}"
        )
    return given | dict(kwargs)


def in_order(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The inputs of a module, of which the later ones may be given by name."""
    signature = flat_signature(names, len(names), 1)
    return signature.tensors_in(signature.bind(args, kwargs))
