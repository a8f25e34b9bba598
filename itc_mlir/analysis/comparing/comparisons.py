"""A comparison as data, and as a table and JSON."""

import math
from dataclasses import asdict, dataclass

from itc_mlir.analysis.output import cell, table, write_json
from itc_mlir.support.files import PathLike

_VERSION = 1
_WORST_SHOWN = 5


@dataclass(frozen=True)
class ValueCounts:
    """The values of a tensor in the first sample, in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[int, ...]
    range: tuple[float, float] | None
    """The quantization range, outside which values are clipped."""


@dataclass(frozen=True)
class OutputComparison:
    sqnr: float
    largest_error: float
    cosine: float


@dataclass(frozen=True)
class LayerComparison(OutputComparison):
    """One layer's error. `sqnr`, `largest_error` and `cosine` include earlier layers' error."""

    name: str
    modules: tuple[str, ...]
    op: str
    source: str
    clipped: float | None
    """The share of its values that lie outside their quantizer's range."""
    inherited: float
    """The SQNR of its worst input."""
    caused: float
    """The SQNR from the layer's own error alone, measured where that error arises."""
    effect: float | None
    """The SQNR of the worst output with only its own error. None where that is negligible."""
    quantized_for: tuple[str, ...]
    """The layers that read its values as integers, if that is most of its error."""
    distribution: ValueCounts

    @property
    def cause(self) -> str:
        if not self.quantized_for:
            return "its weights or arithmetic"
        return f"its values' range, as the input of {', '.join(self.quantized_for)}"


@dataclass(frozen=True)
class PassComparison:
    name: str
    sqnr: float
    """Of the worst output after the pass, against that before it."""


@dataclass(frozen=True)
class Comparison:
    outputs: tuple[OutputComparison, ...]
    layers: tuple[LayerComparison, ...]
    """In the model's order."""
    samples: int
    min_sqnr: float
    passes: tuple[PassComparison, ...] = ()

    @property
    def sqnr(self) -> float:
        """The SQNR of the worst output."""
        return min((output.sqnr for output in self.outputs), default=math.inf)

    @property
    def passed(self) -> bool:
        return self.sqnr >= self.min_sqnr and self.faulty_pass is None

    @property
    def ranking(self) -> list[LayerComparison]:
        """The layers that have an effect on the outputs, the worst first."""
        effects = [(x.effect, x.caused, x) for x in self.layers if x.effect is not None]
        return [layer for *_, layer in sorted(effects, key=lambda entry: entry[:2])]

    @property
    def first_divergence(self) -> LayerComparison | None:
        return next((layer for layer in self.layers if layer.sqnr < self.min_sqnr), None)

    @property
    def faulty_pass(self) -> str | None:
        return next((step.name for step in self.passes if step.sqnr < self.min_sqnr), None)

    def __str__(self) -> str:
        parts = [self._layer_table(), self._pass_table(), self._worst(), "\n".join(self.findings())]
        return "\n\n".join(filter(None, parts))

    def findings(self) -> list[str]:
        lines = [
            f"output {index}: SQNR {output.sqnr:.1f} dB, largest error {output.largest_error:.3g}, "
            f"cosine {output.cosine:.6f}, over {self.samples} sample{'s' * (self.samples != 1)}"
            for index, output in enumerate(self.outputs)
        ]
        if layer := self.first_divergence:
            place = f"{layer.name} ({layer.source})" if layer.source else layer.name
            lines.append(f"first op under {self.min_sqnr:g} dB: {layer.op} at {place}")
        if self.faulty_pass:
            lines.append(f"first pass that changed the numbers: {self.faulty_pass}")
        return lines

    def save_json(self, path: PathLike) -> None:
        summary = {
            "format": "itc-comparison",
            "version": _VERSION,
            "passed": self.passed,
            "sqnr": self.sqnr,
            "ranking": [layer.name for layer in self.ranking],
            "first_divergence": self.first_divergence and self.first_divergence.name,
            "faulty_pass": self.faulty_pass,
        }
        write_json(summary | asdict(self), path)

    def _layer_table(self) -> str:
        numbers = ("SQNR", "largest error", "cosine", "clipped", "inherited", "caused", "effect")
        rows = [
            (
                *(layer.name, layer.op, f"{layer.sqnr:.1f}", f"{layer.largest_error:.3g}"),
                *(f"{layer.cosine:.6f}", cell(layer.clipped, ".3%"), f"{layer.inherited:.1f}"),
                *(f"{layer.caused:.1f}", cell(layer.effect, ".1f")),
            )
            for layer in self.layers
        ]
        return table(("layer", "op", *numbers), rows, ("layer", "op")) if rows else ""

    def _pass_table(self) -> str:
        rows = [(step.name, f"{step.sqnr:.1f}") for step in self.passes]
        return table(("pass", "SQNR"), rows, ("pass",)) if rows else ""

    def _worst(self) -> str:
        rows = [(x.name, cell(x.effect, ".1f"), x.cause) for x in self.ranking[:_WORST_SHOWN]]
        headings = ("worst layers", "effect", "cause")
        return table(headings, rows, ("worst layers", "cause")) if rows else ""
