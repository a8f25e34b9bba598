"""Why a module or a call is left to PyTorch, and the one warning that says so."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from itc_mlir.importers.torch.private import GLOBAL_HOOKS, HOOKS, are_ops_watched
from itc_mlir.pytorch.accelerating.hooks import must_see_every_call
from itc_mlir.pytorch.guard.weights import is_plain
from itc_mlir.support.errors import FallbackWarning, UnsupportedError

WHY_NO_STEPS = ContextVar("why_no_steps", default="it is called with transformers' own cache")
"""Inside `generate`, it names what made the model give up ITC's cache."""
_IS_TRAINING = "it is in training mode; call eval() first"
_LEAVES = Tensor, int, float, str, type(None)

_left = ContextVar[dict[str, str] | None]("left", default=None)


class AllInPyTorch(UnsupportedError):
    """What would stop each submodule too, so none of them is tried."""


def require_plain_call(leaves: list[Any], root: Module) -> None:
    if (needs_gradients := torch.is_grad_enabled()) and root.training:
        raise AllInPyTorch(_IS_TRAINING)
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if needs_gradients and leaf.requires_grad:
                raise AllInPyTorch(
                    "an input needs a gradient; call it under torch.no_grad() if it does not"
                )
            if not is_plain(leaf):
                raise AllInPyTorch("an input is not a plain dense tensor on the CPU")
    if torch.is_autocast_enabled("cpu"):
        raise AllInPyTorch("autocast is on")
    if are_ops_watched() or torch.jit.is_tracing():  # pyright: ignore[reportPrivateImportUsage]
        raise AllInPyTorch("a tracer or a mode must see its ops")


def require_known_leaves(leaves: list[Any], module: Module) -> None:
    if others := [leaf for leaf in leaves if not isinstance(leaf, _LEAVES)]:
        if any(map(is_cache, others)):
            raise AllInPyTorch(WHY_NO_STEPS.get())
        require_plain_module(module)
        raise UnsupportedError(f"it takes a {type(others[0]).__name__}")


def require_plain_module(module: Module) -> None:
    inner = [*module.named_modules()]
    if any(one.training for _, one in inner):
        raise AllInPyTorch(_IS_TRAINING)
    for path, one in inner[1:]:
        tables = *GLOBAL_HOOKS, *(vars(one).get(name, {}) for name in HOOKS)
        if any(must_see_every_call(hook) for table in tables for hook in [*table.values()]):
            raise UnsupportedError(f"a hook on {path} must see every call")


def is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


class Fallbacks:
    def __init__(self, name: str) -> None:
        self._name, self._reported = name, set[str]()

    @contextmanager
    def leaving(self, path: str, reason: str) -> Iterator[None]:
        """Surrounds a part's run in PyTorch. The outermost one warns, unless the run raises."""
        reason = " ".join(reason.partition("\nhint:")[0].split())
        if (left := _left.get()) is not None:
            yield
            left.setdefault(path, reason)
            return
        reset = _left.set(left := dict[str, str]())
        try:
            yield
        finally:
            _left.reset(reset)
        self._warn({path: reason} | left)

    def _warn(self, left: dict[str, str]) -> None:
        # A module that fails because of one inside it is no news.
        causes = [
            f"{path or self._name}: {reason}"
            for path, reason in left.items()
            if not any(other != path and other.startswith(f"{path}.".lstrip(".")) for other in left)
        ]
        if news := [cause for cause in causes if cause not in self._reported]:
            self._reported.update(news)
            more = f"; and {len(news) - 3} more" * (len(news) > 3)
            warnings.warn(
                f"ITC leaves to PyTorch {'; '.join(news[:3])}{more}", FallbackWarning, stacklevel=1
            )
