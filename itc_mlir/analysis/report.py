"""`itc.save_report`: one HTML page that needs no network and no script."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import pairwise

from jinja2 import Environment, StrictUndefined

from itc_mlir.analysis.comparing.comparisons import Comparison, ValueCounts
from itc_mlir.analysis.output import cell, write_text
from itc_mlir.analysis.profiling.profiles import Profile, abbreviated
from itc_mlir.analysis.tuning.outcome import TunedRecipe, Tuning
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike

_WORST_SHOWN = 6
_TICKS = 5
_NUMBER_OR_DOT = re.compile(r"(?<![\w.])\d+\.\d+(?![.\d])|(?P<dot>\.)(?=\S)")


def save_report(path: PathLike, *results: Comparison | Profile | TunedRecipe) -> None:
    """Write an HTML report of results from `itc.compare`, `itc.profile` and `itc.tune`.

    Pass at most one result of each kind, in any order.
    """
    given = {type(result): result for result in results}
    if len(given) != len(results) or not given or given.keys() - {Comparison, Profile, TunedRecipe}:
        raise InputError("a report takes the results of compare, profile and tune, one of each")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"cell": cell, "abbreviated": abbreviated, "split_names": _split_names}
    template = environment.from_string(
        (files("itc_mlir.analysis") / "report.html").read_text("utf-8")
    )
    charts = (_error_chart, _histogram, _time_chart, _candidate_chart)
    page = template.render(
        {chart.__name__.lstrip("_"): chart for chart in charts},
        comparison=given.get(Comparison),
        profile=given.get(Profile),
        tuning=getattr(given.get(TunedRecipe), "tuning", None),
        worst_shown=_WORST_SHOWN,
    )
    write_text(page, path)


def _split_names(text: str) -> list[str]:
    """Split after each dot of a module path, where a line may wrap. Decimal numbers stay whole."""
    cuts = [match.end() for match in _NUMBER_OR_DOT.finditer(text) if match["dot"]]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@dataclass(frozen=True)
class _Axis:
    label: str
    low: float
    high: float

    @classmethod
    def around(cls, label: str, values: Iterable[float]) -> "_Axis":
        finite = list(filter(math.isfinite, values)) or [0.0]
        low, high = min(finite), max(finite)
        pad = 0.06 * (high - low or abs(high) or 1)
        return cls(label, low - pad if low else low, high + pad)

    def share(self, value: float) -> float:
        """The value's position along the axis, clamped to the range from 0 to 1."""
        return min(max(0.0, (value - self.low) / (self.high - self.low)), 1.0)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / _TICKS
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


@dataclass(frozen=True)
class _Mark:
    x: float
    y: float
    style: str
    title: str = ""


@dataclass(frozen=True)
class _Chart:
    x: _Axis
    y: _Axis
    line: Sequence[_Mark] = ()
    dots: Sequence[_Mark] = ()
    bars: Sequence[_Mark] = ()
    bar_width: float = 0.8
    level: float | None = None
    limits: Sequence[float] = field(default=())


def _error_chart(comparison: Comparison) -> _Chart:
    worst = {layer.name for layer in comparison.ranking[:_WORST_SHOWN]}
    layers = list(enumerate(comparison.layers, 1))
    line = [_Mark(n, layer.sqnr, "") for n, layer in layers]
    dots = [
        _Mark(n, x.effect, "hot" if x.name in worst else "plain", f"{x.name}: {x.effect:.1f} dB")
        for n, x in layers
        if x.effect is not None
    ]
    decibels = _Axis.around("SQNR (dB)", (mark.y for mark in (*line, *dots)))
    return _Chart(_Axis("layer, in model order", 0, len(layers) + 1), decibels, line, dots)


def _histogram(values: ValueCounts) -> _Chart:
    width = (values.high - values.low) / len(values.counts)
    bars = [
        _Mark(values.low + (n + 0.5) * width, math.log10(1 + count), "plain", f"{count:,} values")
        for n, count in enumerate(values.counts)
    ]
    limits = values.range or ()
    x = _Axis.around("value", (values.low, values.high, *limits))
    y = _Axis.around("log10 of count", (0, *(bar.y for bar in bars)))
    return _Chart(x, y, bars=bars, bar_width=width, limits=limits)


def _time_chart(profile: Profile) -> _Chart:
    unit, factor = profile.shown_unit
    bars = [
        _Mark(
            n, k.time * factor, "plain" if k.integer else "float", abbreviated(k.modules) or k.name
        )
        for n, k in enumerate(profile.kernels, 1)
    ]
    times = _Axis.around(unit, (0, *(bar.y for bar in bars)))
    return _Chart(_Axis("kernel, in execution order", 0, len(bars) + 1), times, bars=bars)


def _candidate_chart(tuning: Tuning) -> _Chart:
    dots = [
        _Mark(1e3 * one.seconds, one.score, "hot" if one is tuning.best else "plain", one.label)
        for one in sorted(tuning.candidates, key=lambda one: one is tuning.best)
        if one.seconds is not None and one.score is not None
    ]
    # Leave a far outlier, such as the float model's SQNR, out of the axis range, or it would
    # squeeze the other dots into a line. It is drawn on the edge instead.
    distances = sorted(abs(dot.y - tuning.bound) for dot in dots)
    reach = 2 * distances[max(len(distances) - 2, 0)]
    near = [dot.y for dot in dots if abs(dot.y - tuning.bound) <= reach or len(dots) < 3]
    x = _Axis.around("kernel time (ms)", (0, *(dot.x for dot in dots)))
    y = _Axis.around(tuning.quantity, (tuning.bound, *near))
    return _Chart(x, y, dots=dots, level=tuning.bound)
