"""Compares two versions layer by layer. Its memory does not grow with the number of samples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.analysis.comparing.alignment import PLUMBING, Pair, Values, align
from itc_mlir.analysis.comparing.attribution import Effects, LocalError, local_errors
from itc_mlir.analysis.comparing.comparisons import LayerComparison, ValueCounts
from itc_mlir.analysis.comparing.difference import Difference
from itc_mlir.analysis.comparing.graph import RoundingOp
from itc_mlir.analysis.comparing.versions import Interpreted
from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import F64, Array
from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.samples import Sample
from itc_mlir.transforms.quantization.statistics import is_mask

_BINS = 48
_SETS_ITS_OWN_RANGE = itc.WeightedOp | itc.RowNormOp | itc.BatchNormOp
_STANDS_OUT = 2


class _Size(NamedTuple):
    peak: float
    crest: float
    """The peak over the median magnitude of the values that are not zero."""

    @classmethod
    def of(cls, values: Array) -> "_Size":
        magnitudes = np.abs(_plain(values))
        if not (peak := float(magnitudes.max(initial=0))):
            return cls(0.0, 0.0)
        return cls(peak, peak / float(np.median(magnitudes[magnitudes > 0])))


class Layerwise:
    """Causes and effects are measured on the first `probes` samples, since each takes many runs."""

    def __init__(
        self, reference: Interpreted, candidate: Interpreted, first: Sample, probes: int
    ) -> None:
        self._reference, self._candidate, self._probes = reference, candidate, probes
        expected, got = reference.unrounded(first), candidate.unrounded(first)
        self._alignment = align(reference.module, expected, candidate.module, got)
        self._pairs = self._alignment.pairs
        self._blamed = self._blame({p: _Size.of(expected[p.reference]) for p in self._pairs})
        self._quantizers = defaultdict[Pair, list[RoundingOp]](list)
        for quantizer, pair in self._blamed.items():
            self._quantizers[pair].append(quantizer)
        self._ranges = {one: limits for one in self._blamed if (limits := one.range)}
        self._distributions = {p: self._distribution(p, expected, got) for p in self._pairs}
        self._differences = {pair: Difference() for pair in self._pairs}
        self._clipped = {quantizer: list[float]([0, 0]) for quantizer in self._ranges}
        self._effects = Effects(reference, self._cause_of)

    def add(self, sample: Sample) -> tuple[Sequence[Array], Sequence[Array]]:
        """Gives the outputs of both versions."""
        watched: list[SSAValue] = [pair.candidate for pair in self._pairs]
        watched += [quantizer.op.input for quantizer in self._ranges]
        expected = self._reference.run(sample, [pair.reference for pair in self._pairs])
        got = self._candidate.run(sample, dict.fromkeys(watched))
        for pair, difference in self._differences.items():
            difference.add(expected.values[pair.reference], got.values[pair.candidate])
        for quantizer, (low, high) in self._ranges.items():
            values, counts = got.values[quantizer.op.input], self._clipped[quantizer]
            counts[0] += np.count_nonzero((values < low) | (values > high))
            counts[1] += values.size
        outputs = expected.outputs, got.outputs
        del got
        if self._effects.samples < self._probes:
            errors = local_errors(self._alignment, expected.values, self._candidate, sample)
            self._effects.add(sample, errors)
        return outputs

    def layers(self) -> tuple[LayerComparison, ...]:
        return tuple(map(self._layer, self._pairs))

    def _blame(self, sizes: dict[Pair, _Size]) -> dict[RoundingOp, Pair]:
        """Attribute each quantizer's error to the layer whose values set its range.

        Activation functions and pooling pass their input's range through. The error from quantizing
        a model input is attributed to the layer that reads it.
        """
        setter = dict[Pair, Pair]()
        for pair in self._pairs:
            source = _range_source(pair, sizes)
            setter[pair] = setter[source] if source else pair
        blamed = {pair.quantizer: pair for pair in reversed(self._pairs) if pair.quantizer}
        for quantizer, sources in self._alignment.quantized.items():
            if sources:
                blamed[quantizer] = setter[max(sources, key=sizes.__getitem__)]
        return blamed

    def _cause_of(self, local: LocalError) -> Pair:
        quantizer = local.pair.quantizer
        return self._blamed[quantizer] if quantizer and local.of_rounding else local.pair

    def _distribution(self, pair: Pair, expected: Values, got: Values) -> ValueCounts:
        """A histogram of the tensor as its quantizer sees it, which is after equalization."""
        quantizer = next((one for one in self._quantizers[pair] if one in self._ranges), None)
        values = _plain(got[quantizer.op.input] if quantizer else expected[pair.reference])
        span = float(values.min(initial=0)), float(values.max(initial=0))
        counts, edges = np.histogram(values.astype(F64), _BINS, span)
        limits = self._ranges[quantizer] if quantizer else None
        return ValueCounts(float(edges[0]), float(edges[-1]), tuple(counts.tolist()), limits)

    def _layer(self, pair: Pair) -> LayerComparison:
        difference, effects, places = self._differences[pair], self._effects, origins(pair.ops[0])
        ops = (getattr(op, "producer", op) for op in pair.ops if not isinstance(op, PLUMBING))
        counts = [self._clipped[one] for one in self._quantizers[pair] if one in self._clipped]
        is_of_rounding = effects.rounding_noise[pair] > effects.noise[pair] / 2
        readers = [one.layer for one in self._quantizers[pair] if one.layer and is_of_rounding]
        effect = effects.on_outputs.get(pair)
        return LayerComparison(
            difference.sqnr,
            difference.largest,
            difference.cosine,
            name=pair.name,
            modules=tuple(dict.fromkeys(place.module for place in places if place.module)),
            op=next(ops, pair.reference.op).name,
            source=next((f"{place.file}:{place.line}" for place in places if place.file), ""),
            clipped=max((outside / max(total, 1) for outside, total in counts), default=None),
            inherited=min((self._differences[one].sqnr for one in pair.inputs), default=math.inf),
            caused=decibels(effects.samples, effects.noise[pair]),
            effect=effect.sqnr if effect and effect.sqnr < math.inf else None,
            quantized_for=tuple(readers),
            distribution=self._distributions[pair],
        )


def _range_source(pair: Pair, sizes: dict[Pair, _Size]) -> Pair | None:
    """The input whose range this tensor inherits, if there is one."""
    if any(isinstance(op, _SETS_ITS_OWN_RANGE) for op in (pair.reference.op, *pair.ops)):
        return None
    if isinstance(pair.reference.op, itc.AttentionOp) and len(pair.inputs) >= 3:
        return pair.inputs[2]  # Its result is a mean of the values.
    if not pair.inputs:
        return None
    *others, widest = sorted(pair.inputs, key=sizes.__getitem__)
    # A sum of ordinary tensors sets a new range, but one with outliers keeps its own.
    if any(_STANDS_OUT * sizes[other].crest > sizes[widest].crest for other in others):
        return None
    return widest if _STANDS_OUT * sizes[widest].peak >= sizes[pair].peak else None


def _plain(values: Array) -> Array:
    return values[~is_mask(values)]
