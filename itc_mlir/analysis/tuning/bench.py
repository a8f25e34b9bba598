"""Compiles and measures a candidate recipe in a worker process, without torch."""

import gc
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.analysis.comparing.alignment import align
from itc_mlir.analysis.comparing.attribution import Effects, LocalError, local_errors
from itc_mlir.analysis.comparing.versions import Interpreted
from itc_mlir.analysis.profiling.entry import timed_runs
from itc_mlir.analysis.tuning.history import Sensitivity
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects.types import Array
from itc_mlir.ir import storage
from itc_mlir.runtime.program import Step
from itc_mlir.transforms.quantization.annotation import annotate
from itc_mlir.transforms.quantization.calibration import Calibration
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.plan import FloatPlan, Plan
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import Recipe
from itc_mlir.transforms.quantization.samples import Sample

_MODEL_FILE = "model.mlir"
_TIMED_SECONDS = 0.5
_FASTEST_RUNS = 3
_PROBED_SAMPLES = 3


@dataclass(frozen=True)
class Measurement:
    outputs: list[Sequence[Array]]
    seconds: float
    layer_seconds: dict[str, float]


def packed(module: ModuleOp) -> dict[str, bytes]:
    """The module's files, since IR is too deeply linked to be pickled."""
    with tempfile.TemporaryDirectory() as folder:
        storage.save(module, Path(folder, _MODEL_FILE))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@dataclass
class Bench:
    """The model and data, sent to each worker once.

    It caches each layer's quantization, so a new recipe is cheap to try.
    """

    files: dict[str, bytes]
    calibration: Calibration
    samples: Sequence[Sample]
    threads: int | None
    target: str | None

    def measure(self, recipe: Recipe) -> Measurement:
        """Compile the recipe as `itc.compile` does, and run it on every sample."""
        module, _ = self._quantized(recipe)
        run_pipeline(module, "lower-quantization")
        executable = Driver(self.threads, self.target, cache=False).build(module)
        outputs: list[Sequence[Array]] = [executable(*sample) for sample in self.samples]
        times = _undisturbed(timed_runs(executable, self.samples[0], _TIMED_SECONDS))
        return Measurement(outputs, sum(times), self._by_layer(executable.program.steps, times))

    def sensitivities(self, recipe: Recipe, with_effects: bool) -> dict[str, Sensitivity]:
        """Measure each quantized tensor's sensitivity. `with_effects` takes most of the time."""
        module, plan = self._quantized(recipe)
        reference, candidate = Interpreted(self._module), Interpreted(module)
        effects, alignment = Effects(reference, _first_reader, with_effects), None
        for sample in self.samples[:_PROBED_SAMPLES]:
            expected = reference.interpret(sample).values
            alignment = alignment or align(
                reference.module, expected, module, candidate.unrounded(sample)
            )
            effects.add(sample, local_errors(alignment, expected, candidate, sample))
        readers = defaultdict[str, list[str]](list)
        for name, planned in plan.items():
            if not isinstance(planned, FloatPlan):
                readers[planned.input_name.removesuffix(".input")].append(name)
        return {
            first: Sensitivity(
                tuple(names), effects.noise[first], 10 ** (-effects.on_outputs[first].sqnr / 10)
            )
            for first, names in readers.items()
        }

    @cached_property
    def _module(self) -> ModuleOp:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, name).write_bytes(content)
            return storage.load(Path(folder, _MODEL_FILE))

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.calibration)

    @cached_property
    def _layers_of_module(self) -> dict[str, list[str]]:
        found = defaultdict[str, list[str]](list)
        for layer in find_layers(self._module):
            found[next(iter(layer.modules), "")].append(layer.name)
        return found

    def _quantized(self, recipe: Recipe) -> tuple[ModuleOp, Plan]:
        gc.collect()  # The last candidate's IR is cyclic, and holds its weights.
        module = self._module.clone()
        plan = self._planner.plan(module, recipe)
        annotate(module, plan)
        return module, plan

    def _by_layer(self, steps: Sequence[Step], times: Sequence[float]) -> dict[str, float]:
        """The layers of one kernel share its time equally."""
        seconds = defaultdict[str, float](float)
        for step, time in zip(steps, times, strict=True):
            paths = (step.modules or ("",)) if step.multiply_adds else ()
            names = [name for path in paths for name in self._layers_of_module.get(path, ())]
            for name in names:
                seconds[name] += time / len(names)
        return dict(seconds)


def _undisturbed(runs: Array) -> list[float]:
    """Each step's time in the fastest runs, since other work on the machine only adds time.

    A step's own least would be too low: when the thread that reads the clock is held up, the steps
    that others finish meanwhile seem to take no time.
    """
    return runs[runs.sum(1).argsort()[:_FASTEST_RUNS]].mean(0).tolist()


def _first_reader(local: LocalError) -> str:
    """A rule changes a layer's weights and its input together, so both count as one cause."""
    return local.pair.quantizer.layer if local.pair.quantizer else ""
