"""One variant of a PyTorch model: from the disk cache, or else traced, built and verified."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from itc_mlir.arrays import as_array
from itc_mlir.backends.workers import start_workers
from itc_mlir.compiler.calls import Arguments
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.tensors import as_tensor
from itc_mlir.compiler.variant import Variant, form_of
from itc_mlir.compiler.verification import run_eager, verify_call
from itc_mlir.compiler.warm_start.entry import Entry, Executables
from itc_mlir.errors import UnsupportedError
from itc_mlir.progress import progress
from itc_mlir.runtime import Executable

_MODULES_PER_WORKER = 60
"""A smaller model has been built before a worker is ready."""


class VariantBuilder:
    def __init__(
        self, model: torch.nn.Module | ExportedProgram, driver: Driver, verify: bool
    ) -> None:
        self._model, self._driver, self._verify = model, driver, verify
        self.eager = eager_module(model)
        self._first_key: str | None = None

    def build(self, call: Arguments) -> Variant:
        # Whatever mode the caller is in, every variant computes as the model does on its own.
        with torch.autocast("cpu", enabled=False):
            entry = self._entry(call)
            variant = entry.recall(partial(self._adopted, call, entry.eager_result))
            if variant is None:
                with self._driver.working():
                    variant = self._compiled(call, entry.eager_result)
                    entry.keep({"model": variant.executable})
        self._first_key = self._first_key or entry.key
        # Without the first variant's key, nothing names the quantization plan that later ones use.
        is_named = self._first_key is not None or not self._driver.quantization
        self._driver = replace(self._driver, dump_dir=None, cache=self._driver.cache and is_named)
        return variant

    def _entry(self, call: Arguments) -> Entry:
        quantization = self._driver.quantization
        leaves = [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in call.leaves]
        return Entry(
            self._driver,
            self.eager,
            request=(str(call.structure), leaves, self._verify),
            data=quantization.sources if quantization else (),
            run_eager=partial(run_eager, self.eager, call),
            inputs=call.tensors(),
            after=self._first_key if quantization else None,
        )

    def _adopted(self, call: Arguments, eager: Callable[[], Any], found: Executables) -> Variant:
        variant = Variant(form_of(call.unflattened()), form_of(eager()), found["model"])
        if self._is_checked_natively():
            self._check(call, eager, variant, variant.run(call.addresses()))
        return variant

    def _compiled(self, call: Arguments, eager: Callable[[], Any]) -> Variant:
        start_workers(sum(1 for _ in self.eager.modules()) // _MODULES_PER_WORKER)
        from itc_mlir.frontend import import_program

        try:
            with progress("Tracing"):
                program = import_program(self._model, *call.unflattened())
        except UnsupportedError as error:
            if error.__cause__:  # The trace failed. This raises if the inputs are at fault.
                run_eager(self.eager, call)
            raise
        executable, floats = self._built(program.module, call)
        arguments = program.input_spec, program.input_leaves
        variant = Variant(arguments, (program.output_spec, program.output_leaves), executable)
        if self._verify:
            outputs = variant.run(call.addresses()) if floats is None else map(as_tensor, floats)
            self._check(call, eager, variant, list(outputs))
        return variant

    def _built(self, module: Any, call: Arguments) -> tuple[Executable, Any]:
        """Also the float model's results, where they must match in the code's place."""
        from itc_mlir.interpreter import interpret

        if self._is_checked_natively():
            return self._driver.build(module), None
        inputs = list(map(as_array, call.tensors()))
        if quantization := self._driver.quantization:
            return self._driver.build(module, inputs), quantization.quantizer().float_results
        floats = interpret(module, *inputs) if self._verify else None
        return self._driver.build(module), floats

    def _check(
        self, call: Arguments, eager: Callable[[], Any], variant: Variant, outputs: list[Tensor]
    ) -> None:
        with progress("Comparing with PyTorch"):
            verify_call(self.eager, call, variant.structured(outputs), eager())

    def _is_checked_natively(self) -> bool:
        """Integers cannot match eager, and code for another CPU cannot run."""
        return not self._driver.quantization and self._driver.runs_here


def eager_module(model: torch.nn.Module | ExportedProgram) -> torch.nn.Module:
    return model.module() if isinstance(model, ExportedProgram) else model
