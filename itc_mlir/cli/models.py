"""A command's MODEL with its inputs. A `.mlir` or `.onnx` never makes the command import torch."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import itc_mlir as itc
from itc_mlir.cli.arrays import GivenInputs, inputs_for, read_inputs
from itc_mlir.cli.artifacts import is_artifact, is_file
from itc_mlir.compiler.made_up import example_specs
from itc_mlir.compiler.pipeline import legalize_if_needed, needs_legalizing
from itc_mlir.dialects.module import input_names, is_at_loop_stage
from itc_mlir.dialects.types import Array
from itc_mlir.ir.interpreter import interpret
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError
from itc_mlir.support.progress import progress


@dataclass(frozen=True)
class Subject:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    quantize: str | None = None
    calibration: str | None = None
    dynamic: bool | None = None
    onnx_file: str | None = None

    @property
    def is_torch(self) -> bool:
        return not isinstance(self.model, ModuleOp)

    def module(self, options: argparse.Namespace | None = None) -> ModuleOp:
        module = self.model
        if self.is_torch:
            with progress("Tracing the model"):
                module = itc.import_torch(self.model, self.args, self.kwargs, dynamic=self.dynamic)
        if self.quantize is not None:
            settings = {"threads": options.threads, "cache": options.cache} if options else {}
            with progress("Quantizing"):
                itc.quantize(module, self.quantize, self.calibration, **settings)
        return module

    def compile(self, options: argparse.Namespace) -> "itc.CompiledModel":
        settings = {
            name: getattr(options, name)
            for name in ("threads", "target", "verify", "cache", "dump_dir")
        }
        return itc.compile(
            self.model,
            self.args,
            self.kwargs,
            self.quantize,
            self.calibration,
            dynamic=self.dynamic,
            **settings,
        )

    def call_of(self, model: Callable[..., Any]) -> Callable[[], Any]:
        return partial(model, *self.args, **self.kwargs)

    def eager_call(self, threads: int) -> Callable[[], Any]:
        import torch

        from itc_mlir.pytorch.variant_building import eager_module

        torch.set_num_threads(threads)
        return torch.no_grad()(self.call_of(eager_module(self.model)))

    def arrays_in(self, value: Any) -> list[Array]:
        """The tensors and arrays in the model's arguments or in its result, in order."""
        if self.is_torch:
            from itc_mlir.importers.torch.private import pytree

            return [as_array(leaf) for leaf in pytree.tree_leaves(value) if hasattr(leaf, "shape")]
        return list(value) if isinstance(value, tuple) else [value]

    def input_arrays(self) -> list[Array]:
        return self.arrays_in((self.args, self.kwargs) if self.is_torch else self.args)


def load_subject(options: argparse.Namespace) -> Subject:
    if options.quantize is None and options.calibration is not None:
        raise InputError("--calibration has no use without a preset: add --quantize w8a8")
    with progress(f"Loading {options.model}"):
        subject = _float_subject(options)
    dynamic = None if subject.onnx_file else options.dynamic  # The file says which axes vary.
    return replace(
        subject, quantize=options.quantize, calibration=options.calibration, dynamic=dynamic
    )


def _float_subject(options: argparse.Namespace) -> Subject:
    if is_artifact(options):
        raise InputError(
            f"{options.model} is already compiled: this needs the model that it came from"
        )
    if is_file(options.model, ".mlir"):
        module = itc.load(options.model, entry=options.entry)
        return Subject(module, _inputs_of(module, options))
    if options.entry is not None:
        raise InputError("--entry names a function, so it needs a .mlir file")
    given = read_inputs(options.inputs)
    if is_file(options.model, ".onnx"):
        module = itc.import_onnx(options.model, given.in_order, given.by_name)
        return Subject(module, _inputs_of(module, options), onnx_file=options.model)
    return _torch_subject(options.model, given)


def _inputs_of(module: ModuleOp, options: argparse.Namespace) -> tuple[Array, ...]:
    if needs_legalizing(module):
        legalize_if_needed(module := module.clone())
    # Only the commands that show results pay for the runs that vary the integers.
    varies = vars(options).get("varies_inputs") and not is_at_loop_stage(module)
    run = partial(interpret, module) if varies else None
    return tuple(inputs_for(input_names(module), example_specs(module), options, run))


def _torch_subject(name: str, given: GivenInputs) -> Subject:
    """Given arrays take the place of the example's tensors. Its other arguments stay."""
    from torch import Tensor

    from itc_mlir.importers.torch.loading import load_model
    from itc_mlir.importers.torch.private import pytree
    from itc_mlir.pytorch.calls import positional_names
    from itc_mlir.pytorch.tensors import dense_tensor
    from itc_mlir.pytorch.variant_building import eager_module

    loaded = load_model(name)
    leaves, structure = pytree.tree_flatten((loaded.args, loaded.kwargs))
    count = sum(isinstance(leaf, Tensor) for leaf in leaves)
    if not given and not count:
        raise InputError(f"{name} has no example inputs: give them with --input")
    if not given:
        return Subject(loaded.model, loaded.args, loaded.kwargs)
    keywords = [key for key, value in loaded.kwargs.items() if isinstance(value, Tensor)]
    positional = positional_names(eager_module(loaded.model))[: len(loaded.args)]
    arrays, rest = given.arranged(positional + keywords)
    if len(arrays) == count and not rest:
        remaining = iter(arrays)
        replaced = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = structure.unflatten(replaced)
    else:
        by_position = len(loaded.args) if count else len(arrays)
        if len(arrays) > by_position + len(keywords):
            raise InputError(f"{name} takes {count} inputs, but got {len(arrays)}")
        constants = {key: value for key, value in loaded.kwargs.items() if key not in keywords}
        args = tuple(arrays[:by_position])
        kwargs = dict(zip(keywords, arrays[by_position:], strict=False)) | rest | constants
    convert = partial(dense_tensor, name="an input")
    return Subject(loaded.model, *pytree.tree_map_only(np.ndarray, convert, (args, kwargs)))
