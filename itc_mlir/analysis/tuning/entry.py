"""`itc.tune`."""

import hashlib
import io
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.analysis.comparing.entry import reference_version
from itc_mlir.analysis.subject import Keywords, is_data, module_of, read_samples, require_seconds
from itc_mlir.analysis.tuning.bench import Bench, packed
from itc_mlir.analysis.tuning.goal import Goal, Rows, goal_from
from itc_mlir.analysis.tuning.history import Candidate, History, key_of
from itc_mlir.analysis.tuning.outcome import TunedRecipe, Tuning, fastest
from itc_mlir.analysis.tuning.search import Search, Standard, is_confirmed
from itc_mlir.analysis.tuning.trials import LimitReached, Limits, Trials
from itc_mlir.analysis.tuning.workers import DaskWorkers, LocalWorker, Workers, dask_client
from itc_mlir.compiler.calibration.collecting import collect
from itc_mlir.compiler.calibration.entry import simplified
from itc_mlir.compiler.driver import Driver
from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array
from itc_mlir.ir import storage
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.errors import FormatError, InputError, MissedTargetError
from itc_mlir.support.files import PathLike
from itc_mlir.support.targets import resolve_target
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.recipe import RecipeLike, as_recipe
from itc_mlir.transforms.quantization.samples import Sample

_HELD_OUT_SHARE = 0.25


def tune(
    model: Any,
    args: Any = None,
    kwargs: Keywords = None,
    quantize: RecipeLike = "w8a8",
    calibration: Any = None,
    *,
    min_sqnr: float | None = None,
    max_error: float | None = None,
    metric: Callable[..., Any] | None = None,
    min_metric: float | None = None,
    validation: Any = None,
    time_budget: float = 240.0,
    max_iterations: int = 60,
    candidate_timeout: float | None = None,
    output: PathLike | None = None,
    history: PathLike | None = None,
    scheduler: str | None = None,
    threads: int | None = None,
    target: str | None = None,
    progress: bool = True,
    dynamic: Any = None,
) -> TunedRecipe:
    """Search from the recipe `quantize` for the fastest one that meets one target of accuracy.

    The target is `min_sqnr` in dB for the worst output, `max_error`, or `min_metric` for
    `metric(expected, got)`, which gets the outputs of many samples joined along the first axis,
    and the inputs too if it has a parameter `inputs`. The winner must also meet it on `validation`,
    by default a quarter of the `calibration` data, which then takes no part in calibrating.

    The search ends after `time_budget` seconds, after `max_iterations` candidates, or on Ctrl-C.
    The best recipe so far is always in the file `output`, and a rerun resumes from `history`.
    `scheduler` is the address of a Dask scheduler whose workers are to measure the candidates.
    With `dynamic`, as for `itc.compile`, the samples may differ in shape, and the first is timed.
    The metric then gets a list of the samples for each tensor that cannot be joined.

    Pass the result to `itc.compile` as `quantize`, with the same calibration data. If the target
    is missed, MissedTargetError holds the most accurate recipe.
    """
    limits = _limits(time_budget, max_iterations, candidate_timeout)
    imported, base = module_of(model, args, kwargs, dynamic), as_recipe(quantize)
    goal = goal_from(min_sqnr, max_error, metric, min_metric, _wrapper(model))
    module, machine = simplified(imported), (resolve_target(target).name, thread_count(threads))
    layers = find_layers(module)
    base.check_against(layers)
    driver = Driver(threads, target, cache=False)
    reference = reference_version(model, args, kwargs, imported, driver)
    data = _Data.of(module, calibration, validation, reference.outputs, goal)
    del imported, reference
    fingerprint = _fingerprint(module, data, (key_of(base), machine, scheduler is None))
    log = _Log(goal, len(data.samples) - data.fitted, output, history, progress)
    log.begin(fingerprint)
    stopped, interrupted = None, False
    with ExitStack() as cleanup:
        client = None if scheduler is None else cleanup.enter_context(dask_client(scheduler))

        @cache
        def workers() -> Workers:
            log.say(f"calibrating on {data.fitted} of {len(data.samples)} samples")
            statistics = collect(module, data.samples[: data.fitted], driver)
            bench = Bench(packed(module), statistics, data.samples, threads, target)
            started = DaskWorkers(bench, client) if client else LocalWorker(bench)
            return cleanup.enter_context(closing(started))

        trials = Trials(workers, log.history, limits, data.scores, log.add)
        try:
            log.standard = Search(base, layers, goal, data.scores(data.expected)[0], trials).run()
        except LimitReached as limit:
            stopped = str(limit)
        except KeyboardInterrupt:
            if not log.history.candidates:
                raise
            stopped, interrupted = "it was interrupted", True
    return log.end(stopped, interrupted)


def _limits(time_budget: Any, iterations: Any, timeout: Any) -> Limits:
    require_seconds(time_budget, "time_budget")
    if timeout is not None:
        require_seconds(timeout, "candidate_timeout")
    if type(iterations) is not int or iterations < 1:
        raise InputError(f"max_iterations must be a whole number from 1, not {iterations!r}")
    return Limits(time.monotonic() + time_budget, iterations, timeout)


