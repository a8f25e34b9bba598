"""Key-value caches that turn into transformers' own as soon as anything looks inside them."""

from typing import Any

import torch
from torch.nn import Module
from transformers import Cache

from itc_mlir.importers.torch.copying import Wrapper
from itc_mlir.importers.torch.examples import eager_result
from itc_mlir.importers.torch.private import pytree
from itc_mlir.pytorch.accelerating.fallbacks import is_cache
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.support.errors import InputError

_MARK = "a key-value cache"


class Deferred(Cache):
    """It takes on the class and the attributes of the real cache, which `_real` gives."""

    is_compileable = False  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def _real(self) -> Any:
        raise NotImplementedError

    def become_real(self, reason: str = "") -> None:
        real = self._real()
        self.__class__, self.__dict__ = type(real), vars(real)

    def __getattribute__(self, name: str) -> Any:
        is_own = name.startswith("_") or name in vars(type(self)) or name in vars(Deferred)
        if not is_own or name == "__reduce_ex__":
            self.become_real(f"its code reads the attribute {name} of its cache")
        return object.__getattribute__(self, name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        self.become_real()
        return len(self)

    def __iter__(self) -> Any:
        self.become_real()
        return iter(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class WithoutCaches(Wrapper):
    """It gives a mark for each cache. The model still fills them, since its masks may differ."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        return pytree.tree_map(lambda x: _MARK if is_cache(x) else x, result, is_leaf=is_cache)


def with_deferred_caches(result: Any, guard: Guard, call: Arguments) -> Any:
    """Few callers of `forward` read its cache, and PyTorch computes it for them."""
    leaves, structure = pytree.tree_flatten(result)
    past = guard, guard.snapshot(), call.cloned()
    caches = [_Recomputed(n, *past) if x is _MARK else x for n, x in enumerate(leaves)]
    return structure.unflatten(caches)


class _Recomputed(Deferred):
    def __init__(self, leaf: int, guard: Guard, model: Module, call: Arguments) -> None:
        self._leaf, self._guard, self._model, self._call = leaf, guard, model, call

    @torch.autocast("cpu", enabled=False)
    def _real(self) -> Any:
        if not self._guard.has_same_weights():
            raise InputError(
                "this key-value cache is computed when it is first read, but the model's weights "
                "have changed since the call that gave it\nhint: run that call again"
            )
        result = eager_result(self._model, *self._call.unflattened())
        return pytree.tree_leaves(result, is_cache)[self._leaf]
