"""The arguments of a call to a PyTorch model, and whether they fit the example's."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from itc_mlir.importers.torch.copying import WRAPPED
from itc_mlir.importers.torch.examples import eager_result
from itc_mlir.pytorch.tensors import ArrayValue, dense_tensor
from itc_mlir.support.errors import InputError


@dataclass(frozen=True)
class Arguments:
    """Flattened arguments, in which every array has become a dense tensor."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    wants_arrays: bool

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
        wants_arrays = not any(isinstance(leaf, Tensor) for leaf in leaves) and any(
            isinstance(leaf, ArrayValue) for leaf in leaves
        )
        dense = [
            dense_tensor(leaf, f"input {index}") if isinstance(leaf, Tensor | ArrayValue) else leaf
            for index, leaf in enumerate(leaves)
        ]
        return cls(dense, structure, wants_arrays)

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors()]

    def unflattened(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.leaves, self.structure)

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([tuple(tensor.shape) for tensor in self.tensors()])

    def fixed(self) -> Hashable:
        """All but the shapes. Leaves that are not tensors are compiled in by value."""
        leaves = ((x.dim(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in self.leaves)
        return self.structure, tuple(leaves)

    def tensor_places(self) -> list[str]:
        return [place for place, kind in self.kinds().items() if kind.startswith("a tensor")]

    def kinds(self) -> dict[str, str]:
        """For each leaf's place, what no later call may change."""
        places, _ = pytree.tree_flatten_with_path(self.unflattened())
        return {_place(path): _kind(leaf) for path, leaf in places}


class CallForm:
    """What the example fixed: each tensor's dtype and rank, unless it is None or left out."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._positional = positional_names(model)
        self._count, self._keywords = len(args), list(kwargs)
        self._kinds = Arguments.of(args, kwargs).kinds()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """The call, with each argument passed in the way and the order of the example's."""
        if len(args) != self._count and max(len(args), self._count) <= len(self._positional):
            named = dict(zip(self._positional, args, strict=False)) | dict(kwargs)
            leading = self._positional[: self._count]
            if len(named) == len(args) + len(kwargs) and named.keys() >= set(leading):
                args, kwargs = [named.pop(name) for name in leading], named
        order = [name for name in self._keywords if name in kwargs]
        return Arguments.of(args, dict.fromkeys(order) | dict(kwargs))

    def check(self, call: Arguments, model: Any) -> None:
        """An argument may come, go or be None, if the model itself takes that."""
        (args, kwargs), given = call.unflattened(), call.kinds()
        places = self._kinds | given
        pairs = {at: (self._kinds.get(at, "absent"), given.get(at, "absent")) for at in places}
        changes = {place: pair for place, pair in pairs.items() if pair[0] != pair[1]}
        if not changes:
            return
        if all({"absent", "None"} & set(pair) for pair in changes.values()):
            with suppress(InputError):
                eager_result(model, args, kwargs)
                return
        if len(args) != self._count or kwargs.keys() != set(self._keywords):
            raise InputError(
                f"the model was compiled for {_arguments(self._count, self._keywords)}, "
                f"but got {_arguments(len(args), list(kwargs))}"
            )
        faults = (f"{place} must be {old}, but is {new}" for place, (old, new) in changes.items())
        raise InputError("; ".join(faults))


def positional_names(model: Any) -> list[str]:
    """The leading parameters of `forward` that can be given by position or by name."""
    parameters = inspect.signature(getattr(model, WRAPPED, model).forward).parameters.values()
    return [p.name for p in takewhile(lambda p: p.kind is p.POSITIONAL_OR_KEYWORD, parameters)]


def _arguments(count: int, keywords: Sequence[str]) -> str:
    positional = f"{count} positional argument{'' if count == 1 else 's'}"
    return f"{positional} and {', '.join(keywords)}" if keywords else positional


def _place(path: pytree.KeyPath) -> str:
    argument = pytree.keystr(path[1:2])[1:-1]
    return f"input {argument}{pytree.keystr(path[2:])}"


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"a tensor of {str(leaf.dtype).removeprefix('torch.')} with rank {leaf.dim()}"
    return "None" if leaf is None else f"a Python {type(leaf).__name__}"
