"""One variant of a PyTorch model: from the disk cache, or else traced, built and verified."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from itc_mlir.compiler.backend.workers import start_workers
from itc_mlir.compiler.driver import Driver
from itc_mlir.importers.torch import probes
from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.importers.torch.dynamic import Wishes
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.variant import Variant, form_of
from itc_mlir.pytorch.verification import run_eager, verify_call
from itc_mlir.pytorch.warm_start.entry import Entry, Executables
from itc_mlir.runtime import Executable
from itc_mlir.support.arrays import as_array, as_tensor
from itc_mlir.support.errors import InputError, MismatchError, StateError, UnsupportedError
from itc_mlir.support.progress import progress

_OF_PASSES = "hint: itc.compare finds the pass at fault; verify=False skips the check"
_MODULES_PER_WORKER = 60
"""A smaller model has been built before a worker is ready."""
_MOST_BOUNDARY_WORK = 10**11
"""In multiply-adds and bytes."""

Model = torch.nn.Module | ExportedProgram
_Eager = Callable[[], Any]


class Built(NamedTuple):
    variant: Variant
    notes: Sequence[str]
    """On the axes that an op kept from varying."""
    eager_result: _Eager


class VariantBuilder:
    """Builds the variants of one model, which share their weights and their quantization."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._first_key: str | None = None

    def general(self, model: Model, call: Arguments, wishes: Wishes) -> Variant:
        """With those axes varying if that can be, and otherwise for exactly this call."""
        if wishes and all(map(all, call.shapes())):
            try:
                return self.build(model, call, wishes).variant
            except UnsupportedError as error:
                # A trace that fails has already been tried without any axis.
                if isinstance(error, StateError) or error.__cause__:
                    raise
            except (InputError, MismatchError):
                pass
        return self.build(model, call, {}).variant

    def build(self, model: Model, call: Arguments, wishes: Wishes) -> Built:
        driver = self.driver
        # Whatever mode the caller is in, every variant computes as the model does on its own.
        with torch.autocast("cpu", enabled=False):
            build = _Build(driver, model, call, wishes, self._first_key)
            variant, entry = build.recalled(), build.entry
            if variant is None:
                with driver.working():
                    variant, entry.notes = build.compiled()
                    entry.keep({"model": variant.executable})
        self._first_key = self._first_key or entry.key
        # Without the first variant's key, nothing names the quantization plan that later ones use.
        is_named = self._first_key is not None or not driver.quantization
        self.driver = replace(driver, dump_dir=None, cache=driver.cache and is_named)
        return Built(variant, entry.notes, entry.eager_result)


class _Build:
    def __init__(
        self, driver: Driver, model: Model, call: Arguments, wishes: Wishes, first_key: str | None
    ) -> None:
        self._driver, self._model, self._call, self._wishes = driver, model, call, wishes
        self._eager, quantization = eager_module(model), driver.quantization
        leaves = [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in call.leaves]
        self.entry = Entry(
            driver,
            self._eager,
            request=(str(call.structure.spec), leaves, repr(wishes)),
            data=quantization.sources if quantization else (),
            run_eager=partial(run_eager, self._eager, call),
            inputs=call.tensors(),
            after=first_key if quantization else None,
            run_at_bounds=self._run_at_bounds,
        )

    def recalled(self) -> Variant | None:
        return self.entry.recall(self._adopted)

    def compiled(self) -> tuple[Variant, tuple[str, ...]]:
        start_workers(sum(1 for _ in self._eager.modules()) // _MODULES_PER_WORKER)
        from itc_mlir.importers.torch.entry import import_program

        call, verify = self._call, self._driver.verify
        try:
            with progress("Tracing"):
                program = import_program(self._model, *call.unflattened(), wishes=self._wishes)
        except UnsupportedError as error:
            if error.__cause__:  # The trace failed. This raises if the inputs are at fault.
                run_eager(self._eager, call)
            raise
        calls = [(call, self.entry.eager_result), *(self._probes(program.module) if verify else ())]
        executable, floats = self._built(program.module, [one for one, _ in calls])
        variant = Variant(call, (program.output_spec, program.output_leaves), executable)
        for number, (one, its_eager) in enumerate(calls if verify else ()):
            outputs = map(as_tensor, floats[number]) if floats else variant.run(one)
            try:
                self._check(one, its_eager, variant, list(outputs))
            except MismatchError as error:
                if self._driver.passes:
                    raise MismatchError(
                        f"after your passes, {error}".partition("hint:")[0] + _OF_PASSES
                    ) from None
                shapes = ", ".join(str(list(shape)) for shape in one.shapes())
                raise (
                    MismatchError(f"for inputs of shape {shapes}, {error}") if number else error
                ) from None
        return variant, program.notes

    def _adopted(self, found: Executables) -> Variant:
        variant = Variant(self._call, form_of(self.entry.eager_result()), found["model"])
        if self._is_checked_natively():
            self._check(self._call, self.entry.eager_result, variant, variant.run(self._call))
        return variant

    def _run_at_bounds(self, executables: Executables) -> None:
        """Run the model just inside each bound that the trace has found for a size."""
        program = executables["model"].program
        shapes, call = [spec.shape for spec in program.inputs], self._call.unflattened()
        for sizes in probes.boundary_sizes(program.axes):
            if not program.is_within(_MOST_BOUNDARY_WORK, sizes):
                raise UnsupportedError("checking its largest size takes as long as compiling it")
            with suppress(InputError):
                run_eager(self._eager, Arguments.of(*probes.at_sizes(call, shapes, sizes)))

    def _probes(self, module: Any) -> Iterator[tuple[Arguments, _Eager]]:
        """The example at another size of each axis that varies, and at the smallest sizes."""
        from itc_mlir.dialects.module import input_types
        from itc_mlir.dialects.types import shape_of
        from itc_mlir.dialects.varying import axes_of

        shapes = [*map(shape_of, input_types(module))]
        for resized in probes.verification_calls(axes_of(module), shapes, self._call.unflattened()):
            probe = Arguments.of(*resized)
            # An input that holds indices or lengths may not survive being cut.
            with suppress(InputError):
                yield probe, partial(lambda result: result, run_eager(self._eager, probe))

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
        first = interpret(module, *example) if self._driver.verify else None
        return self._driver.build(module), [first, *floats]

    def _check(
        self, call: Arguments, eager: _Eager, variant: Variant, outputs: list[Tensor]
    ) -> None:
        with progress("Comparing with PyTorch"):
            verify_call(self._eager, call, variant.structured(outputs), eager())

    def _is_checked_natively(self) -> bool:
        """Integers cannot match eager, and code for another CPU cannot run."""
        return not self._driver.quantization and self._driver.runs_here


def frozen(model: Model) -> Model:
    """A model that later changes to this one's attributes do not reach."""
    return model if isinstance(model, ExportedProgram) else snapshot(model)


def eager_module(model: Model) -> torch.nn.Module:
    return model.module() if isinstance(model, ExportedProgram) else model
