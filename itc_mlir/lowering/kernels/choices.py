"""The points at which a generator has several ways to compute the same thing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

_Option = TypeVar("_Option")


@dataclass
class Choices:
    """Takes the cost model's favourite, unless a measurement has settled the question."""

    settled: Mapping[str, str] = field(default_factory=dict)
    rank: int = 0
    """How far down the list to go for the open questions, in order to measure that option."""
    made: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The question and answer behind each step."""

    def pick(self, step: int, question: str, options: Sequence[_Option]) -> _Option:
        answers = {repr(option): option for option in options}
        chosen = answers.get(self.settled.get(question, ""), options[self.rank % len(options)])
        self.made[step] = (question, repr(chosen))
        return chosen
