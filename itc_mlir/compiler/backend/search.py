"""The measured search: try each kernel's other tilings inside the whole model, and keep the best.

A kernel timed alone would find its weights and inputs in the cache, and choose wrongly.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.runtime import Executable
from itc_mlir.runtime.timing import step_seconds
from itc_mlir.support.cache import Shelf
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import replacing

_VERSION = 1
_OPTIONS = 8
_ROUNDS, _RUNS_PER_ROUND = 5, 4
_LEAST_GAIN = 1.02
"""Closer than this is noise, and the cost model's choice stays."""
_SHELF = Shelf("", ".json", most_bytes=0, most_files=0)
"""There is one file for each model of CPU, so it is never trimmed."""

Timings = dict[str, dict[str, float]]
"""For each question, the seconds that each answer took."""


def search_tilings(build: Callable[[Choices], Executable], cache: bool) -> Executable:
    """Build with the best tilings. Only those that this CPU's cache lacks are measured."""
    key = f"tilings-v{_VERSION}-{llvm.get_host_cpu_name()}"
    stored = _SHELF.read(key, lambda path: (path, path.read_bytes())) if cache else None
    settled = _parsed(*stored) if stored else {}
    first = Choices(settled)
    executable = build(first)
    if all(question in settled for question, _ in first.made.values()):
        return executable
    others = [Choices(settled, rank) for rank in range(1, _OPTIONS)]
    timings = measure([(first, executable), *((choices, build(choices)) for choices in others)])
    settled = {question: _best(answers) for question, answers in timings.items()} | settled
    if cache:
        _SHELF.write(key, partial(_write, settled))
    return build(Choices(settled))


def measure(trials: list[tuple[Choices, Executable]]) -> Timings:
    """Trials take turns, so that a change in the machine's speed affects all alike."""
    samples = defaultdict[tuple[str, str], list[float]](list)
    for _ in range(_ROUNDS):
        for choices, executable in trials:
            # Ones are valid both as indices and as divisors more often than zeros are.
            inputs = [np.ones(spec.shape, spec.dtype) for spec in executable.program.example_inputs]
            seconds = step_seconds(executable, inputs, _RUNS_PER_ROUND + 1)[1:]
            for step, choice in choices.made.items():
                samples[choice].extend(seconds[:, step])
    timings = defaultdict[str, dict[str, float]](dict)
    for (question, answer), values in samples.items():
        timings[question][answer] = float(np.median(values))
    return timings


def _best(answers: dict[str, float]) -> str:
    favourite, fastest = next(iter(answers)), min(answers, key=answers.__getitem__)
    return fastest if answers[fastest] * _LEAST_GAIN < answers[favourite] else favourite


def _write(settled: dict[str, str], path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(settled, indent=1), "utf-8")


def _parsed(path: Path, text: bytes) -> dict[str, str]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise FormatError(f"cannot read the tiling cache {path}; delete it: {error}") from error
