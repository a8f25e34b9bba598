"""The accuracy that a tuned model must have."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from itc_mlir.analysis.comparing.difference import OutputDifference
from itc_mlir.dialects.types import Array
from itc_mlir.support.errors import InputError
from itc_mlir.support.metrics import decibels

Rows = Sequence[Sequence[Array]]
"""The inputs or the outputs of each sample."""


@dataclass(frozen=True)
class Goal:
    quantity: str
    bound: float
    score: Callable[[Rows, Rows, Rows], float]
    """From the inputs, the expected outputs and a candidate's."""
    is_upper_bound: bool = False

    def __str__(self) -> str:
        return f"{self.quantity} of at {'most' if self.is_upper_bound else 'least'} {self.bound:g}"

    def margin(self, score: float | None) -> float:
        """Negative where the goal is missed."""
        if score is None or math.isnan(score):
            return -math.inf
        if score == self.bound:
            return 0.0
        return self.bound - score if self.is_upper_bound else score - self.bound

    def missing_decibels(self, score: float, ideal: float) -> float:
        """A guess at how much less noise would just meet the goal. It only steers the search."""
        if self.quantity == _SQNR:
            return self.bound - score
        if not (ideal - score) * (ideal - self.bound) > 0:
            return math.nan
        # An error grows with the noise's amplitude, and most metrics fall with its power.
        return (1 + self.is_upper_bound) * decibels(abs(ideal - score), abs(ideal - self.bound))


_SQNR = "SQNR (dB)"


def goal_from(
    min_sqnr: Any, max_error: Any, metric: Any, min_metric: Any, wrap: Callable[[Array], Any]
) -> Goal:
    """`wrap` makes an array into what the user's metric takes."""
    bounds = {"min_sqnr": min_sqnr, "max_error": max_error, "min_metric": min_metric}
    given = {name: bound for name, bound in bounds.items() if bound is not None}
    if (metric is None) != (min_metric is None):
        raise InputError("metric and min_metric go together: the function, and its least value")
    if len(given) != 1:
        raise InputError("give one target: min_sqnr, max_error, or metric with min_metric")
    ((name, bound),) = given.items()
    if not isinstance(bound, int | float | np.number) or not math.isfinite(bound):
        raise InputError(f"{name} must be a finite number, not {bound!r}")
    if metric is not None:
        return Goal("metric", float(bound), _users_score(metric, wrap))
    if min_sqnr is not None:
        return Goal(_SQNR, float(bound), lambda _, *both: OutputDifference.over(*both).sqnr)
    if bound < 0:
        raise InputError(f"max_error cannot be negative, as {bound} is")
    return Goal(
        "largest error", float(bound), lambda _, *both: OutputDifference.over(*both).largest, True
    )


def _users_score(metric: Any, wrap: Callable[[Array], Any]) -> Callable[[Rows, Rows, Rows], float]:
    if not callable(metric):
        raise InputError(f"metric must be a function of (expected, got), not {metric!r}")
    try:
        wants_inputs = "inputs" in inspect.signature(metric).parameters
    except ValueError:  # A built-in function has no signature.
        wants_inputs = False

    def joined(rows: Rows) -> tuple[Any, ...]:
        columns = zip(*rows, strict=True)
        return tuple(
            wrap(np.concatenate(list(map(np.atleast_1d, column))))
            if len({array.shape[1:] for array in column}) == 1
            else list(map(wrap, column))
            for column in columns
        )

    def score(inputs: Rows, expected: Rows, got: Rows) -> float:
        outputs = [both[0] if len(both) == 1 else both for both in map(joined, (expected, got))]
        try:
            result: Any = metric(*outputs, **({"inputs": joined(inputs)} if wants_inputs else {}))
            return float(result)
        except Exception as error:
            raise InputError(f"the metric failed: {type(error).__name__}: {error}") from error

    return score
