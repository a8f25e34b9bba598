"""Eager PyTorch as a version of a model."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.analysis.comparing.alignment import Values
from itc_mlir.analysis.comparing.graph import computing_ops
from itc_mlir.analysis.comparing.versions import Interpreted, Run
from itc_mlir.analysis.subject import Keywords
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import Array, dtype_of, shape_of
from itc_mlir.dialects.varying import sizes_of_call
from itc_mlir.importers.torch.examples import example_call
from itc_mlir.importers.torch.exporting import Model, example_inputs
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.tensors import dense_tensor
from itc_mlir.pytorch.variant_building import eager_module
from itc_mlir.pytorch.verification import named_tensors, run_eager
from itc_mlir.support.arrays import as_array
from itc_mlir.support.sizes import Sizes, substitute
from itc_mlir.transforms.quantization.samples import Sample


class Eager(Interpreted):
    """Runs the model in PyTorch, and captures its leaf modules' outputs with hooks.

    Those outputs are mapped to values of the imported module. The interpreter computes the values
    in between, which hooks cannot see.
    """

    def __init__(self, model: Model, args: Any, kwargs: Keywords, module: ModuleOp) -> None:
        super().__init__(module)
        self._model = eager_module(model)
        self._example = Arguments.of(*example_inputs(*example_call(model, args, kwargs)))
        self._results = defaultdict[str, list[SSAValue]](list)
        for path, ops in groupby(computing_ops(module), _module_path):
            self._results[path].append([*ops][-1].results[0])

    def outputs(self, sample: Sample) -> Sequence[Array]:
        tensors = (dense_tensor(array, "an input") for array in sample)
        leaves = [next(tensors) if isinstance(x, Tensor) else x for x in self._example.leaves]
        results = named_tensors(run_eager(self._model, replace(self._example, leaves=leaves)))
        return list(map(as_array, results.values()))

    def run(self, sample: Sample, watched: Collection[SSAValue]) -> Run:
        calls = defaultdict[str, list[Array | None]](list)
        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if path in self._results and next(module.children(), None) is None:
                    hooks.enter_context(module.register_forward_hook(partial(_keep, calls[path])))
            outputs = self.outputs(sample)
        given = self._placed(calls, sizes_of_call(self.module, sample))
        values = dict(self.interpret(sample, set(watched) - given.keys(), given).values)
        return Run(outputs, values | {value: given[value] for value in watched if value in given})

    def _placed(self, calls: dict[str, list[Array | None]], sizes: Sizes) -> Values:
        return {
            value: array
            for path, arrays in calls.items()
            if len(arrays) == len(self._results[path])
            for value, array in zip(self._results[path], arrays, strict=True)
            if array is not None
            and array.dtype == dtype_of(value)
            and array.shape == tuple(substitute(dim, sizes) for dim in shape_of(value))
        }


def _module_path(op: Operation) -> str:
    return next((origin.module for origin in origins(op)), "")


def _keep(kept: list[Array | None], module: torch.nn.Module, args: Any, result: Any) -> None:
    """A copy, since the next module may work in place."""
    kept.append(as_array(result).copy() if isinstance(result, Tensor) else None)
