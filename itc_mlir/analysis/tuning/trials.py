"""Sends recipes to the workers, measuring each only once and within the search's limits."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from itc_mlir.analysis.tuning.bench import Measurement
from itc_mlir.analysis.tuning.goal import Rows
from itc_mlir.analysis.tuning.history import Candidate, History, Sensitivity, key_of
from itc_mlir.analysis.tuning.workers import Failure, Workers
from itc_mlir.support.errors import ExecutionError
from itc_mlir.transforms.quantization.recipe import Recipe

_LONGEST_BASELINE = 3600.0
_LEAST_PATIENCE = 30.0
_PATIENCE = 10
"""By default, a candidate has hung once it takes this many times as long as the slowest so far."""


class LimitReached(Exception):
    """The search must end with what it has. The message says why."""


@dataclass(frozen=True)
class Limits:
    deadline: float
    """On the monotonic clock."""
    iterations: int
    timeout: float | None


@dataclass
class Trials:
    workers: Callable[[], Workers]
    """Called only when something is not in the history."""
    history: History
    limits: Limits
    scores: Callable[[Rows], tuple[float, float]]
    """On the samples that the search fits to, and on the others."""
    on_news: Callable[[Candidate | str], None]
    _iterations: int = 0
    _slowest: float = 0.0

    def measure(self, recipes: Mapping[str, Recipe]) -> list[Candidate]:
        """The recipes are given by their labels."""
        known = self.history.candidates
        waiting = [(label, one) for label, one in recipes.items() if key_of(one) not in known]
        while waiting:
            if (room := self.limits.iterations - self._iterations) <= 0:
                raise LimitReached("it reached the limit on iterations")
            count = min(room, self._ready().width)
            batch, waiting = waiting[:count], waiting[count:]
            results = self._run([methodcaller("measure", recipe) for _, recipe in batch])
            for (label, recipe), result in zip(batch, results, strict=True):
                self._record(label, recipe, result)
        return [known[key_of(recipe)] for recipe in recipes.values()]

    def sensitivities(self, label: str, recipe: Recipe, effects: bool) -> dict[str, Sensitivity]:
        """Empty if they cannot be measured."""
        known, key = self.history.sensitivities, key_of(recipe)
        if key not in known:
            (result,) = self._run([methodcaller("sensitivities", recipe, effects)], not effects)
            if isinstance(result, Failure):
                self.on_news(f"skipped each layer's noise with {label}: {result.reason}")
                return {}
            known[key] = result
            self.on_news(f"measured each layer's noise with {label}")
        return known[key]

    @property
    def width(self) -> int:
        return self.workers().width if self._slowest else 1

    def _ready(self) -> Workers:
        if self.history.candidates and time.monotonic() >= self.limits.deadline:
            raise LimitReached("it ran out of time")
        return self.workers()

    def _run(self, calls: Sequence[methodcaller], can_hang: bool = True) -> list[Any]:
        """The baseline is measured whatever the budget, so that there is always a result."""
        workers, start = self._ready(), time.monotonic()
        patience = max(_PATIENCE * self._slowest, _LEAST_PATIENCE)
        timeout = self.limits.timeout or (patience if self._slowest else _LONGEST_BASELINE)
        left = self.limits.deadline - start if self.history.candidates else timeout
        is_last = left < timeout or not can_hang
        results = workers.run(calls, max(left, 0) if is_last else timeout)
        if not any(isinstance(result, Failure) and result.is_timeout for result in results):
            self._slowest = max(self._slowest, time.monotonic() - start)
        elif is_last:
            raise LimitReached("it ran out of time")
        return results

    def _record(self, label: str, recipe: Recipe, result: Measurement | Failure) -> None:
        if isinstance(result, Measurement):
            scores = self.scores(result.outputs)
            candidate = Candidate(label, recipe, *scores, result.seconds, result.layer_seconds)
        elif self.history.candidates:
            candidate = Candidate(label, recipe, failure=result.reason)
        else:
            raise ExecutionError(f"the baseline cannot be measured: {result.reason}")
        self._iterations += 1
        self.history.candidates[key_of(recipe)] = candidate
        self.on_news(candidate)
