"""A snapshot of a PyTorch model: a copy that shares its weights.

Tracing and `forward` change the copy, so the user's model stays as it was and other threads can go
on running it. Nor does a later change to the model's attributes reach the copy.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from itc_mlir.importers.torch.private import HOOKS, REGISTRIES

WRAPPED = "itc_wrapped"
"""The name under which a wrapper of ours holds the user's model. Paths leave it out."""

ORIGINAL = "itc_original"
"""The slot in which a stand-in holds its model."""

Slot = tuple[Any, Any]
"""A container, and a key in it."""

_MAPPINGS, _SEQUENCES = (dict, OrderedDict, defaultdict), (list, deque)


class Wrapper(Module):
    """A base for modules that change what a model gives."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_submodule(WRAPPED)(*args, **kwargs)


def snapshot(model: Module, own_tensors: bool = False) -> Module:
    """With `own_tensors` it shares only the parameters, so it may write to the rest."""
    return _Copier(own_tensors).copy(model)


def without_own_hooks(model: Module) -> Module:
    """A snapshot of what `model.forward` does, since whoever calls that runs the hooks."""
    vars(twin := snapshot(model)).update({name: OrderedDict() for name in HOOKS})
    return twin


def original_of(value: Any) -> Any:
    """The model that a stand-in stands for, and any other value as it is."""
    is_stand_in = issubclass(kind := type(value), Module) and hasattr(kind, ORIGINAL)
    return getattr(value, ORIGINAL) if is_stand_in else value


def users_path(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != WRAPPED)


def slots_of(model: Module) -> dict[str, Slot]:
    """Where the model keeps each attribute and each member of one, by its path."""
    found, seen = dict[str, Slot](), set[int]()

    def visit(value: Any, path: str) -> None:
        members = vars(value) if _has_attributes(value) else value
        if id(value) not in seen:
            seen.add(id(value))
            for key in _keys(members):
                is_registry = isinstance(value, Module) and key in REGISTRIES
                inner = path if is_registry else f"{path}.{key}".lstrip(".")
                if not is_registry:
                    found[inner] = members, key
                visit(members[key], inner)

    visit(model, "")
    return found


def attributes_of(model: Module) -> dict[str, Any]:
    return {path: container[key] for path, (container, key) in slots_of(model).items()}


def _keys(container: Any) -> Iterator[Any]:
    if type(container) in _MAPPINGS:
        yield from list(container)
    elif type(container) in (*_SEQUENCES, tuple):
        yield from range(len(container))


def _has_attributes(value: Any) -> bool:
    """Other objects may be anything, such as a connection, so they are shared."""
    is_record = is_dataclass(type(value)) or type(value) is SimpleNamespace
    return isinstance(value, Module) or (is_record and hasattr(value, "__dict__"))


class _Copier:
    def __init__(self, own_tensors: bool) -> None:
        self._own_tensors, self._copies = own_tensors, dict[int, Any]()

    def copy(self, value: Any) -> Any:
        kind = type(value := original_of(value))
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind in _MAPPINGS:
            twin = self._noted(value, copy.copy(value))
            twin.clear()
            twin.update((self.copy(key), self.copy(item)) for key, item in list(value.items()))
        elif kind in (*_SEQUENCES, set):
            twin = self._noted(value, copy.copy(value))
            twin.clear()
            (twin.update if kind is set else twin.extend)(map(self.copy, list(value)))
        elif _has_attributes(value):
            base: Any = object if isinstance(value, Module) else kind
            twin = self._noted(value, base.__new__(kind))
            vars(twin).update(self.copy(vars(value)))
        else:
            twin = self._noted(value, self._rebuilt(value))
        return twin

    def _noted(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = twin
        return twin

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if kind is partial and any(isinstance(arg, Module) for arg in value.args):
            twin = partial(value.func, *self.copy(value.args), **value.keywords)
            vars(twin).update(vars(value))
            return twin
        if kind is FunctionType and any(map(_holds_a_module, value.__closure__ or ())):
            return self._function(value)
        is_own = self._own_tensors and isinstance(value, Tensor)
        return value.detach().clone() if is_own and not isinstance(value, Parameter) else value

    def _function(self, function: Any) -> FunctionType:
        """A closure over a part of the model must see the copy's."""
        cells = tuple(CellType() if _holds_a_module(c) else c for c in function.__closure__)
        twin = FunctionType(function.__code__, function.__globals__, None, None, cells)
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        vars(self._noted(function, twin)).update(vars(function))
        for old, new in zip(function.__closure__, cells, strict=True):
            if new is not old:
                new.cell_contents = self.copy(old.cell_contents)
        return twin


def _holds_a_module(cell: CellType) -> bool:
    return cell != CellType() and isinstance(
        getattr(cell.cell_contents, "__self__", cell.cell_contents), Module
    )
