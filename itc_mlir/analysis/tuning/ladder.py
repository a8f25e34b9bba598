"""Ranks the changes that make a layer more accurate, by error removed per unit of added time.

The ranked list is the ladder, and each change is a rung. Height `n` applies the first `n` changes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.recipe import Recipe, Rule, Settings

_WORTH_A_RULE = 0.8
"""The most of a layer's noise that a change may leave."""


@dataclass(frozen=True, eq=False)
class Change:
    label: str
    settings: Rule
    kind: str | None = None
    """The kind of layer that it suits, if not all."""
    is_free: bool = False
    """Whether the kernels stay the same."""

    def rule_for(self, layer: Layer, now: Settings) -> Rule:
        """Only the settings that differ. It is empty if the change does not apply."""
        if (self.kind and self.kind not in layer.kinds) or (self.is_free and now.is_dynamic):
            return {}
        if now.bf16:  # Only float is more accurate.
            return dict(self.settings) if self is FLOAT else {}
        return {key: value for key, value in self.settings.items() if getattr(now, key) != value}


_BYTE_WEIGHTS = {"weight_bits": 8, "granularity": "channel"}
FLOAT = Change("float", {"float": True})
CHANGES = (
    Change("16-bit activations", {"activation_bits": 16, **_BYTE_WEIGHTS}),
    Change("bfloat16", {"bf16": True}),
    Change("8-bit weights per channel", _BYTE_WEIGHTS),
    Change("ranges per group", {"granularity": "group", "range": "dynamic"}, "linear"),
    Change("equalization", {"equalize": True}, is_free=True),
    *(Change(f"{r} range", {"range": r}, is_free=True) for r in ("mse", "minmax", "percentile")),
)


@dataclass(frozen=True)
class Rung:
    """One change to the layers that read one tensor, with its estimated error and cost."""

    layers: tuple[Layer, ...]
    change: Change | None
    effect: float
    """Their noise at the worst output, as a share of its power."""
    cost: float
    """Seconds more than without the change."""
    below: "Rung | None" = None

    @property
    def gain(self) -> float:
        return self.below.effect - self.effect if self.below else 0.0

    @property
    def worth(self) -> float:
        extra = self.cost - self.below.cost if self.below else 0.0
        return self.gain / extra if extra > 0 else math.inf

    def rules(self, base: Recipe) -> Iterator[Rule]:
        for layer in self.layers:
            if self.change and (rule := self.change.rule_for(layer, base.settings_of(layer))):
                yield {"module": layer.name, **rule, "reason": self._reason(self.change)}

    def _reason(self, change: Change) -> str:
        ground = self
        while ground.below:
            ground = ground.below
        before = f"quantizing it alone leaves {decibels(1, ground.effect):.1f} dB at the output"
        after = f"about {decibels(1, self.effect):.1f} dB" if self.effect else "no error"
        price = f"about {self.cost * 1e6:,.0f} us" if self.cost else "no time"
        return f"{before}; with {change.label}, {after}, for {price}"


Choices = Mapping[tuple[Layer, ...], Rung]


def rungs_above(ground: Rung, options: Sequence[Rung]) -> Iterator[Rung]:
    """Yield ever more accurate options, each time the one with the best gain for its cost."""
    rung = ground
    while rung.change is not FLOAT:
        above = [
            replace(option, below=rung)
            for option in options
            if option.change is FLOAT or option.effect < _WORTH_A_RULE * rung.effect
        ]
        rung = max(above, key=lambda option: (option.worth, option.gain))
        yield rung


class Ladder:
    """Height 0 is the baseline, and at the top every layer is in float."""

    def __init__(self, chains: Sequence[Sequence[Rung]]) -> None:
        # A rung comes no sooner than those below it, even if a skipped option left it worth more.
        ranked = [
            (worth, rung)
            for chain in chains
            for worth, rung in zip(accumulate((r.worth for r in chain), min), chain, strict=True)
        ]
        self._rungs = [rung for _, rung in sorted(ranked, key=lambda entry: -entry[0])]
        left = accumulate((rung.gain for rung in reversed(self._rungs)), initial=0.0)
        self.decibels = [decibels(1, noise) for noise in left][::-1]
        """The estimated SQNR at each height."""
        self.top = len(self._rungs)

    def choices(self, height: int) -> Choices:
        return {rung.layers: rung for rung in self._rungs[:height]}


def recipe_for(base: Recipe, choices: Choices) -> Recipe:
    """In the order of their names, so that a module's rule comes before its children's."""
    rules = [rule for rung in choices.values() for rule in rung.rules(base)]
    return Recipe(base.preset, [*base.rules, *sorted(rules, key=lambda rule: rule["module"])])
