"""The `quantize=` of `itc.compile`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.calibration.entry import as_calibration, checked_if_saved, simplified
from itc_mlir.compiler.calibration.float_program import FloatProgram
from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.compiler.rounding_check import check_against_interpreter
from itc_mlir.compiler.settings import Settings
from itc_mlir.dialects.types import FLOATS, Array
from itc_mlir.ir.interpreter import interpret
from itc_mlir.runtime import Executable
from itc_mlir.support.progress import progress, say
from itc_mlir.transforms.quantization.annotation import annotate
from itc_mlir.transforms.quantization.calibration import kept_samples
from itc_mlir.transforms.quantization.example import Example, observe
from itc_mlir.transforms.quantization.padding import real_positions
from itc_mlir.transforms.quantization.plan import FloatPlan, Plan
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import RecipeLike, as_recipe
from itc_mlir.transforms.quantization.report import (
    QuantizationReport,
    complaint,
    narrow_shares,
    worst_sqnr,
)
from itc_mlir.transforms.quantization.samples import Sample

_Trial = tuple[Sample, tuple[Array, ...], list[Array]]
"""Inputs, the float model's results, and the positions that are not padding."""


class Quantizer:
    """Calibrates on the first variant. Later ones get the same integers, so they share weights."""

    def __init__(self, recipe: RecipeLike, calibration: Any) -> None:
        self.recipe, self._calibration = as_recipe(recipe), calibration
        self.plan: Plan | None = None
        self.report: QuantizationReport | None = None
        """The first variant's."""
        self.complaint: str | None = None
        self.float_results: tuple[Array, ...] | None = None
        """What the float model gave for the latest example, for the caller to verify."""

    def build(
        self,
        module: ModuleOp,
        example: Sequence[Array] | None,
        generate: Callable[[ModuleOp], Executable],
        settings: Settings,
        runs_here: bool = True,
    ) -> Executable:
        """Quantize a copy of the module, generate its code and measure that."""
        self._calibration = checked_if_saved(self._calibration, module)
        module = simplified(module)
        trials = self._plan_and_try(module, [] if example is None else [tuple(example)], settings)
        self.float_results = next((results for _, results, _ in trials[1]), None)
        assert self.plan is not None
        annotate(module, self.plan)
        run_pipeline(module, "lower-quantization")
        # Generating code consumes the module.
        reference = module.clone() if settings.verify or not runs_here else None
        shares, executable = narrow_shares(module), generate(module)
        # The interpreter stands in for code that this CPU cannot run.
        run = partial(interpret, reference) if reference and not runs_here else executable
        if reference and runs_here:
            real = next((inputs for trial in trials for inputs, *_ in trial), None)
            check_against_interpreter(reference, executable, real)
        # A NaN spreads over its whole sample, which says nothing about accuracy.
        on_samples, on_example = (
            worst_sqnr([(y, run(*x), kept) for x, y, kept in trial if not _has_nan(y)])
            for trial in trials
        )
        spared = tuple(name for name, one in self.plan.items() if isinstance(one, FloatPlan))
        sqnr = on_samples if trials[0] else on_example
        self._announce(QuantizationReport(sqnr, *shares, spared), on_example)
        return executable

    def _plan_and_try(
        self, module: ModuleOp, examples: list[Sample], settings: Settings
    ) -> list[list[_Trial]]:
        """The float model's results on a few calibration samples, and on the examples.

        It lets go of the data and its statistics, which are larger than the plan.
        """
        program, samples, calibration = FloatProgram(module, settings), list[Sample](), None
        if self.plan is None:
            calibration = as_calibration(module, self.recipe, self._calibration, settings, program)
            samples = kept_samples(calibration, module) if calibration else []
        # Generating code for so few runs would take longer than interpreting them.
        run = program if program.has_run else partial(interpret, module)
        seen, positions = Example(), real_positions(module)
        with progress("Running the float model"):
            trials = [[(x, run(*x), positions(x)) for x in samples], list[_Trial]()]
            for x in examples:
                is_guide = self.plan is None and self.recipe.has_dynamic_ranges
                results, seen = observe(module, x) if is_guide else (run(*x), seen)
                trials[1].append((x, results, positions(x)))
        del program, run
        if self.plan is None:
            self.plan = Planner(calibration, seen).plan(module, self.recipe)
        self._calibration = None
        return trials

    def _announce(self, report: QuantizationReport, example_sqnr: float | None) -> None:
        if self.report is None:
            self.report = report
            say(f"itc: {self.recipe.preset}: {report}")
        self.complaint = complaint(report, example_sqnr)
        if self.complaint:
            warnings.warn(self.complaint, stacklevel=2)


def _has_nan(arrays: Sequence[Array]) -> bool:
    return any(array.dtype in FLOATS and np.isnan(array).any() for array in arrays)
