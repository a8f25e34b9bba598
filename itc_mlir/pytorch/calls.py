"""The arguments of a call to a PyTorch model, and whether they fit the example's."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from itc_mlir.importers.torch.copying import WRAPPED
from itc_mlir.importers.torch.examples import eager_result
from itc_mlir.importers.torch.private import pytree
from itc_mlir.pytorch.tensors import ArrayValue, dense_tensor
from itc_mlir.runtime.signature import by_name
from itc_mlir.support.errors import InputError

_TENSORS = Tensor | ArrayValue
_FLAT = frozenset({Tensor, bool, int, float, str, type(None)})


class Structure(NamedTuple):
    """Of `(args, kwargs)`."""

    spec: pytree.TreeSpec
    key: Hashable
    """It is quicker to hash and to compare than `spec`."""


def flattened(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Structure]:
    leaves = [*args, *kwargs.values()]
    if _FLAT.issuperset(map(type, leaves)):
        return leaves, _flat_structure(len(args), *kwargs)
    leaves, spec = pytree.tree_flatten((tuple(args), dict(kwargs)))
    is_flat = spec == (flat := _flat_structure(len(args), *kwargs)).spec
    return leaves, flat if is_flat else Structure(spec, spec)


@lru_cache(maxsize=256)
def _flat_structure(count: int, *keywords: str) -> Structure:
    spec = pytree.tree_structure(((0,) * count, dict.fromkeys(keywords, 0)))
    return Structure(spec, (count, *keywords))


@dataclass(frozen=True)
class Arguments:
    """Flattened arguments, in which every array has become a dense tensor."""

    leaves: list[Any]
    structure: Structure
    wants_arrays: bool
    fixed: Hashable
    """All but the shapes. Leaves that are not tensors are compiled in by value."""

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        return cls.of_leaves(*flattened(args, kwargs))

    @classmethod
    def of_leaves(cls, leaves: list[Any], structure: Structure) -> "Arguments":
        given = [leaf for leaf in leaves if isinstance(leaf, _TENSORS)]
        wants_arrays = bool(given) and not any(isinstance(leaf, Tensor) for leaf in given)
        dense = [
            dense_tensor(leaf, f"input {index}") if isinstance(leaf, _TENSORS) else leaf
            for index, leaf in enumerate(leaves)
        ]
        kinds = [(x.dim(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in dense]
        return cls(dense, structure, wants_arrays, (structure.key, *kinds))

    def cloned(self) -> "Arguments":
        return replace(
            self, leaves=[x.clone() if isinstance(x, Tensor) else x for x in self.leaves]
        )

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors()]

    def unflattened(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.leaves, self.structure.spec)

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([tuple(tensor.shape) for tensor in self.tensors()])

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
            named, leading = (
                by_name(self._positional, args, kwargs),
                self._positional[: self._count],
            )
            if named.keys() >= set(leading):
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
