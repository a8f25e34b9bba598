"""Recipes: a preset, and ordered rules that change how some layers are quantized."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import PathLike, read_bounded, replacing
from itc_mlir.support.limits import MOST_RECIPE_BYTES
from itc_mlir.transforms.quantization.layers import KINDS, Layer

_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """How one layer is quantized. The defaults are those of `w8a8`."""

    float: bool = False
    bf16: bool = False
    weight_bits: int = 8
    activation_bits: int = 8
    granularity: str = "channel"
    group_size: int = 32
    range: str = "mse"
    symmetric: bool = False
    equalize: bool = True
    rounding: str = "compensated"
    headroom: bool = True
    adapt: bool = True

    @property
    def is_integer(self) -> bool:
        return not (self.float or self.bf16)

    @property
    def is_dynamic(self) -> bool:
        return self.range == "dynamic"

    @property
    def adapts(self) -> bool:
        """Whether ITC may give the layer a finer range, or leave it in float."""
        return self.adapt and self.is_dynamic and self.activation_bits == 8

    def leaves_headroom(self, layer: Layer) -> bool:
        """Only where a kernel gains by it, and the input's noise outweighs the weight's."""
        form = self.weight_bits, self.activation_bits, self.granularity
        is_dense = "depthwise" not in layer.kinds
        return self.headroom and form == (8, 8, "channel") and is_dense and not self.is_dynamic


_CHOICES: dict[str, Sequence[Any]] = {
    "float": (False, True),
    "bf16": (False, True),
    "weight_bits": (4, 8),
    "activation_bits": (4, 8, 16),
    "granularity": ("tensor", "channel", "group"),
    "group_size": (8, 16, 32, 64, 128, 256),
    "range": ("minmax", "percentile", "mse", "dynamic"),
    "symmetric": (False, True),
    "equalize": (False, True),
    "rounding": ("nearest", "compensated"),
    "headroom": (False, True),
    "adapt": (False, True),
}
_TEXT_KEYS = ("module", "op", "reason")

Rule = Mapping[str, Any]

_FOUR_BITS: list[Rule] = [
    {"weight_bits": 4, "granularity": "group"},
    {"op": "depthwise", "weight_bits": 8},
    {"op": "head", "weight_bits": 8, "granularity": "channel"},
]
PRESETS: dict[str, list[Rule]] = {
    "w8a8": [],
    "w8a16": [{"activation_bits": 16}],
    "w4a8": _FOUR_BITS,
    "w8a8-dynamic": [{"range": "dynamic", "group_size": 128}],
    "w4a8-dynamic": [*_FOUR_BITS, {"range": "dynamic"}],
    "w8a8-mixed": [
        {"headroom": False},
        *({"op": kind, "activation_bits": 16} for kind in ("down_projection", "head")),
    ],
    "bf16": [{"bf16": True}],
}


@dataclass(frozen=True)
class Recipe:
    """A preset, and rules that override it. Of the rules that match a layer, the last wins.

    A rule is a dict, as in a recipe file: `{"module": "blocks.*.mlp", "activation_bits": 16}`.
    """

    preset: str = "w8a8"
    rules: Sequence[Rule] = field(default=())

    def __post_init__(self) -> None:
        _require_one_of(self.preset, list(PRESETS), "the preset")
        if not isinstance(self.rules, list | tuple):
            raise InputError(f"the rules must be a list, not {self.rules!r}")
        for number, rule in enumerate(self.rules, 1):
            _check_rule(rule, f"rule {number}")
        object.__setattr__(self, "rules", tuple(map(dict, self.rules)))

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        try:
            fields = json.loads(
                read_bounded(path, MOST_RECIPE_BYTES),
                parse_float=_number,
                object_pairs_hook=_without_repeated_keys,
            )
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise FormatError(f"{path} is not a recipe: it must hold one JSON object")
        try:
            _require_known_keys(fields, ("version", "preset", "rules"), "the recipe")
            _require_one_of(fields.pop("version", None), [_VERSION], "the version")
            return cls(**fields)
        except InputError as error:
            raise FormatError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        fields = {"version": _VERSION, "preset": self.preset, "rules": self.rules}
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    def settings_of(self, layer: Layer) -> Settings:
        settings = Settings()
        for rule in (*PRESETS[self.preset], *self.rules):
            if _matches(rule, layer):
                settings = replace(settings, **{key: rule[key] for key in rule.keys() & _CHOICES})
        return settings

    @property
    def needs_data(self) -> bool:
        """Whether layers that no rule singles out get static ranges."""
        general = (
            rule for rule in (*PRESETS[self.preset], *self.rules) if not {"module", "op"} & {*rule}
        )
        settings = {key: value for rule in general for key, value in rule.items()}
        return settings.get("range") != "dynamic" and not (
            settings.get("float") or settings.get("bf16")
        )

    @property
    def has_dynamic_ranges(self) -> bool:
        return any(rule.get("range") == "dynamic" for rule in (*PRESETS[self.preset], *self.rules))

    def check_paths(self, paths: Collection[str]) -> None:
        """As `check_against`, for a model of which only the modules' paths are known yet."""
        for number, rule in enumerate(self.rules, 1):
            pattern = rule.get("module", "*").partition("#")[0]
            if not any(path == pattern or fnmatchcase(path, pattern) for path in paths):
                hint = _suggestion(pattern, paths, 0)
                raise InputError(f"rule {number} of the recipe matches no module{hint}")

    def check_against(self, layers: Sequence[Layer]) -> None:
        """Refuse a rule that matches nothing, which is most likely misspelt."""
        for number, rule in enumerate(self.rules, 1):
            if not any(_matches(rule, layer) for layer in layers):
                wanted = " and ".join(
                    f"{key} {rule[key]!r}" for key in ("module", "op") if key in rule
                )
                raise InputError(
                    f"rule {number} of the recipe ({wanted or 'every layer'}) matches no "
                    f"convolution or linear{_nearest_layer(rule, layers)}"
                )


