"""Keeps a trace from changing the user's model, and notices the writes that export would miss."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from itc_mlir.errors import UnsupportedError


@contextmanager
def isolated(model: torch.nn.Module) -> Iterator[set[str]]:
    """Undo what `forward` does to the model. Gives the names of the tensors that it replaced."""
    replaced, after = set[str](), dict[str, torch.Tensor]()
    with ExitStack() as undo:
        for container in _containers(model):
            undo.callback(_refill, container, copy.copy(container))
        for attributes in map(vars, model.modules()):
            # Export swaps parameters and buffers for fakes, but would write to plain tensors.
            attributes.update({name: x.detach().clone() for name, x in _tensors(attributes)})
        before = _tensor_attributes(model)
        if before:
            model.register_forward_hook(lambda *_: after.update(_tensor_attributes(model)))
        with _DataAttribute():
            yield replaced
    replaced.update(name for name, old in before.items() if _differs(old, after.get(name)))


def _containers(model: torch.nn.Module) -> list[Any]:
    """Each module's attributes, and the plain lists, dicts and sets inside them."""
    found: dict[int, Any] = {}
    pending: list[Any] = [vars(module) for module in model.modules()]
    while pending:
        item = pending.pop()
        if type(item) in (list, dict, OrderedDict, set) and id(item) not in found:
            found[id(item)] = item
            pending.extend(item.values() if isinstance(item, dict) else item)
    return list(found.values())


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _tensors(attributes: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(name, x) for name, x in attributes.items() if isinstance(x, torch.Tensor)]


def _tensor_attributes(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in _tensors(vars(module))
    }


def _differs(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    """False for the common `self.table = self.table.to(x)`, which keeps no history."""
    if not isinstance(new, FakeTensor) or new.dtype != old.dtype:
        return False
    traced = new.fake_mode.from_tensor(old, static_shapes=True)
    return new.untyped_storage() is not traced.untyped_storage()


class _DataAttribute(TorchFunctionMode):
    """Export loses track of a tensor's `.data`, and silently skips an assignment to it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch._C.TensorBase.data:
            if func.__name__ == "__set__":
                raise UnsupportedError("the model assigns to a tensor's .data: use copy_() instead")
            return args[0].detach()
        return func(*args, **(kwargs or {}))
