"""Replaces a method on one module, which keeps its class, and takes such methods away again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module

from itc_mlir.importers.torch.copying import stand_in
from itc_mlir.pytorch.weight_watch import WeightWatch, is_watchable

_Model = TypeVar("_Model", bound=Module)
_is_off = ContextVar("is_off", default=False)


def patch(module: Module, name: str, method: Callable[..., Any]) -> None:
    """`method(module, original, *args, **kwargs)` is called, but the signature stays the same."""
    original = getattr(type(module), name)

    @wraps(original)
    def patched(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_off.get() or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        return method(self, MethodType(original, self), *args, **kwargs)

    vars(patched)["is_accelerated"] = True
    setattr(module, name, MethodType(patched, module))


@contextmanager
def in_pytorch() -> Iterator[None]:
    reset = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(reset)


def bare(model: _Model) -> _Model:
    """A copy without patches, which shares only the parameters."""
    twin: Any = stand_in(model, own_tensors=True)
    for module in twin.modules():
        for name, value in [*vars(module).items()]:
            if isinstance(value, MethodType) and getattr(value, "is_accelerated", False):
                del module.__dict__[name]
    return twin


class ModuleWatch:
    """Notices a change to a module's weights, submodules, hooks or modes."""

    def __init__(self, module: Module) -> None:
        self._modules = [*module.modules()]
        self._tensors = [*filter(is_watchable, (*module.parameters(), *module.buffers()))]
        self._weights, self._structure = WeightWatch(self._tensors), self._held()
        self.is_training = any(inner.training for inner in self._modules)

    def is_current(self) -> bool:
        return self._held() == self._structure and self._weights.matches(self._tensors)

    def _held(self) -> list[Any]:
        registries = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
        attributes = [*map(vars, self._modules)]
        held = [id(x) for own in attributes for name in registries for x in own[name].values()]
        return held + [own["training"] for own in attributes]
