"""All that a search has measured, in a file from which a rerun resumes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from itc_mlir.analysis.output import write_json
from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.quantization.recipe import Recipe, Rule

_FORMAT, _VERSION = "itc-tuning", 1


@dataclass(frozen=True)
class Sensitivity:
    """How much error comes from quantizing the layers that read one tensor."""

    layers: tuple[str, ...]
    noise: float
    """The power of their error, as a share of their results'."""
    effect: float
    """The same for the worst output, with only these layers quantized."""


@dataclass(frozen=True)
class Candidate:
    label: str
    recipe: Recipe
    score: float | None = None
    """On the samples that the search fits to."""
    held_out_score: float | None = None
    seconds: float | None = None
    """The time of its kernels."""
    layer_seconds: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


@dataclass
class History:
    fingerprint: str
    """Of the model, the data and whatever else the measurements depend on."""
    candidates: dict[str, Candidate] = field(default_factory=dict)
    sensitivities: dict[str, dict[str, Sensitivity]] = field(default_factory=dict)
    """Both are by `key_of` their recipes."""

    def save(self, path: PathLike) -> None:
        fields = asdict(self) | {"candidates": list(map(asdict, self.candidates.values()))}
        write_json({"format": _FORMAT, "version": _VERSION} | fields, path)

    @classmethod
    def load(cls, path: PathLike) -> "History":
        try:
            fields = json.loads(Path(path).read_bytes())
            if (fields["format"], fields["version"]) != (_FORMAT, _VERSION):
                raise FormatError(f"{path} is not a tuning history of version {_VERSION}")
            candidates = [_candidate(**entry) for entry in fields["candidates"]]
            sensitivities = {
                key: {name: _sensitivity(**entry) for name, entry in entries.items()}
                for key, entries in fields["sensitivities"].items()
            }
            by_key = {key_of(candidate.recipe): candidate for candidate in candidates}
            return cls(fields["fingerprint"], by_key, sensitivities)
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
        except (
            AttributeError,
            InputError,
            KeyError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise FormatError(f"{path} is not a whole tuning history: {error!r}") from error


def key_of(recipe: Recipe) -> str:
    """Equal for recipes that differ only in their reasons."""
    return json.dumps([recipe.preset, *map(_without_reason, recipe.rules)], sort_keys=True)


def _without_reason(rule: Rule) -> Rule:
    return {key: value for key, value in rule.items() if key != "reason"}


def _candidate(
    label: str, recipe: Any, layer_seconds: Any, failure: str | None, **numbers: Any
) -> Candidate:
    score, held_out, seconds = (
        None if failure else float(numbers[name]) for name in ("score", "held_out_score", "seconds")
    )
    by_layer = {name: float(time) for name, time in layer_seconds.items()}
    return Candidate(str(label), Recipe(**recipe), score, held_out, seconds, by_layer, failure)


def _sensitivity(layers: Sequence[str], noise: Any, effect: Any) -> Sensitivity:
    return Sensitivity(tuple(layers), float(noise), float(effect))
