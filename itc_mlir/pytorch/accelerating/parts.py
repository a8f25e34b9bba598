"""The `forward` of one module: native code for each form of call, or else PyTorch."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from itc_mlir.importers.torch.examples import eager_result
from itc_mlir.pytorch.accelerating.options import TAKES_A_CACHE, Options
from itc_mlir.pytorch.accelerating.patching import ModuleWatch, bare, in_pytorch, patch
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.compilation import compile
from itc_mlir.pytorch.torch_model import MOST_VARIANTS
from itc_mlir.pytorch.weight_watch import is_watchable
from itc_mlir.support.errors import (
    ExecutionError,
    InputError,
    MismatchError,
    UnsupportedError,
)
from itc_mlir.support.forking import COMPILING

_Forward = Callable[..., Any]


@dataclass
class _Compiled:
    watch: ModuleWatch
    forms: dict[Hashable, _Forward | str] = field(default_factory=dict)
    """For each form of call, its code or why there is none."""


class Part:
    def __init__(self, path: str, options: Options) -> None:
        self._path, self._options = path, options
        # A deep copy of the module has the same `forward`.
        self._compiled = WeakKeyDictionary[Module, _Compiled]()

    def attach_to(self, module: Any) -> None:
        patch(module, "forward", self._forward)
        if hasattr(type(module), "_prepare_cache_for_generation") and module.can_generate():
            from itc_mlir.pytorch.accelerating.generation import Generation

            Generation(self._path, self._options).attach_to(module)

    def _forward(self, module: Module, eager: _Forward, /, *args: Any, **kwargs: Any) -> Any:
        step = getattr(type(cache := kwargs.get("cache")), "step", None)
        if step and not args and (result := step(cache, kwargs)) is not None:
            return result
        with self._options.reporting() as left:
            leaves, compiled = pytree.tree_leaves((args, kwargs)), self._current(module)
            if reason := _why_all_in_pytorch(compiled.watch, leaves):
                with in_pytorch():
                    result = eager(*args, **kwargs)
            else:
                try:
                    code = self._code_for(module, compiled, args, kwargs, leaves)
                    with _refusing():  # Another shape may need another variant.
                        return code(*args, **kwargs)
                except ExecutionError:
                    with in_pytorch():  # It raises what the caller's code expects.
                        eager(*args, **kwargs)
                    raise
                except UnsupportedError as error:
                    reason = " ".join(str(error).partition("\nhint:")[0].split())
                # The submodules now get their own chance. The results have no gradients either way.
                with torch.no_grad():
                    result = eager(*args, **kwargs)
            left.setdefault(self._path, reason)
            return result

    def _current(self, module: Module) -> _Compiled:
        compiled = self._compiled.get(module)
        if compiled is None or not compiled.watch.is_current():
            compiled = self._compiled[module] = _Compiled(ModuleWatch(module))
        return compiled

    def _code_for(
        self, module: Module, compiled: _Compiled, args: Any, kwargs: Any, leaves: list[Any]
    ) -> _Forward:
        for leaf in leaves:
            if not isinstance(leaf, Tensor | int | float | str | None):
                raise UnsupportedError(f"it takes a {type(leaf).__name__}")
        call = Arguments.of(args, kwargs)
        if (form := call.fixed()) not in compiled.forms:
            with COMPILING:
                if len(compiled.forms) >= MOST_VARIANTS:
                    raise UnsupportedError("the Python values among its arguments keep changing")
                if form not in compiled.forms:
                    compiled.forms[form] = self._compile(module, call)
        if isinstance(code := compiled.forms[form], str):
            raise UnsupportedError(code)
        return code

    def _compile(self, module: Module, call: Arguments) -> _Forward | str:
        model, (args, kwargs) = bare(module), call.unflattened()
        # The caller's `__call__` runs the module's own hooks.
        model._forward_hooks.clear()
        model._forward_pre_hooks.clear()
        # An error here is the call's fault, and says nothing about later calls of this form.
        with _refusing():
            has_cache = any(map(_is_cache, pytree.tree_leaves(eager_result(model, args, kwargs))))
        options = self._options.for_part(self._path, call)
        given = kwargs | {"use_cache": False, "return_dict": True} if has_cache else kwargs
        try:
            with warnings.catch_warnings():
                # An axis that stays fixed only means another compile at another size.
                warnings.filterwarnings("ignore", r"axis \d+ of input")
                code = compile(model, args, given, dynamic=True, **options)
        except (UnsupportedError, MismatchError) as error:
            return str(error)
        if not has_cache:
            return code
        from itc_mlir.pytorch.accelerating.caches import with_deferred_cache

        return with_deferred_cache(code, model)


@contextmanager
def _refusing() -> Iterator[None]:
    """PyTorch then gets the call, and raises its own error if the inputs are at fault."""
    try:
        yield
    except (InputError, MismatchError) as error:
        raise UnsupportedError(str(error)) from error


def _why_all_in_pytorch(watch: ModuleWatch, leaves: list[Any]) -> str | None:
    """What would stop each submodule too."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if watch.is_training:
        return "it is in training mode; call eval() first"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "an input needs a gradient; call it under torch.no_grad() if it does not"
    if torch.is_autocast_enabled("cpu") or not all(map(is_watchable, tensors)):
        return "autocast is on, or an input is not a plain dense tensor on the CPU"
    return TAKES_A_CACHE if any(map(_is_cache, leaves)) else None


def _is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)
