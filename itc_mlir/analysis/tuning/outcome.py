"""How a search ended."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from itc_mlir.analysis.tuning.history import Candidate
from itc_mlir.transforms.quantization.recipe import Recipe

_SAME_SPEED = 1.02


@dataclass(frozen=True)
class Tuning:
    target: str
    quantity: str
    bound: float
    met: bool
    best: Candidate
    """The fastest that meets the target, or if there is none, the most accurate."""
    candidates: tuple[Candidate, ...]
    held_out_samples: int
    stopped: str | None = None
    """Why the search ended early, if it did."""
    interrupted: bool = False

    def __str__(self) -> str:
        best, count = self.best, self.held_out_samples
        check = f"{best.held_out_score:.6g} on {count} held-out sample{'s' * (count != 1)}"
        lines = [
            f"{'met' if self.met else 'missed'} the target, {self.target}",
            f"the best of {len(self.candidates)} candidates has {best.score:.6g}, "
            f"{check if count else 'with no sample to spare for a check'}, "
            f"in {1e3 * (best.seconds or 0):.3f} ms",
        ]
        return "\n".join(
            [*lines, f"the search ended early: {self.stopped}"] if self.stopped else lines
        )


@dataclass(frozen=True, eq=False)
class TunedRecipe(Recipe):
    """An ordinary recipe, with the record of the search that found it."""

    tuning: Tuning | None = field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self.preset, self.rules) == (
            other.preset,
            other.rules,
        )


def fastest(candidates: Iterable[Candidate]) -> Candidate | None:
    """The fastest candidate. Among those within timing noise, prefer the fewest rules."""
    timed = [(candidate.seconds or 0.0, candidate) for candidate in candidates]
    least = min((seconds for seconds, _ in timed), default=0.0)
    close = [(seconds, one) for seconds, one in timed if seconds <= _SAME_SPEED * least]
    return min(close, key=lambda e: (len(e[1].recipe.rules), e[0]))[1] if close else None