def _wrapper(model: Any) -> Callable[[Array], Any]:
    if isinstance(model, ModuleOp):
        return np.asarray

    from itc_mlir.support.arrays import as_tensor

    return as_tensor


@dataclass(frozen=True)
class _Data:
    samples: list[Sample]
    fitted: int
    """The search fits to this many, and the rest are held out."""
    expected: Rows
    goal: Goal

    @classmethod
    def of(
        cls,
        module: ModuleOp,
        calibration: Any,
        validation: Any,
        run: Callable[..., Any],
        goal: Goal,
    ) -> "_Data":
        if not is_data(calibration):
            raise InputError("tuning needs calibration data: a few dozen real inputs to run on")
        samples = _kept(read_samples(module, calibration, "calibration"))
        fitted = len(samples)
        if validation is None:
            # Data is often sorted, so neither its end nor every fourth sample is a fair part.
            samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
            fitted = max(1, int(len(samples) * (1 - _HELD_OUT_SHARE)))
        else:
            samples += _kept(read_samples(module, validation, "validation"))
        return cls(samples, fitted, list(map(run, samples)), goal)

    def scores(self, outputs: Rows) -> tuple[float, float]:
        """On the fitted samples, and on the held-out ones if there are any."""
        parts = [slice(self.fitted), slice(self.fitted, None)][: 1 + (self.fitted < len(outputs))]
        found = [self.goal.score(self.samples[p], self.expected[p], outputs[p]) for p in parts]
        return found[0], found[-1]


def _kept(samples: Iterable[Sample]) -> list[Sample]:
    """Copies, since a loader may fill one buffer again and again."""
    return [tuple(map(np.copy, sample)) for sample in samples]


def _fingerprint(module: ModuleOp, data: _Data, options: object) -> str:
    """Identify a run for resuming.

    A metric is identified by its score on some wrong outputs, and the threshold is left out.
    """
    text = io.StringIO()
    storage.print_module(module, text)
    weights = [op.weight.data.digest for op in module.walk() if isinstance(op, itc.ParameterOp)]
    wrong = [[_slightly_wrong(array) for array in outputs] for outputs in data.expected]
    facts = (text.getvalue(), weights, options, data.fitted, f"{data.scores(wrong)[0]:.4g}")
    digest = hashlib.sha256(repr((*facts, data.goal.quantity)).encode())
    for array in (array for sample in data.samples for array in sample):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _slightly_wrong(array: Array) -> Array:
    noise = np.random.default_rng(0).uniform(0.5, 1.5, array.shape)
    return np.asarray(array * noise).astype(array.dtype) if array.dtype.kind == "f" else array


@dataclass
class _Log:
    """Shows each result as it comes, and keeps the files up to date."""

    goal: Goal
    held_out: int
    output: PathLike | None
    path: PathLike | None
    progress: bool
    standard: Standard = is_confirmed
    """What the best must meet. Until the search has finished, it need only meet the goal."""

    def begin(self, fingerprint: str) -> None:
        self.history, self._start = History(fingerprint), time.monotonic()
        if self.output is not None and not Path(self.output).absolute().parent.is_dir():
            raise FormatError(f"cannot write {self.output}: its folder does not exist")
        if self.path is not None and Path(self.path).exists():
            saved = History.load(self.path)
            if saved.fingerprint == fingerprint:
                self.history = saved
                self.say(f"resuming from {len(saved.candidates)} candidates in {self.path}")
            else:
                self.say(f"starting afresh: {self.path} is of another model, data or metric")
        self._save()

    def say(self, text: str) -> None:
        if self.progress:
            print(f"itc: {time.monotonic() - self._start:4.0f} s  {text}", file=sys.stderr)

    def add(self, news: Candidate | str) -> None:
        self._save()
        if isinstance(news, str):
            self.say(news)
        elif news.failure:
            self.say(f"{news.label}: skipped: {news.failure}")
        else:
            milliseconds = 1e3 * (news.seconds or 0)
            self.say(f"{news.label}: {self.goal.quantity} {news.score:.6g}, {milliseconds:.3f} ms")

    def end(self, stopped: str | None, interrupted: bool) -> TunedRecipe:
        self._save()
        goal, best, tried = self.goal, self._best(), tuple(self.history.candidates.values())
        met = is_confirmed(best, goal)
        tuning = Tuning(
            *(str(goal), goal.quantity, goal.bound, met, best, tried),
            *(self.held_out, stopped, interrupted),
        )
        recipe = TunedRecipe(best.recipe.preset, best.recipe.rules, tuning)
        if not met:
            raise MissedTargetError(str(tuning), recipe)
        for line in str(tuning).splitlines():
            self.say(line)
        return recipe

    def _best(self) -> Candidate:
        tried, margin = self.history.candidates.values(), self.goal.margin
        return (
            fastest(one for one in tried if self.standard(one, self.goal))
            or fastest(one for one in tried if is_confirmed(one, self.goal))
            or max(tried, key=lambda one: min(margin(one.score), margin(one.held_out_score)))
        )

    def _save(self) -> None:
        if self.path is not None:
            self.history.save(self.path)
        if self.output is not None and self.history.candidates:
            self._best().recipe.save(self.output)
