"""`torch.compile(model, backend="itc")`: ITC runs what it supports, and PyTorch the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from itc_mlir.errors import InputError
from itc_mlir.torch_backend.dispatch import Dispatcher, FallbackWarning

__all__ = ["FallbackWarning", "backend"]

_OPTIONS = ("threads", "target", "verify", "cache", "dump_dir")


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    return Dispatcher(graph, options or {}).run
