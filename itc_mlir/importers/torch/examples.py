"""The example call that a PyTorch model is traced on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.importers.torch.private import pytree
from itc_mlir.support.errors import InputError, summary


class _Leaf(Enum):
    TENSOR = "tensor"
    COMPLEX = "complex"
    """A result that compiled code gives as pairs, along a last axis of 2."""


TENSOR, COMPLEX = _Leaf.TENSOR, _Leaf.COMPLEX
"""Marks a leaf of a call that is passed to @main or returned by it."""


def example_call(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An exported program brings its own example."""
    if isinstance(model, torch.export.ExportedProgram) and args is None and not kwargs:
        return model.example_inputs or (None, None)
    return args, kwargs


def example_inputs(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor | np.ndarray):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise InputError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict of example inputs, not {type(kwargs).__name__}")
    call = tuple(args or ()), dict(kwargs or {})
    register_dataclasses(call)
    return pytree.tree_map(_distinct, call)


def register_dataclasses(value: Any) -> None:
    """PyTorch looks inside only those that it has been told of."""
    for leaf in pytree.tree_leaves(value):
        if is_dataclass(kind := type(leaf)):
            register_dataclasses(members := [getattr(leaf, one.name) for one in fields(kind)])
            if any(isinstance(x, torch.Tensor | np.ndarray) for x in pytree.tree_leaves(members)):
                with suppress(ValueError):  # It is registered by now.
                    torch.export.register_dataclass(kind)


def eager_result(model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """It runs on copies of the model and of the tensors, which `forward` may change."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    return run_in_place(snapshot(model, own_tensors=True), args, kwargs)


def run_in_place(model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        # A function mode, which a device is, keeps nn.Transformer off its fused path. That path
        # gives other values at padded positions, and torch.export never traces it.
        with torch.no_grad(), torch.device("cpu"):
            register_dataclasses(result := model(*args, **kwargs))
            return result
    except Exception as error:
        raise InputError(f"the model fails on these inputs in PyTorch: {summary(error)}") from error


def require_eval_mode(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        if module.training:
            subject = f"the submodule {path!r}" if path else "the model"
            raise InputError(f"{subject} is in training mode: call model.eval() first")


def _distinct(leaf: Any) -> Any:
    """A new object for each tensor: export would trace one that is passed twice as one input."""
    if isinstance(leaf, np.ndarray):
        try:
            return torch.from_numpy(leaf.copy())
        except TypeError as error:
            raise InputError(f"an example input has the unsupported dtype {leaf.dtype}") from error
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as the pairs that a module gives for it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Another input of that shape, in which indices and masks stay valid."""
    return tensor * 0.75 + 0.125 if tensor.is_floating_point() else tensor.roll(1)
