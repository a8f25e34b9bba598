"""Key-value caches that turn into transformers' own as soon as anything looks inside them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import Cache


class Deferred(Cache):
    """`make` gives the real cache, whose class and attributes this object then takes on."""

    is_compileable = False  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def become_real(self) -> None:
        real = self._make()
        self.__class__, self.__dict__ = type(real), vars(real)

    def __getattribute__(self, name: str) -> Any:
        is_own = name.startswith("_") or name in vars(type(self)) or name in vars(Deferred)
        if not is_own or name == "__reduce_ex__":
            self.become_real()
        return object.__getattribute__(self, name)

    def __len__(self) -> int:
        self.become_real()
        return len(self)

    def __iter__(self) -> Any:
        self.become_real()
        return iter(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def with_deferred_cache(code: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """`code` gives no cache. Few callers of `forward` read it, and PyTorch computes it for them."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = code(*args, **kwargs | {"use_cache": False, "return_dict": True})
        kept_args, kept = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        make = torch.no_grad()(lambda: model(*kept_args, **kept | {"return_dict": True}).cache)
        deferred = Deferred(make)
        result = type(result)(**result, cache=deferred)
        as_dict = kwargs.get("return_dict")
        return (
            result
            if (model.config.return_dict if as_dict is None else as_dict)
            else result.to_tuple()
        )

    return call
