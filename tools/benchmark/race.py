"""Measure the engines on one workload at one precision."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

import itc_mlir as itc
from itc_mlir.analysis.profiling.peaks import measure_peaks
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.runtime.program import Program
from itc_mlir.support.timing import PAUSE_SECONDS, median_latencies
from tools.benchmark.conversion import peer_file
from tools.benchmark.memory import resident_megabytes
from tools.benchmark.runtimes import LOADERS, Runner, load_openvino
from tools.workloads import Inputs, Workload

ENGINES = ("itc", "openvino", "onnxruntime", "eager")
DYNAMIC = "itc-dynamic"
"""Not raced by default: ITC with `dynamic=True`, at a workload's one shape."""
PRECISIONS = ("fp32", "int8")
BF16 = "bf16"
"""Not raced by default. ONNX Runtime has no such mode."""
_INT8_PRESET = "w8a8"
_TURNS = 15


@dataclass(frozen=True)
class Settings:
    engines: Sequence[str]
    threads: int
    seconds: float
    quality: bool
    memory: bool
    target: str | None


@dataclass
class Race:
    workload: str
    precision: str
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each engine, what was measured: `latency_ms`, `sqnr_db` and so on."""

    @property
    def speedup(self) -> float | None:
        """ITC's speed as a multiple of the fastest other engine's."""
        others = {engine: figures["latency_ms"] for engine, figures in self.figures.items()}
        ours = others.pop("itc", None)
        others.pop(DYNAMIC, None)
        return min(others.values()) / ours if ours and others else None


def run_race(workload: Workload, precision: str, settings: Settings) -> Race:
    torch.set_num_threads(settings.threads)
    model, race = workload.model(), Race(workload.name, precision)
    runners: dict[str, Runner] = {}
    for engine in settings.engines:
        if engine == "onnxruntime" and precision == BF16:
            continue
        if engine != "eager" or (precision == "fp32" and not workload.varying):
            runners[engine], seconds = _prepared(engine, workload, model, precision, settings)
            race.figures[engine] = {"compile_s": seconds}
    arrays = _arrays(workload.example())
    calls = {engine: partial(run, *arrays) for engine, run in runners.items()}
    if workload.varying:
        latencies = _mean_latencies(runners, arrays, [*map(_arrays, workload.traffic())])
    else:
        latencies = median_latencies(calls, settings.seconds)
    for engine, seconds in latencies.items():
        race.figures[engine]["latency_ms"] = 1e3 * seconds
    if (
        isinstance(ours := runners.get("itc"), CompiledModel)
        and not workload.varying
        and precision != BF16
    ):
        limit = 1e3 * _seconds_at_peak(ours.executable.program)
        race.figures["itc"]["share_of_limit"] = limit / race.figures["itc"]["latency_ms"]
    if settings.quality:
        data = workload.evaluation()
        expected = _outputs(_eager(model), data)
        for engine, run in runners.items():
            race.figures[engine] |= workload.quality(data, expected, _outputs(run, data))
    for engine in runners.keys() & LOADERS if settings.memory and precision != BF16 else ():
        race.figures[engine]["memory_mb"] = _memory(
            engine, runners[engine], workload, precision, settings
        )
    return race


def _mean_latencies(
    runners: dict[str, Runner], example: list[np.ndarray], requests: list[list[np.ndarray]]
) -> dict[str, float]:
    """Each engine gets each request once, so a shape is timed when it is first met.

    They take turns, a few requests at a time. A call on the example wakes the engine's threads.
    """
    totals = dict.fromkeys(runners, 0.0)
    turn = max(1, len(requests) // _TURNS)
    for first in range(0, len(requests), turn):
        for engine, run in runners.items():
            time.sleep(PAUSE_SECONDS)
            run(*example)
            start = time.perf_counter()
            for arrays in requests[first : first + turn]:
                run(*arrays)
            totals[engine] += time.perf_counter() - start
    return {engine: total / len(requests) for engine, total in totals.items()}


def _seconds_at_peak(program: Program) -> float:
    """The arithmetic limit: the model's multiply-adds, as a direct sum, at the measured peak."""
    time.sleep(PAUSE_SECONDS)  # The last engine's threads may still be spinning.
    measure_peaks.cache_clear()  # On a shared machine, the peak drifts between races.
    peaks = measure_peaks(program.target, program.threads)
    return sum(
        step.multiply_adds
        / (peaks.integer_multiply_adds if step.integer else peaks.float_multiply_adds)
        for step in program.steps
    )


def _prepared(
    engine: str, workload: Workload, model: torch.nn.Module, precision: str, settings: Settings
) -> tuple[Runner, float]:
    """The runner, and the time to get it: ITC's from the PyTorch model, a peer's from its file."""
    if engine == "eager":
        return _eager(model), 0.0
    if engine in ("itc", DYNAMIC):
        options = {"threads": settings.threads, "target": settings.target, "cache": False}
        options["dynamic"] = engine == DYNAMIC or bool(workload.varying)
        if precision == "int8":
            options |= {"quantize": _INT8_PRESET, "calibration": workload.calibration()}
        elif precision == BF16:
            options["quantize"] = BF16
        prepare = partial(itc.compile, model, workload.example(), **options)
    elif precision == BF16:
        prepare = partial(
            load_openvino, peer_file(engine, workload, "fp32"), settings.threads, BF16
        )
    else:
        prepare = partial(LOADERS[engine], peer_file(engine, workload, precision), settings.threads)
    start = time.perf_counter()
    return prepare(), time.perf_counter() - start


def _memory(
    engine: str, runner: Runner, workload: Workload, precision: str, settings: Settings
) -> float:
    example = workload.example()
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(runner, itc.CompiledModel):
            runner.save(path := Path(folder, "model.itc"))
        else:
            path = peer_file(engine, workload, precision)
        return resident_megabytes(engine, path, _arrays(example), settings.threads)


def _eager(model: torch.nn.Module) -> Runner:
    return torch.inference_mode()(lambda *arrays: model(*map(torch.from_numpy, arrays)).numpy())


def _outputs(run: Runner, data: list[Inputs]) -> torch.Tensor:
    return torch.cat([torch.tensor(run(*_arrays(inputs))) for inputs in data])


def _arrays(inputs: Inputs) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in inputs]
