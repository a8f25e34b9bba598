"""The model that an analysis is given. torch is imported only for PyTorch models."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir import storage
from itc_mlir.errors import InputError
from itc_mlir.interpreter import as_array
from itc_mlir.transforms.quantization.samples import Sample

Keywords = Mapping[str, Any] | None


def module_of(model: Any, args: Any, kwargs: Keywords) -> ModuleOp:
    """A module that the caller may change."""
    if isinstance(model, ModuleOp):
        storage.verify(model)
        return model.clone()

    from itc_mlir.frontend import import_torch

    return import_torch(model, args, kwargs)


def example_call(model: Any, args: Any, kwargs: Keywords) -> tuple[Any, Keywords]:
    """An exported program brings its own example."""
    if args is None and not kwargs:
        return getattr(model, "example_inputs", None) or (None, None)
    return args, kwargs


def example_of(model: Any, args: Any, kwargs: Keywords) -> Sample:
    """The example call's tensors, as @main takes them."""
    args, kwargs = example_call(model, args, kwargs)
    if args is None and not kwargs:
        raise InputError("there is nothing to run the model on: give `args`, a tuple of inputs")
    if isinstance(model, ModuleOp):
        return tuple(map(as_array, args if isinstance(args, tuple | list) else [args]))

    from torch.utils._pytree import tree_leaves

    return tuple(as_array(leaf) for leaf in tree_leaves((args, kwargs)) if hasattr(leaf, "shape"))