@dataclass(frozen=True)
class _PartRecipe(Recipe):
    path: str = ""

    def settings_of(self, layer: Layer) -> Settings:
        named = replace(layer, name=f"{self.path}.{layer.name}".lstrip("."))
        named.modules = [f"{self.path}.{module}".strip(".") for module in layer.modules]
        return super().settings_of(named)

    def check_against(self, layers: Sequence[Layer]) -> None:
        """A rule may be meant for another part."""


def for_part(recipe: Recipe, path: str) -> Recipe:
    """The recipe of a whole model, for its submodule at `path` when that is compiled by itself."""
    return _PartRecipe(recipe.preset, recipe.rules, path)


RecipeLike = Recipe | PathLike


def as_recipe(recipe: RecipeLike) -> Recipe:
    """From a recipe, a preset's name or a recipe file's path."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise InputError(f"expected a preset's name, a Recipe or a file's path, not {recipe!r}")
    if isinstance(recipe, str):
        names_a_file = Path(recipe).suffix or os.sep in recipe or os.path.isfile(recipe)
        if recipe in PRESETS or not names_a_file:
            return Recipe(recipe)
    return Recipe.load(recipe)


def _number(text: str) -> float:
    """JSON does not tell 8 from 8.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice in one object")
    return dict(pairs)


def _matches(rule: Rule, layer: Layer) -> bool:
    if "op" in rule and rule["op"] not in layer.kinds:
        return False
    if "module" not in rule:
        return True
    pattern = rule["module"]
    return any(name == pattern or fnmatchcase(name, pattern) for name in _names(layer))


def _names(layer: Layer) -> list[str]:
    """The layer's name, its modules, and every module that holds one of those."""
    paths = [path.split(".") for path in (layer.name, *layer.modules)]
    return [".".join(parts[: depth + 1]) for parts in paths for depth in range(len(parts))]


def _nearest_layer(rule: Rule, layers: Sequence[Layer]) -> str:
    candidates = [layer for layer in layers if "op" not in rule or rule["op"] in layer.kinds]
    if candidates and "module" in rule:
        return _suggestion(rule["module"], {name for one in candidates for name in _names(one)}, 0)
    kinds = [kind for kind in KINDS if any(kind in layer.kinds for layer in layers)]
    return f"; the model's kinds of layer are {', '.join(kinds)}" if kinds else ""


def _check_rule(rule: object, place: str) -> None:
    if not isinstance(rule, Mapping):
        raise InputError(f"{place} must be an object with keys such as 'module', not {rule!r}")
    _require_known_keys(rule, (*_TEXT_KEYS, *_CHOICES), place)
    for key, value in rule.items():
        if choices := KINDS if key == "op" else _CHOICES.get(key):
            _require_one_of(value, choices, f"{key} in {place}")
        elif not isinstance(value, str):
            raise InputError(f"{key} in {place} must be a string, not {value!r}")
    if not rule.keys() & _CHOICES:
        raise InputError(f"{place} sets nothing; it can set {', '.join(_CHOICES)}")


def _require_known_keys(fields: Mapping[Any, Any], known: Sequence[str], place: str) -> None:
    for key in fields:
        if key not in known:
            hint = _suggestion(str(key), known) or f"; the keys are {', '.join(known)}"
            raise InputError(f"{place} has the unknown key {key!r}{hint}")


def _require_one_of(value: object, choices: Sequence[Any], what: str) -> None:
    kind = type(choices[0])
    if type(value) is kind and value in choices:
        return
    hint = ""
    if kind is str and isinstance(value, str):
        hint = _suggestion(value.lower(), choices)
    elif kind is int and type(value) is int and len(choices) > 1:
        hint = f"; did you mean {min(reversed(choices), key=lambda n: abs(n - value))}?"
    *others, last = map(json.dumps, choices)
    listed = f"{', '.join(others)} or {last}" if others else last
    raise InputError(f"{what} must be {listed}, not {json.dumps(value, default=repr)}{hint}")


def _suggestion(name: str, known: Collection[str], cutoff: float = 0.5) -> str:
    nearest = get_close_matches(name, sorted(known), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
