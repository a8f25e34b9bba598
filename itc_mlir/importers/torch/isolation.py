"""Keeps a trace from changing the user's model, and notices the state that export would freeze."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from itc_mlir.importers.torch.copying import attributes_of, snapshot, users_path
from itc_mlir.importers.torch.examples import (
    eager_result,
    other_values,
    register_dataclasses,
    run_in_place,
)
from itc_mlir.importers.torch.private import BUFFERS, PARAMETERS, TensorBase, pytree
from itc_mlir.support.errors import InputError, StateError, UnsupportedError

_PLAIN = (bool, int, float, str)


@dataclass
class Isolated:
    model: torch.nn.Module
    """The copy to trace."""
    changed: list[str] = field(default_factory=list)
    """The attributes that `forward` has set."""


@contextmanager
def isolated(model: torch.nn.Module) -> Iterator[Isolated]:
    twin, before = Isolated(snapshot(model)), dict[str, Any]()
    aliases = dict[int, Tensor]()
    for attributes in map(vars, twin.model.modules()):
        # Export leaves a weak reference to each tensor, which would forbid `swap_tensors` on it.
        for registry in attributes[PARAMETERS], attributes[BUFFERS]:
            for name, tensor in [*registry.items()]:
                if type(tensor) in (Tensor, Parameter):
                    registry[name] = aliases.setdefault(id(tensor), _alias(tensor))
        # Export swaps parameters and buffers for fakes, but would write to plain tensors.
        attributes.update(
            {n: x.detach().clone() for n, x in attributes.items() if torch.is_tensor(x)}
        )

    def note_changes(module: torch.nn.Module, _: Any, result: Any) -> None:
        register_dataclasses(result)
        twin.changed += _changed(before, attributes_of(module))

    twin.model.register_forward_pre_hook(lambda module, _: before.update(attributes_of(module)))
    twin.model.register_forward_hook(note_changes)
    with _DataAttribute():
        yield twin


def _alias(tensor: Tensor) -> Tensor:
    alias = tensor.detach()
    alias = Parameter(alias, tensor.requires_grad) if isinstance(tensor, Parameter) else alias
    vars(alias).update(vars(tensor))
    return alias


def refuse_history(model: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """Refuse a model if an attribute of it counts, or if a call changes the next one's result.

    A cached table, or a result that is kept for inspection, does neither.
    """
    used = snapshot(model, own_tensors=True)
    start, expected = attributes_of(used), eager_result(model, args, kwargs)
    try:
        run_in_place(used, *pytree.tree_map_only(Tensor, other_values, (args, kwargs)))
    except InputError:
        run_in_place(used, *pytree.tree_map_only(Tensor, torch.clone, (args, kwargs)))
    between = attributes_of(used)
    try:
        result = run_in_place(used, *pytree.tree_map_only(Tensor, torch.clone, (args, kwargs)))
        torch.testing.assert_close(_tensors(result), _tensors(expected), equal_nan=True)
        end = attributes_of(used)
        state = [p for p in _changed(between, end) if p in between and isinstance(end[p], _PLAIN)]
    except (AssertionError, InputError):
        changed = [*_overwritten(attributes_of(model), start), *_changed(start, between)]
        state = [path for path in changed if path in start] or changed
    if state:
        names = ", ".join(repr(users_path(path)) for path in state[:3])
        raise StateError(
            f"the model keeps its state {names} between calls\n"
            "hint: itc.compile follows state that is a tensor of one shape from the start, such as "
            "a buffer of zeros; or pass the state in, and return the new one"
        )


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def is_same(old: Any, new: Any) -> bool:
        return old is new or (isinstance(new, _PLAIN) and type(old) is type(new) and old == new)

    return [
        path
        for path, value in after.items()
        # A recurrent layer lists its weights anew, which under a trace are fakes.
        if not is_same(before.get(path, ...), value) and "_flat_weight" not in path
    ]


def _overwritten(originals: dict[str, Any], copies: dict[str, Any]) -> list[str]:
    tensors = {path: x for path, x in copies.items() if type(x) is Tensor and path in originals}
    return [p for p, x in tensors.items() if not x.isclose(originals[p], 0, 0, True).all()]


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


class _DataAttribute(TorchFunctionMode):
    """Export loses track of a tensor's `.data`, and silently skips an assignment to it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is TensorBase.data:
            if func.__name__ == "__set__":
                raise UnsupportedError("the model assigns to a tensor's .data: use copy_() instead")
            return args[0].detach()
        return func(*args, **(kwargs or {}))
