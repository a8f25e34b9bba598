"""The model that an analysis is given. torch is imported only for PyTorch models."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.made_up import example_specs
from itc_mlir.compiler.model import CompiledModule
from itc_mlir.compiler.pipeline import legalize_if_needed
from itc_mlir.dialects.module import input_names
from itc_mlir.ir import storage
from itc_mlir.runtime.signature import in_order
from itc_mlir.support.arrays import as_array, with_scalars
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.quantization.calibration import Calibration
from itc_mlir.transforms.quantization.samples import Sample, is_array_file, items_of, samples_for

Keywords = Mapping[str, Any] | None


def module_of(model: Any, args: Any, kwargs: Keywords, dynamic: Any = None) -> ModuleOp:
    """A module that the caller may change."""
    if isinstance(model, ModuleOp):
        storage.verify(model)
        legalize_if_needed(module := model.clone())
        return module

    from itc_mlir.importers.torch.entry import import_torch

    return import_torch(model, args, kwargs, dynamic=dynamic)


def example_of(model: Any, args: Any, kwargs: Keywords) -> Sample:
    """The example call's tensors, as @main takes them."""
    is_module = isinstance(model, ModuleOp | CompiledModule)
    if not is_module:
        from itc_mlir.importers.torch.examples import example_call

        args, kwargs = example_call(model, args, kwargs)
    if args is None and not kwargs:
        raise InputError("there is nothing to run the model on: give `args`, a tuple of inputs")
    if is_module:
        given = () if args is None else args if isinstance(args, tuple | list) else [args]
        names = input_names(model) if isinstance(model, ModuleOp) else model.input_names
        given = tuple(in_order(names, given, kwargs) if kwargs else given)
        specs = (
            example_specs(module_of(model, (), None))
            if isinstance(model, ModuleOp)
            else model.executable.inputs
        )
        return tuple(map(as_array, with_scalars(given, specs)))

    from itc_mlir.importers.torch.private import pytree

    return tuple(
        as_array(leaf) for leaf in pytree.tree_leaves((args, kwargs)) if hasattr(leaf, "shape")
    )


def is_data(calibration: Any) -> bool:
    """Whether it holds inputs, and not only their statistics."""
    if isinstance(calibration, str | os.PathLike):
        return is_array_file(calibration)
    return calibration is not None and not isinstance(calibration, Calibration)


def read_samples(module: ModuleOp, data: Any, role: str = "comparison") -> Iterator[Sample]:
    """The data as inputs of the module, one sample at a time."""
    sample = None
    for sample in samples_for(module, items_of(data, role), role):
        yield sample
    if sample is None:
        raise InputError(f"the {role} data is empty\nhint: a generator can be read only once")


def require_seconds(seconds: Any, name: str) -> None:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"{name} must be a positive number, not {seconds!r}")
