"""Decides which recipes to measure. The search is deterministic for a given history."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from itc_mlir.analysis.tuning.goal import Goal
from itc_mlir.analysis.tuning.history import Candidate, Sensitivity
from itc_mlir.analysis.tuning.ladder import (
    CHANGES,
    FLOAT,
    Change,
    Choices,
    Ladder,
    Rung,
    recipe_for,
    rungs_above,
)
from itc_mlir.analysis.tuning.trials import Trials
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.recipe import Recipe

_MOST_FREE_TRIES = 8
"""Another range method seldom helps, so only the most sensitive layers try each."""
_MOST_GUESSES = 4
_MOST_FAILED_UNDOS = 3
_LEAST_COST = 0.02
"""As a share of a layer's time. A smaller difference is the clock's noise."""
_MOST_EFFECT = 1e6

Test = Callable[[Candidate], bool]
Standard = Callable[[Candidate, Goal], bool]


def is_confirmed(candidate: Candidate, goal: Goal) -> bool:
    return min(goal.margin(candidate.score), goal.margin(candidate.held_out_score)) >= 0


def has_room(candidate: Candidate, goal: Goal) -> bool:
    """Whether the goal would hold if new data lost as much again as the held-out samples did.

    Of many candidates, the one that only just passes a few samples has usually been lucky.
    """
    fitted, held_out = goal.margin(candidate.score), goal.margin(candidate.held_out_score)
    return is_confirmed(candidate, goal) and 2 * held_out >= fitted


@dataclass
class Search:
    base: Recipe
    layers: Sequence[Layer]
    goal: Goal
    ideal: float
    """The score of outputs that have no error."""
    trials: Trials

    def run(self) -> Standard:
        """Run the search, and return the acceptance test that it applied to the candidates."""
        baseline = self._measure("baseline", self.base)
        if is_confirmed(baseline, self.goal) or not self.layers:
            return is_confirmed
        all_float = {"float": True, "reason": "no faster recipe met the target"}
        floats = self._measure("all in float", Recipe(self.base.preset, [all_float]))
        if not floats.failure and not is_confirmed(floats, self.goal):
            return is_confirmed
        # A metric against labels can differ between the two sets of samples with no error at all.
        standard = has_room if floats.failure or has_room(floats, self.goal) else is_confirmed
        ladder, test = self._ladder(baseline, floats), self._fits
        height, winner = (0, baseline) if test(baseline) else self._climb(ladder, 0, baseline, test)
        if winner and not standard(winner, self.goal):
            test = self._meets(standard)
            height, winner = self._climb(ladder, height, winner, test)
        self._undo(ladder.choices(height), test)
        return standard

    def _fits(self, candidate: Candidate) -> bool:
        return self.goal.margin(candidate.score) >= 0

    def _meets(self, standard: Standard) -> Test:
        return lambda candidate: standard(candidate, self.goal)

    def _measure(self, label: str, recipe: Recipe) -> Candidate:
        return self.trials.measure({label: recipe})[0]

    def _ladder(self, baseline: Candidate, floats: Candidate) -> Ladder:
        found = self.trials.sensitivities("the baseline", self.base, effects=True)
        by_name = {layer.name: layer for layer in self.layers}
        grounds = {
            name: Rung(tuple(map(by_name.__getitem__, one.layers)), None, _effect(one), 0.0)
            for name, one in sorted(found.items(), key=lambda entry: -_effect(entry[1]))
        }
        options = {
            name: [Rung(ground.layers, FLOAT, 0.0, _cost(ground, baseline, floats))]
            for name, ground in grounds.items()
        }
        for change in CHANGES:
            for name, option in self._options(change, grounds, found, baseline).items():
                options[name].append(option)
        return Ladder([list(rungs_above(grounds[name], options[name])) for name in grounds])

    def _options(
        self,
        change: Change,
        grounds: dict[str, Rung],
        before: dict[str, Sensitivity],
        baseline: Candidate,
    ) -> dict[str, Rung]:
        """Make the change everywhere at once, and see each layer's new noise and time."""
        names = list(grounds)[: _MOST_FREE_TRIES if change.is_free else None]
        changed = {
            name: rung
            for name in names
            if before[name].noise > 0
            and any((rung := Rung(grounds[name].layers, change, 0.0, 0.0)).rules(self.base))
        }
        if not changed:
            return {}
        rules = recipe_for(self.base, {rung.layers: rung for rung in changed.values()}).rules
        reason = {"reason": "no recipe with fewer changes was faster and met the target"}
        own = len(self.base.rules)
        recipe = Recipe(self.base.preset, [*rules[:own], *({**r, **reason} for r in rules[own:])])
        timed = None if change.is_free else self._measure(f"all with {change.label}", recipe)
        if timed and timed.failure:
            return {}
        after = self.trials.sensitivities(change.label, recipe, effects=False)
        return {
            name: Rung(
                rung.layers,
                change,
                grounds[name].effect * after[name].noise / before[name].noise,
                _cost(rung, baseline, timed) if timed else 0.0,
            )
            for name, rung in changed.items()
            if name in after
        }

    def _climb(
        self, ladder: Ladder, low: int, latest: Candidate, test: Test
    ) -> tuple[int, Candidate | None]:
        """The lowest height above `low` that passes, and its candidate unless that is the top."""
        high, winner, at, rounds = ladder.top, None, low, 0
        while high - low > 1:
            count = min(self.trials.width, high - low - 1)
            heights = [low + (high - low) * n // (count + 1) for n in range(1, count + 1)]
            guess = self._guess(ladder, at, latest, test) if rounds < _MOST_GUESSES else None
            if guess is not None:
                heights[-1] = min(max(guess, low + 1), high - 1)
            recipes = {h: recipe_for(self.base, ladder.choices(h)) for h in sorted(heights)}
            tried = self.trials.measure({f"the best {h} changes": r for h, r in recipes.items()})
            for at, latest in zip(recipes, tried, strict=True):
                if test(latest):
                    high, winner = at, latest
                    break
                low = at
            rounds += 1
        return high, winner

    def _guess(self, ladder: Ladder, height: int, measured: Candidate, test: Test) -> int | None:
        """Where the estimates say that the goal lies, starting from a measured height."""
        if measured.score is None or measured.held_out_score is None:
            return None
        scores = [measured.score] + [measured.held_out_score] * (test != self._fits)
        missing = self.goal.missing_decibels(min(scores, key=self.goal.margin), self.ideal)
        wanted = ladder.decibels[height] + missing
        return bisect_left(ladder.decibels, wanted) if math.isfinite(wanted) else None

    def _undo(self, choices: Choices, test: Test) -> None:
        """Undo the changes that gain the least, starting with those that cost time."""
        for costly in (True, False):
            needed = set[tuple[Layer, ...]]()
            while len(needed) < _MOST_FAILED_UNDOS:
                rungs = [r for r in choices.values() if r.below and (r.cost > 0) == costly]
                rungs = [rung for rung in rungs if rung.layers not in needed]
                if not rungs or (rung := min(rungs, key=lambda r: r.gain)).below is None:
                    break
                fewer = {**choices, rung.layers: rung.below}
                label = f"undo at {rung.layers[0].name}"
                if test(self._measure(label, recipe_for(self.base, fewer))):
                    choices = fewer
                else:
                    needed.add(rung.layers)


def _effect(sensitivity: Sensitivity) -> float:
    """Finite, so that sums and ratios of effects are too."""
    return min(sensitivity.effect, _MOST_EFFECT)


def _cost(rung: Rung, baseline: Candidate, changed: Candidate) -> float:
    before, after = (
        sum(candidate.layer_seconds.get(layer.name, 0.0) for layer in rung.layers)
        for candidate in (baseline, changed)
    )
    return max(after - before, _LEAST_COST * before, 1e-9)
