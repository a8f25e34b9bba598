"""One variant of a PyTorch model: from the disk cache, or else traced, built and verified."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from itc_mlir.compiler.backend.workers import start_workers
from itc_mlir.compiler.driver import Driver
from itc_mlir.importers.torch.copying import stand_in
from itc_mlir.importers.torch.dynamic import Wishes
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.variant import Variant, form_of
from itc_mlir.pytorch.verification import NamedTensors, named_tensors, run_eager, verify_call
from itc_mlir.pytorch.warm_start.entry import Entry, Executables
from itc_mlir.runtime import Executable
from itc_mlir.support.arrays import as_array, as_tensor
from itc_mlir.support.errors import InputError, MismatchError, UnsupportedError
from itc_mlir.support.progress import progress

_MODULES_PER_WORKER = 60
"""A smaller model has been built before a worker is ready."""


class VariantBuilder:
    def __init__(
        self, model: torch.nn.Module | ExportedProgram, driver: Driver, verify: bool
    ) -> None:
        self._model = model if isinstance(model, ExportedProgram) else stand_in(model)
        self._driver, self._verify = driver, verify
        self.eager = eager_module(self._model)
        self._witness: tuple[Arguments, NamedTensors] | None = None
        self._first_key: str | None = None

    def build(self, call: Arguments, wishes: Wishes) -> tuple[Variant, Sequence[str]]:
        """Also notes on the axes that an op kept from varying."""
        # Whatever mode the caller is in, every variant computes as the model does on its own.
        with torch.autocast("cpu", enabled=False):
            self._require_same_behaviour()
            entry = self._entry(call, wishes)
            variant = entry.recall(partial(self._adopted, call, entry.eager_result))
            if variant is None:
                with self._driver.working():
                    variant, entry.notes = self._compiled(call, wishes, entry.eager_result)
                    entry.keep({"model": variant.executable})
            if self._verify and not self._witness:
                example = pytree.tree_map_only(Tensor, torch.clone, call.unflattened())
                self._witness = Arguments.of(*example), named_tensors(entry.eager_result())
        self._first_key = self._first_key or entry.key
        # Without the first variant's key, nothing names the quantization plan that later ones use.
        is_named = self._first_key is not None or not self._driver.quantization
        self._driver = replace(self._driver, dump_dir=None, cache=self._driver.cache and is_named)
        return variant, entry.notes

    def _require_same_behaviour(self) -> None:
        """The copy still reads what lies outside the model, such as a global variable."""
        if self._witness:
            call, expected = self._witness
            try:
                result = named_tensors(run_eager(self.eager, call))
                torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
            except AssertionError:
                raise InputError(
                    "these inputs need a new variant, but the model's result on the example has "
                    "changed since it was compiled\nhint: call itc.compile again"
                ) from None

    def _entry(self, call: Arguments, wishes: Wishes) -> Entry:
        quantization = self._driver.quantization
        leaves = [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in call.leaves]
        return Entry(
            self._driver,
            self.eager,
            request=(str(call.structure), leaves, self._verify, repr(wishes)),
            data=quantization.sources if quantization else (),
            run_eager=partial(run_eager, self.eager, call),
            inputs=call.tensors(),
            after=self._first_key if quantization else None,
        )

    def _adopted(self, call: Arguments, eager: Callable[[], Any], found: Executables) -> Variant:
        variant = Variant(call, form_of(eager()), found["model"])
        if self._is_checked_natively():
            self._check(call, eager, variant, variant.run(call))
        return variant

    def _compiled(
        self, call: Arguments, wishes: Wishes, eager: Callable[[], Any]
    ) -> tuple[Variant, tuple[str, ...]]:
        start_workers(sum(1 for _ in self.eager.modules()) // _MODULES_PER_WORKER)
        from itc_mlir.importers.torch.entry import import_program

        try:
            with progress("Tracing"):
                program = import_program(self._model, *call.unflattened(), wishes=wishes)
        except UnsupportedError as error:
            if error.__cause__:  # The trace failed. This raises if the inputs are at fault.
                run_eager(self.eager, call)
            raise
        calls = [(call, eager), *(self._probes(program.module, call) if self._verify else ())]
        executable, floats = self._built(program.module, [one for one, _ in calls])
        variant = Variant(call, (program.output_spec, program.output_leaves), executable)
        for number, (one, its_eager) in enumerate(calls if self._verify else ()):
            outputs = map(as_tensor, floats[number]) if floats else variant.run(one)
            try:
                self._check(one, its_eager, variant, list(outputs))
            except MismatchError as error:
                shapes = ", ".join(str(list(shape)) for shape in one.shapes())
                raise (
                    MismatchError(f"for inputs of shape {shapes}, {error}") if number else error
                ) from None
        return variant, program.notes

    def _probes(
        self, module: Any, call: Arguments
    ) -> Iterator[tuple[Arguments, Callable[[], Any]]]:
        """The example at another size of each axis that varies, and at the smallest sizes."""
        from itc_mlir.importers.torch.probes import verification_calls

        for args, kwargs in verification_calls(module, call.unflattened()):
            probe = Arguments.of(args, kwargs)
            # An input that holds indices or lengths may not survive being cut.
            with suppress(InputError):
                yield probe, partial(lambda result: result, run_eager(self.eager, probe))

    def _built(self, module: Any, calls: Sequence[Arguments]) -> tuple[Executable, list[Any]]:
        """Also the float model's results on each call, where they are checked in its place."""
        from itc_mlir.ir.interpreter import interpret

        if self._is_checked_natively():
            return self._driver.build(module), []
        example, *others = ([*map(as_array, call.tensors())] for call in calls)
        floats = [interpret(module, *inputs) for inputs in others]
        if quantization := self._driver.quantization:
            executable = self._driver.build(module, example)
            return executable, [quantization.quantizer().float_results, *floats]
        first = interpret(module, *example) if self._verify else None
        return self._driver.build(module), [first, *floats]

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
