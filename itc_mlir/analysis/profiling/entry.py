"""`itc.profile`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.analysis.profiling.peaks import measure_peaks
from itc_mlir.analysis.profiling.profiles import KernelProfile, Peaks, Profile
from itc_mlir.analysis.subject import Keywords, example_of, require_seconds
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.pytorch.compilation import compile
from itc_mlir.runtime import Executable
from itc_mlir.runtime.program import Step
from itc_mlir.runtime.timing import step_seconds
from itc_mlir.transforms.quantization.samples import Sample

_FEWEST_RUNS, _MOST_RUNS = 5, 10_000
_CLOCK_TICK = 1e-9


def profile(
    model: Any,
    args: Any = None,
    kwargs: Keywords = None,
    *,
    seconds: float = 1.0,
    dynamic: Any = None,
) -> Profile:
    """Time each kernel of a model on the inputs `args` and `kwargs`, for about `seconds`.

    `model` is what `itc.compile` returned, or else what it takes. Print the result, read its
    `kernels`, or call its `save_json` or `save_trace`.
    """
    require_seconds(seconds, "seconds")
    compiled = (
        model if isinstance(model, CompiledModel) else compile(model, args, kwargs, dynamic=dynamic)
    )
    inputs = example_of(model, args, kwargs)
    return profile_executable(compiled.executable_for(inputs), inputs, seconds)


def profile_executable(executable: Executable, inputs: Sample, seconds: float) -> Profile:
    target, threads = executable.program.target, executable.threads
    medians = np.median(timed_runs(executable, inputs, seconds), 0).tolist()
    peaks = measure_peaks(target, threads)
    sizes = executable.found_sizes or dict(
        zip(executable.program.axes.example, executable.prepare(inputs)[1].sizes, strict=True)
    )
    kernels = zip((step.at(sizes) for step in executable.program.steps), medians, strict=True)
    return Profile(
        tuple(_kernel(step, time, peaks) for step, time in kernels),
        f"{target.name}, {threads} thread{'' if threads == 1 else 's'}",
        peaks,
    )


def timed_runs(executable: Executable, inputs: Sample, seconds: float) -> NDArray[np.float64]:
    """Return each step's time in seconds, with one row per run after warm-up."""
    warm = float(step_seconds(executable, inputs, 2)[-1].sum())
    runs = int(seconds / max(warm, _CLOCK_TICK))
    return step_seconds(executable, inputs, min(max(runs, _FEWEST_RUNS), _MOST_RUNS))


def _kernel(step: Step, time: float, peaks: Peaks) -> KernelProfile:
    peak = peaks.integer_multiply_adds if step.integer else peaks.float_multiply_adds
    elapsed = max(time, _CLOCK_TICK)
    return KernelProfile(
        step.kernel,
        step.modules,
        time,
        step.multiply_adds,
        step.integer,
        step.bytes,
        step.multiply_adds / elapsed / peak if step.multiply_adds else None,
        step.bytes / elapsed / peaks.bytes,
    )
